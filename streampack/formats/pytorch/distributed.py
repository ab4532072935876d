"""torch.distributed.checkpoint: each process saves boxes of the tensors, which are joined on the fly."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.layouts import Zipped
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View
from streampack.formats.pytorch.distributed_metadata import Described, Piece, read_metadata
from streampack.formats.pytorch.reader import list_checkpoint
from streampack.recipes.assembling import assembled
from streampack.storage import listing
from streampack.storage.remote.urls import path_of
from streampack.storage.sources import SourceFiles
from streampack.storage.windows import Window

# accelerate saves the model under this name, in a folder whose name starts with the other.
_FSDP_PREFIX, _FSDP_FOLDER = "model.", "pytorch_model_fsdp"


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    return read_several([path_of(file.path)], files, options)


def read_several(paths: Sequence[Path], files: SourceFiles, options: Options) -> Model:
    model, described, folder = Model({}, metadata={"format": "pt"}), dict[str, Described](), paths[0].parent
    for file in (listers := list(map(files.open, paths))):
        for name, entry in files.remembered(file, "header", read_metadata).items():
            if entry is None:
                model.skipped[name] = "a pickled value"
            else:
                described.setdefault(name, Described(shape=entry["shape"], pieces=[]))["pieces"] += entry[
                    "pieces"
                ]
    # Each piece takes a read, and an optimizer's state has most of them.
    prefix = f"{options.subtree.strip('./')}." if options.subtree else ""
    if any(name.startswith(prefix) for name in described):
        model.skipped |= {name: "a tensor" for name in described if not name.startswith(prefix)}
        described = {name: entry for name, entry in described.items() if name.startswith(prefix)}
    for name, entry in described.items():
        pieces = [Piece(*piece) for piece in entry["pieces"]]
        if any(piece.is_encoded for piece in pieces):
            listing.refuse(
                model, str(folder), name, "is compressed or otherwise encoded; save it without extensions"
            )
            continue
        views = {
            tuple(piece.corner): _view(
                name, piece, files.open_beside(listers[0], piece.file, "pieces"), files, options
            )
            for piece in pieces
        }
        if (tensor := assembled(tuple(entry["shape"]), views)) is None:
            raise SourceError(
                f"{folder}: the pieces of {name!r} overlap or leave a gap; a file may be missing"
            )
        model.tensors[name] = tensor
    is_fsdp = folder.absolute().name.startswith(_FSDP_FOLDER) and not options.subtree
    if is_fsdp and all(name.startswith(_FSDP_PREFIX) for name in model.tensors):
        model.tensors = {name.removeprefix(_FSDP_PREFIX): tensor for name, tensor in model.tensors.items()}
    return model


def _view(name: str, piece: Piece, file: Blob, files: SourceFiles, options: Options) -> Tensor:
    if piece.offset + piece.length > file.size:
        raise SourceError(f"{file.path} is truncated: it ends inside a piece of {name!r}")
    topic = f"piece {piece.offset} {piece.length}"
    found = files.remembered(
        file, topic, lambda file: list_checkpoint(Window.into(file, piece.offset, piece.length))
    )
    match list(listing.to_model(file, found, options).tensors.values()):
        case [View() as view] if list(view.shape) == piece.shape and not isinstance(view.layout, Zipped):
            return replace(view, offset=piece.offset + view.offset)
    raise SourceError(
        f"{file.path} does not hold the piece of {name!r} that its metadata lists; "
        "they may be of different saves"
    )
