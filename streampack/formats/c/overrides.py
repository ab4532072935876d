"""--templates: the user's templates, which the manifest keeps so that it can be rendered again."""

from collections.abc import Mapping
from pathlib import Path

from streampack.core.errors import UsageError, os_errors_as
from streampack.core.spelling import suggestion
from streampack.formats.c import TEMPLATE_FOLDER, template_files
from streampack.formats.c.rendering import Renderer

MAX_TEMPLATE_BYTES = 1 << 20

# The templates of the first release that its users' overrides work with. There, model.c holds every table.
LAYOUT_1_FOLDER = TEMPLATE_FOLDER / "layout1"
LAYOUT_2_MARK = "{# layout 2 #}"
# These share private names with model.c.
_INSIDE_MODEL_C = ("model.c.j2", "_mapping.j2", "_embedded.j2")
# Layout 2 includes these in model.c. A folder for the first release may have its own by these names.
_LATER_INCLUDES = ("_binding.j2", "_open_latest.j2", "_verifying.j2", "_xxh3.j2")
# These list the files. The built-in ones serve both layouts.
_BUILD_RULES = ("CMakeLists.txt.j2", "model.mk.j2")
# These declare or list what the other files have, unless they leave that to the built-in template.
_AROUND_MODEL_C = ("model.h.j2", *_BUILD_RULES)
_ONLY_IN_LAYOUT_2 = ("model_index.c.j2", "names.c.j2", "wiring.c.j2")


def layout_1_overrides(overrides: Mapping[str, str]) -> list[str]:
    """The overrides that may count on the files of the first release. Any one of them selects layout 1."""
    return sorted(
        name
        for name, text in overrides.items()
        if LAYOUT_2_MARK not in text
        and (
            name in (*_INSIDE_MODEL_C, *_LATER_INCLUDES)
            or (name in _AROUND_MODEL_C and f"default/{name}" not in text)
        )
    )


def _refuse_mixed_layouts(overrides: Mapping[str, str], folder: str) -> None:
    """In layout 1, a template of layout 2 would be ignored, or give C that does not compile."""
    older = layout_1_overrides(overrides)
    newer = sorted(
        name
        for name, text in overrides.items()
        if name in _ONLY_IN_LAYOUT_2 or (LAYOUT_2_MARK in text and name not in _BUILD_RULES)
    )
    if older and newer:
        raise UsageError(
            f"{newer[0]} in {folder} is a template of layout 2, but {older[0]} lacks {LAYOUT_2_MARK} and so "
            f"selects layout 1; add that comment once it suits the templates in {TEMPLATE_FOLDER}"
        )


def read_overrides(folder: str, tag: str) -> dict[str, str]:
    if not Path(folder).is_dir():
        raise UsageError(f"--templates: {folder} is not a folder")
    known = [path.name for path in template_files()]
    overrides = {}
    for path in template_files(Path(folder)):
        if path.name not in known and not (path.name.startswith("_") and path.suffix == ".j2"):
            hint = suggestion(path.name, known) or f"; they are {', '.join(known)}"
            raise UsageError(
                f"{path} overrides no template, and does not start with '_' like an include{hint}"
            )
        with os_errors_as(UsageError, f"cannot read {path}"):
            if path.stat().st_size > MAX_TEMPLATE_BYTES:
                raise UsageError(f"{path} is above the limit of 1 MiB for a template")
            try:
                overrides[path.name] = path.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not overrides:
        raise UsageError(f"--templates: {folder} holds none of {', '.join(known)}")
    _refuse_mixed_layouts(overrides, folder)
    # Compile the templates now, so that a syntax error shows before the weights are converted.
    Renderer(overrides, tag)
    return overrides
