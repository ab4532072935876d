"""Target `c`: a C99 library that maps or embeds the weights, and knows its tensors and its graph."""

from pathlib import Path

from streampack.core.format import Format, lazy
from streampack.core.option import Option, boolean, one_of, path_text
from streampack.core.options import Options

TEMPLATE_FOLDER = Path(__file__).with_name("templates")
CMAKE_FOLDER = Path(__file__).with_name("cmake")
_EMBEDDINGS = ("none", "incbin", "array")

EMBED = Option(
    "embed",
    "none",
    one_of(_EMBEDDINGS),
    "put the weights into the program (default: none)",
    "|".join(_EMBEDDINGS),
)
STABLE_NAMES = Option(
    "stable_names",
    False,
    boolean,
    "write the same list of files for every model, for build systems that must know it beforehand",
    negatable=True,
    omits_default=True,
)
# The manifest keeps the templates' texts, and not this path.
TEMPLATES: Option[str | None] = Option(
    "templates", None, path_text, "override templates by file name", "DIR", decides_output=False
)


def template_files(folder: Path = TEMPLATE_FOLDER) -> list[Path]:
    """The templates in the folder, without dot files, which are editors' temporary files."""
    return sorted(folder.glob("[!.]*.[jJ]2"))


def _setup_files(options: Options) -> list[Path]:
    folder = options[TEMPLATES]
    # The path "*.j2" is no real file. It makes the list for an empty or missing folder differ from the list
    # without --templates.
    return [*template_files(), *([Path(folder, "*.j2"), *template_files(Path(folder))] if folder else [])]


FORMAT = Format(
    "c",
    writer=lazy(f"{__name__}.writer:CWriter"),
    writing_options=[EMBED, STABLE_NAMES, TEMPLATES, Options.compute],
    setup_files=_setup_files,
)
