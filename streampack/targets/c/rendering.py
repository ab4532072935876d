"""Rendering the C templates."""

from functools import lru_cache
from traceback import extract_tb
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from streampack.errors import UsageError
from streampack.model.files import Stamp
from streampack.pack.ownership import BANNER
from streampack.targets import template_files, template_folder
from streampack.targets.c import text


class Renderer:
    def __init__(self, tag: str) -> None:
        self._environment = _environment(tuple(map(Stamp.at, template_files())))
        self._common = {"tag": tag, "TAG": tag.upper(), "banner": BANNER}

    def __call__(self, name: str, **variables: Any) -> bytes:
        try:
            return self._environment.get_template(f"{name}.j2").render(variables, **self._common).encode()
        except Exception as error:  # a template can fail in any way, and watching must outlive that
            frames = [frame for frame in extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
            place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else f"{name}.j2"
            raise UsageError(f"cannot render {place}: {error}") from None


@lru_cache(maxsize=1)
def _environment(stamps: tuple[Stamp | None, ...]) -> Environment:
    """Keyed by the templates' stamps: Jinja2's own check misses an edit that keeps the mtime."""
    environment = Environment(
        loader=FileSystemLoader(template_folder() / "c"),
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=text.string_literal, c_lines=text.string_lines, c_numbers=text.number_lines
    )
    return environment
