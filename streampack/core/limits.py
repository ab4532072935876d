"""What a source may hold. All are far above real models; docs/formats.md lists them."""

from streampack.core.errors import SourceError, size_text
from streampack.core.model import Model

MAX_TENSORS = 1_000_000
MAX_NESTING = 100
MAX_NAME = 4096  # characters, of a name that is joined from nested ones
# Compression, fill values and broadcasting let a small file stand for any number of bytes.
_MAX_EXPANSION = 1024
_ALWAYS_ALLOWED = 64 << 30


def check_count(path: str, count: int) -> None:
    if count > MAX_TENSORS:
        raise SourceError(f"{path} has more than the limit of {MAX_TENSORS:,} tensors")


def check_model(path: str, model: Model) -> None:
    check_count(path, len(model.tensors))
    for name in model.tensors:
        if not _is_unicode(name):
            raise SourceError(f"{path}: tensor {name!r} has a name that is not valid Unicode")
    for key in [key for key, text in model.metadata.items() if not _is_unicode(key + text)]:
        del model.metadata[key]
        model.skipped[f"metadata {key!a}"] = "text that is not valid Unicode"


def _is_unicode(text: str) -> bool:
    """JSON and pickles can spell half a surrogate pair, which no output can hold."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def check_expansion(path: str, model: Model) -> None:
    """Of the tensors that are about to be read."""
    views = {leaf: name for name, tensor in model.tensors.items() for leaf in tensor.leaves if leaf.layout}
    expanded = sum(view.nbytes for view in views)
    stored = sum(file.size for file in {view.file for view in views})
    if expanded > max(_ALWAYS_ALLOWED, _MAX_EXPANSION * stored):
        largest = views[max(views, key=lambda view: view.nbytes)]
        raise SourceError(
            f"{path} would expand from {size_text(stored)} to {size_text(expanded)}, most of all in "
            f"{largest!r}; the limit is {size_text(_ALWAYS_ALLOWED)}, "
            f"or {_MAX_EXPANSION} times its size if that is more"
        )
