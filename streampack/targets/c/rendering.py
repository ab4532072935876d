"""Rendering the C and C++ templates, and those of --templates in their place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from traceback import extract_tb
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, FunctionLoader, PrefixLoader, StrictUndefined
from jinja2.exceptions import TemplateNotFound
from jinja2.sandbox import SandboxedEnvironment

from streampack.errors import UsageError
from streampack.model.files import Stamp
from streampack.pack.ownership import BANNER
from streampack.targets import template_files, template_folder
from streampack.targets.c import text


class Renderer:
    def __init__(self, overrides: Mapping[str, str], tag: str, target: str = "c", **common: Any) -> None:
        self.suffix = "c" if target == "c" else "cc"
        self._environment = _environment(
            tuple(map(Stamp.at, template_files())), tuple(sorted(overrides.items())), target
        )
        self._common = {"tag": tag, "TAG": tag.upper(), "banner": BANNER, **common}
        for name in overrides:
            with naming_the_line(name):
                self._environment.get_template(name)

    def __call__(self, name: str, **variables: Any) -> bytes:
        with naming_the_line(f"{name}.j2"):
            return self._environment.get_template(f"{name}.j2").render(variables, **self._common).encode()


@contextmanager
def naming_the_line(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can fail in any way, and watching must outlive that
        frames = [
            frame for frame in extract_tb(error.__traceback__) if frame.filename.endswith((".j2", name))
        ]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else name
        cause = str(error).partition("\n")[0]
        if isinstance(error, TemplateNotFound):
            cause = f"there is no template {cause}"
        raise UsageError(f"cannot render {place}: {cause} ({type(error).__name__})") from None


@lru_cache(maxsize=1)
def _environment(
    stamps: tuple[Stamp | None, ...], overrides: tuple[tuple[str, str], ...], target: str
) -> Environment:
    """Keyed by the templates' stamps: Jinja2's own check misses an edit that keeps the mtime."""
    texts, built_in = dict(overrides), FileSystemLoader([template_folder() / target, template_folder() / "c"])
    given = FunctionLoader(lambda name: (texts[name], name, None) if name in texts else None)
    # `compact` takes overrides from the manifest, and nothing in a model's files may run.
    environment = (SandboxedEnvironment if overrides else Environment)(
        loader=ChoiceLoader([given, built_in, PrefixLoader({"default": built_in})]),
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
