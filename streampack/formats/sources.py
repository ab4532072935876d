"""From the path that the user gave to a Model. Readers find where tensors lie, and read no weights."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streampack.core import registry
from streampack.core.blobs import Blob
from streampack.core.errors import PackError, SourceError, name_some, os_errors_as
from streampack.core.format import Format
from streampack.core.options import Options
from streampack.formats import unread
from streampack.formats.huggingface.locate import no_model
from streampack.formats.huggingface.locate import weight_files as weight_files
from streampack.formats.huggingface.naming import CHECKPOINTS
from streampack.formats.huggingface.naming import is_standard as is_standard
from streampack.formats.huggingface.naming import is_weights_only as is_weights_only
from streampack.formats.zarr.store import METADATA_NAMES

if TYPE_CHECKING:
    from streampack.core.model import Model
    from streampack.storage.sources import SourceFiles


class Source(NamedTuple):
    path: Path  # as the user gave it
    entries: list[Path]  # where reading starts
    finder: Format | None  # the format that found those, unless they are just the path


def locate(path: Path) -> Source:
    with os_errors_as(SourceError, f"cannot read {path}"):
        if not (is_folder := path.is_dir()):
            unread.refuse_checkpoint_part(path)
        # A plugin knows its files by their content, which spares most builds the search for plugins.
        for candidate in registry.formats() if is_folder else registry.built_in():
            if candidate.locate and (entries := candidate.locate(path)):
                return Source(path, entries, candidate)
        if is_folder:
            raise no_model(path)
    return Source(path, [path], None)


def read(source: Source, files: "SourceFiles", options: Options) -> "Model":
    from streampack.core.limits import check_model
    from streampack.formats.huggingface.pieces import notes_on_choice
    from streampack.weights.subtree import choose_subtree

    first = source.entries[0]
    model: Model
    if len(source.entries) > 1 and source.finder and source.finder.read_several:
        model = source.finder.read_several(source.entries, files, options)
    else:
        file = files.open(first)
        # The plugin that an earlier build detected may have been uninstalled since.
        found = registry.named(files.remembered(file, "format", lambda file: detect(file).name)) or detect(
            file
        )
        assert found.read
        model = found.read(file, files, options)
    if options.subtree:
        model = choose_subtree(model, options.subtree)
    if not model.tensors and not (model.graph and model.graph.IS_TRANSLATED):
        if model.refused:
            raise SourceError(next(iter(model.refused.values())))
        if model.skipped:
            held = name_some([f"{name} ({what})" for name, what in model.skipped.items()])
            raise SourceError(f"{first} holds no tensor, only {held}")
    check_model(str(first), model)
    model.notes += notes_on_choice(source.path, files, model)
    model.notes += _notes_on_a_build_beside(source) if source.path.is_dir() else []
    return model


def _notes_on_a_build_beside(source: Source) -> list[str]:
    """For a model in an output folder that is neither a part of that build nor what it was built from."""
    from streampack.pack import manifest as manifests
    from streampack.pack.stamps import Stamps

    with suppress(PackError):
        manifest, last = manifests.find(source.path), source.entries[-1]
        # The manifest can be large, so the cheaper answers come first.
        if last == manifest or str(last.absolute()) in Stamps.load(source.path).sources:
            return []
        if str(last.relative_to(source.path)) not in manifests.file_names(manifests.load(manifest)):
            return [f"read {last.name!r}, not the build beside it; name {manifest.name!r} to convert that"]
    return []


def detect(file: Blob) -> Format:
    """By its content, since names such as model.bin and model.pb stand for many formats."""

    def accepts(candidate: Format) -> bool:
        return bool(candidate.read and candidate.detect and candidate.detect(file))

    if not file.size:
        raise SourceError(f"{file.path} is empty")
    for candidate in registry.built_in():
        if not candidate.is_guessed and accepts(candidate):
            return candidate
    refusal = unread.recognise(file)
    guessed = [] if refusal else [candidate for candidate in registry.built_in() if candidate.is_guessed]
    if found := next(filter(accepts, guessed), None) or next(filter(accepts, registry.plugins()), None):
        return found
    if refusal:
        raise refusal
    if kind := unread.by_name(os.path.basename(file.path)):
        raise kind.refusal(file.path)
    looks = f", and with {file.size} bytes perhaps truncated" if file.size < 9 else ""
    titles = sorted((known.title for known in registry.formats() if known.title), key=str.lower)
    raise SourceError(f"{file.path}: unknown format{looks}; streampack reads {', '.join(titles)}")


def is_listing(name: str) -> bool:
    """Whether a file of this name lists or describes others without giving offsets in them."""
    return name.lower().endswith((".json", *METADATA_NAMES))


def is_named_like_a_model(name: str) -> bool:
    return name.lower().endswith((*CHECKPOINTS, ".safetensors", ".onnx", ".gguf", ".nn"))
