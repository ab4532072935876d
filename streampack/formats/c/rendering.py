"""Rendering the C and C++ templates, and those of --templates in their place."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from traceback import extract_tb
from typing import Any, NamedTuple

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, FunctionLoader, PrefixLoader, StrictUndefined
from jinja2.exceptions import TemplateNotFound
from jinja2.sandbox import SandboxedEnvironment
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from streampack.core.blobs import Stamp
from streampack.core.errors import UsageError
from streampack.formats.c import TEMPLATE_FOLDER, template_files, text
from streampack.formats.c.bytecode import bytecode_cache
from streampack.pack.generated import GeneratedFile, Streamed
from streampack.pack.ownership import BANNER

_PIECES_AT_ONCE = 1024
_SYNTAX: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}


class Shard(NamedTuple):
    """A source file that is compiled by itself. Its name, and so its symbol's, is a hash of its content."""

    name: str
    content: bytes | Streamed

    def file(self, suffix: str = "c") -> GeneratedFile:
        return GeneratedFile(f"{self.name}.{suffix}", self.content, is_index=False)


class Renderer:
    def __init__(
        self,
        overrides: Mapping[str, str],
        tag: str,
        folder: Path = TEMPLATE_FOLDER,
        suffix: str = "c",
        **common: Any,
    ) -> None:
        """The templates in `folder` can include those of target `c`. `suffix` ends the shards' names."""
        self.suffix = suffix
        stamps = tuple(map(Stamp.at, [*template_files(folder), *template_files()]))
        self._environment = _environment(stamps, tuple(sorted(overrides.items())), folder)
        self._common = {"tag": tag, "TAG": tag.upper(), "banner": BANNER, **common}
        self._overrides = overrides
        for name in overrides:
            with naming_the_line(name):
                self._environment.get_template(name)

    def built_in_identity(self, *names: str) -> bytes | None:
        """A hash of these templates and the common variables, or None if the user overrides one."""
        if any(f"{name}.j2" in self._overrides for name in names):
            return None
        loader = self._environment.loader
        assert loader
        texts = [loader.get_source(self._environment, f"{name}.j2")[0] for name in names]
        return xxh3_128_digest(repr((texts, self._common)).encode())

    def shard(self, kind: str, inputs: bytes, variables: Callable[[], dict[str, Any]]) -> Shard:
        """`inputs` stand for the variables, so a built-in shard whose file exists need not be rendered."""
        template = f"{kind}.{self.suffix}"
        if (identity := self.built_in_identity(template)) is None:
            return Shard(*self.named_by_text(kind, **variables()))
        name = f"{kind}_{xxh3_64_hexdigest(identity + inputs)}"
        return Shard(name, Streamed(lambda _: [self(template, shard=name, **variables())], 0))

    def named_by_text(self, kind: str, **variables: Any) -> tuple[str, bytes]:
        """The name and the text of a shard."""
        name = f"{kind}_{xxh3_64_hexdigest(self(f'{kind}.{self.suffix}', shard=kind, **variables))}"
        return name, self(f"{kind}.{self.suffix}", shard=name, **variables)

    def __call__(self, name: str, **variables: Any) -> bytes:
        with naming_the_line(f"{name}.j2"):
            # Template.render would hold every piece of text at once, and a table has a dozen for each row.
            pieces = self._environment.get_template(f"{name}.j2").generate(variables, **self._common)
            content = io.BytesIO()
            while batch := list(islice(pieces, _PIECES_AT_ONCE)):
                content.write("".join(batch).encode())
            return content.getvalue()


@contextmanager
def naming_the_line(name: str) -> Iterator[None]:
    """Turn any error in the block into a UsageError that names the template and its line."""
    try:
        yield
    except Exception as error:  # a template can raise anything, and watch mode must survive it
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
    stamps: tuple[Stamp | None, ...], overrides: tuple[tuple[str, str], ...], folder: Path
) -> Environment:
    """`stamps` is only a cache key: Jinja2's own check misses an edit that keeps the mtime."""
    texts, built_in = dict(overrides), FileSystemLoader([folder, TEMPLATE_FOLDER])
    given = FunctionLoader(lambda name: (texts[name], name, None) if name in texts else None)
    # Overrides run in a sandbox: `compact` takes them from the manifest, which may be untrusted.
    environment = (SandboxedEnvironment if overrides else Environment)(
        loader=ChoiceLoader([given, built_in, PrefixLoader({"default": built_in})]),
        auto_reload=False,
        undefined=StrictUndefined,
        # The sandbox's checks are part of the compiled code.
        bytecode_cache=None if overrides else bytecode_cache(_SYNTAX),
        **_SYNTAX,
    )
    environment.filters.update(
        c_string=text.string_literal, c_lines=text.string_lines, c_numbers=text.number_lines, zip=zip
    )
    return environment
