"""From the path that the user gave to a Model. Readers find where tensors lie, and read no weights."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from streampack.core import registry
from streampack.core.blobs import Blob
from streampack.core.errors import PackError, SourceError, name_some, os_errors_as
from streampack.core.format import Format
from streampack.core.options import Options
from streampack.formats import unread
from streampack.formats.huggingface import adapters, trainer
from streampack.formats.huggingface.assets import (
    ADAPTER_CONFIG,
    CONFIG,
    QUANTIZER_CONFIGS,
    assets_in,
    overlaid,
)
from streampack.formats.huggingface.assets import is_asset as is_asset
from streampack.formats.huggingface.cache import snapshot_of
from streampack.formats.huggingface.locate import no_model
from streampack.formats.huggingface.locate import weight_files as weight_files
from streampack.formats.huggingface.naming import CHECKPOINTS
from streampack.formats.huggingface.naming import is_standard as is_standard
from streampack.formats.huggingface.naming import is_weights_only as is_weights_only
from streampack.formats.zarr.store import METADATA_NAMES, has_metadata
from streampack.storage.remote.urls import Url, can_list, names_in

if TYPE_CHECKING:
    from streampack.core.model import Model
    from streampack.storage.sources import SourceFiles
    from streampack.weights.screening import Screen


class Source(NamedTuple):
    path: Path  # the model's file or folder
    entries: list[Path]  # where reading starts
    finder: Format | None = None  # the format that found those, unless they are just the path
    assets: Mapping[str, Path] = {}
    # The glob or the trainer's folder of which it is the last checkpoint, and what was passed over for it.
    series: Path | None = None
    notes: Sequence[str] = ()
    arrays: Mapping[Any, Any] | None = None  # in place of files


def locate(path: Path) -> Source:
    with os_errors_as(SourceError, f"cannot read {path}"):
        is_remote = isinstance(path, Url)
        if is_folder := path.is_dir():
            path = snapshot_of(path) or path
            if is_remote and has_metadata(names_in(path)):
                raise _not_by_offset(str(path), "a zarr store")
        # A plugin knows its files by their content, which spares most builds the search for plugins.
        for candidate in registry.formats() if is_folder and not is_remote else registry.built_in():
            may_read = not (is_remote and candidate.is_local_only)
            if may_read and candidate.locate and (entries := candidate.locate(path)):
                return Source(path, entries, candidate, _assets(path if is_folder else path.parent))
        if is_folder:
            raise no_model(path)
    # Without a listing, each asset takes a request, which is only worth it beside a likely model's file.
    may_have_assets = can_list(path.parent) or path.name.lower().endswith((".safetensors", ".bin", ".json"))
    return Source(path, [path], None, _assets(path.parent) if may_have_assets else {})


def _not_by_offset(url: str, what: str) -> SourceError:
    return SourceError(f"{url} is {what}, which is not read from a URL; download it first")


def _assets(folder: Path) -> dict[str, Path]:
    """A Trainer's checkpoint may lack a config or a tokenizer that its output folder has."""
    found, checkpoint = assets_in(folder), trainer.checkpoint_of(folder)
    if checkpoint != folder:
        found = overlaid(assets_in(checkpoint), found)
    # An adapter has its base to fall back on.
    if (
        trainer.is_checkpoint(checkpoint.name)
        and ADAPTER_CONFIG not in found
        and trainer.has_saved([checkpoint])
    ):
        found = overlaid(assets_in(checkpoint.parent), found)
    return found if found.keys() & {CONFIG, ADAPTER_CONFIG, *QUANTIZER_CONFIGS} else {}


def locate_adapter(path: Path) -> Source:
    with os_errors_as(SourceError, f"cannot read {path}"):
        if path.is_dir():
            path = snapshot_of(path) or path
        weights = adapters.locate(path)
    return Source(path, [weights], None, _assets(weights.parent))


def read(
    source: Source,
    files: "SourceFiles",
    options: Options,
    *,
    needs_floats: bool = False,
    needs_a_model: bool = False,
) -> "Model":
    """With `needs_floats`, stored scales are applied. `needs_a_model` refuses an adapter."""
    from streampack.core.limits import check_model
    from streampack.formats.huggingface.pieces import is_adapter, notes_on_choice
    from streampack.weights.subtree import choose_subtree

    first, model = source.entries[0], read_tensors(source, files, options)
    if not model.graph:
        if not (source.path.is_dir() or source.finder or is_standard(first.name)):
            model.misfit = f"{first.name!r} may not be the model that it describes; name the folder"
        if needs_floats:
            model = _with_scales_applied(model, str(source.path), options)
    if options.subtree:
        model = choose_subtree(model, options.subtree)
    if not model.tensors and not (model.graph and model.graph.IS_TRANSLATED):
        if model.refused:
            raise SourceError(next(iter(model.refused.values())))
        if model.skipped:
            held = name_some([f"{name} ({what})" for name, what in model.skipped.items()])
            raise SourceError(f"{first} holds no tensor, only {held}")
    check_model(str(first), model)
    model.notes += source.notes
    if source.arrays is None:
        model.notes += notes_on_choice(source.path, first, files, model)
        model.notes += _notes_on_a_build_beside(source) if os.path.isdir(source.path) else []
        if is_adapter(first, model):
            command = adapters.command_for(source.series or source.path, source.assets.get(ADAPTER_CONFIG))
            advice = f"{first.name!r} is an adapter, which is only a model together with its base; {command}"
            if needs_a_model:
                raise SourceError(advice)
            model.notes.append(advice)
            model.assets = {}
    return model


def read_tensors(source: Source, files: "SourceFiles", options: Options) -> "Model":
    """The model just as it is stored, with its assets."""
    from streampack.formats.huggingface.config import open_assets

    model: Model
    if source.arrays is not None:
        from streampack.formats import in_memory

        model = in_memory.read(source.arrays, str(source.path), files)
    elif len(source.entries) > 1 and source.finder and source.finder.read_several:
        model = source.finder.read_several(source.entries, files, options)
    else:
        file = files.open(source.entries[0])
        # The plugin that an earlier build detected may have been uninstalled since.
        found = registry.named(files.remembered(file, "format", lambda file: detect(file).name)) or detect(
            file
        )
        if file.is_remote and found.is_local_only:
            raise _not_by_offset(file.path, f"of the format {found.name}")
        assert found.read
        model = found.read(file, files, options)
    model.assets = {} if model.graph else open_assets(source.assets, files)
    return model


def merge_adapter(
    base: "Model", source: Source, scale: float, changed: set[str], screen: "Screen"
) -> "Model":
    """`changed` has the tensors that earlier adapters changed, and gets those that this one does."""
    from streampack.formats.huggingface.adapters.merging import Merge

    adapter = read_tensors(source, screen.files, screen.options)
    base.notes += source.notes
    return Merge(base, adapter, str(source.entries[0]), scale, screen).run(changed)


def _with_scales_applied(model: "Model", path: str, options: Options) -> "Model":
    from streampack.weights.quantized import may_be_codes

    if not any(map(may_be_codes, model.tensors.values())):
        return model
    from streampack.formats.huggingface.quantized import apply_scales
    from streampack.weights.dequantizing import apply_own_scales

    return apply_scales(apply_own_scales(model, options), path, options.on_overflow)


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
