"""Sorting an adapter's tensors by what they are for. None is ever left over."""

import re
from typing import NamedTuple

from streampack.core.errors import ConversionError, SourceError
from streampack.core.model import Model
from streampack.core.tensors import Tensor

_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
}
_OF_A_PAIR = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _PARTS))})")
_TOKENS = ".trainable_tokens_delta"
# With its embeddings, PEFT saves a trained copy a second time, and the original that the copy stands in for.
_BESIDE_A_TRAINED_COPY = re.compile(r"\.(modules_to_save(\.default)?|original_module)(?=\.)")
# PEFT wraps a module in these.
_WRAPPER = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")


class Pair(NamedTuple):
    """The two factors for one weight, and what goes with them."""

    module: str
    is_embedding: bool
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    magnitudes: Tensor | None = None


class Contents(NamedTuple):
    pairs: list[Pair]
    saved: dict[str, Tensor]  # whole tensors, by name
    tokens: dict[str, Tensor]  # new rows of an embedding, by its module


def sort_tensors(adapter: Model, path: str) -> Contents:
    if adapter.refused:
        raise SourceError(next(iter(adapter.refused.values())))
    if not adapter.tensors:
        raise SourceError(
            f"{path} holds no tensor; with DeepSpeed or FSDP, gather the adapter before saving it"
        )
    contents, by_module = Contents([], {}, {}), dict[tuple[str, bool], dict[str, Tensor]]()
    for key, tensor in adapter.tensors.items():
        name = key.removeprefix("base_model.model.")
        if (trained := _BESIDE_A_TRAINED_COPY.sub("", key)) != key and trained in adapter.tensors:
            continue
        if match := _OF_A_PAIR.fullmatch(name):
            # Two parameters of one module are told apart by their wrappers alone, so those stay for now.
            parts = by_module.setdefault(
                (match[1], f"{key.removesuffix(match[2])}lora_embedding_A" in adapter.tensors), {}
            )
            place, name = parts, _PARTS[match[2]]
        elif "lora_" in name:
            raise ConversionError(f"{path}: the tensor {key!r} is of a kind that cannot be merged")
        else:
            place = contents.tokens if name.endswith(_TOKENS) else contents.saved
            name = _WRAPPER.sub("", name.removesuffix(_TOKENS))
        if place is not contents.saved and not (tensor.dtype.is_castable and tensor.count):
            raise SourceError(
                f"{path}: the tensor {key!r} is {tensor.dtype.name} {list(tensor.shape)}, and holds no floats"
            )
        if place.setdefault(name, tensor) != tensor:
            raise SourceError(f"{path}: the tensor {key!r} stands for the same as another")
    for (module, is_embedding), parts in by_module.items():
        if not {"a", "b"} <= parts.keys():
            raise SourceError(f"{path} lacks lora_A or lora_B for {module!r}")
        contents.pairs.append(Pair(_WRAPPER.sub("", module), is_embedding, **parts))
    return contents
