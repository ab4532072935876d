"""Target `safetensors`: one file, or shards and an index, named as Hugging Face's libraries expect."""

import json
from collections.abc import Mapping

from streampack.core.errors import ConversionError
from streampack.core.model import Model
from streampack.core.tensors import Tensor
from streampack.formats.safetensors import MAX_SHARD_SIZE, METADATA
from streampack.formats.safetensors.codes import TO_CODE
from streampack.formats.safetensors.reader import MAX_JSON_BYTES
from streampack.formats.writing import ContainerWriter
from streampack.pack.containers import Container, Contents

_METADATA = "__metadata__"


class SafetensorsWriter(ContainerWriter):
    def file_names(self) -> list[str]:
        return [f"{self.tag}.safetensors", f"{self.tag}.safetensors.index.json"]

    def can_hold(self, tensor: Tensor) -> bool:
        return tensor.dtype in TO_CODE and tensor.count % tensor.dtype.block_length == 0

    def lower(self, model: Model) -> bytes:
        if _METADATA in model.tensors and not self.options.obfuscate:
            raise ConversionError(
                f"safetensors reserves the name {_METADATA!r}; rename that tensor, or --exclude it"
            )
        lowered = super().lower(model)
        model.metadata = model.metadata | dict(pair.split("=", 1) for pair in self.options[METADATA])
        return lowered

    def is_sharded(self, tensors: Mapping[str, Tensor]) -> bool:
        return len(_shards(tensors, self.options[MAX_SHARD_SIZE])) > 1

    def plan(self, contents: Contents) -> list[Container]:
        single, index_name = self.file_names()
        shards = _shards(contents.tensors, self.options[MAX_SHARD_SIZE])
        if len(shards) == 1:
            return [_file(single, shards[0], contents.metadata)]
        named = {
            f"{self.tag}-{number:05}-of-{len(shards):05}.safetensors": shard
            for number, shard in enumerate(shards, 1)
        }
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in contents.tensors.values())},
            "weight_map": {name: file for file, shard in named.items() for name in shard},
        }
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        return [
            *(_file(file, shard, contents.metadata) for file, shard in named.items()),
            Container(index_name, [text.encode()], is_index=True),
        ]


def _shards(tensors: Mapping[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """Split the tensors by name and size alone, so that new values move none to another shard."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name in sorted(tensors):
        nbytes = tensors[name].nbytes
        if size and size + nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensors[name]
        size += nbytes
    return shards


def _file(file: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Container:
    header: dict[str, object] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    # The format allows no padding. With wide types first, each tensor is aligned without it.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.bits)
    position = 0
    for name in names:
        tensor = tensors[name]
        offsets = [position, position := position + tensor.nbytes]
        header[name] = {"dtype": TO_CODE[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise ConversionError(
            "a safetensors header would exceed the library's 100 MB; lower --max-shard-size"
        )
    return Container(file, [len(text).to_bytes(8, "little") + text, *names])
