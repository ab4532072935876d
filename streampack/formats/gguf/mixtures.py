"""Which block type each tensor gets in llama.cpp's mixtures, such as q4_k_m."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from streampack.core.dtypes import BY_NAME, F16, DType
from streampack.core.tensors import Tensor
from streampack.formats.gguf.metadata import ARCHITECTURE, Metadata

ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

# These are small and sensitive, or are read by ops that take no blocks.
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|^(position_embd|token_types)\.|altup|laurel|per_layer_model_proj"
    r"|ssm_conv1d|shortconv\.conv\.weight|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|attn_rel_b\.weight|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_EMBEDDINGS = "token_embd.weight", "per_layer_token_embd.weight"
# For rows that are no multiple of 256.
_IN_BLOCKS_OF_32 = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
_EIGHTY_LAYERS_ARE_70B = "qwen2", "qwen2vl", "olmo", "deci"


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    return (
        name.endswith("weight") and any(size > 1 for size in shape[:-1]) and not _NEVER_QUANTIZED.search(name)
    )


def fitting(dtype: DType, row: int) -> DType:
    """The type, or the nearest one whose blocks divide the row."""
    choices = dtype, BY_NAME[_IN_BLOCKS_OF_32.get(dtype.name, dtype.name)], F16
    return next(choice for choice in choices if row % choice.block_length == 0)


class _Place(NamedTuple):
    layer: int
    layers: int

    def is_in_first(self, share: int) -> bool:
        return self.layer < self.layers // share

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third layer between."""
        is_late = self.layer >= 7 * self.layers // 8
        return self.is_in_first(8) or is_late or (self.layer - self.layers // 8) % 3 == 2


class Mixture:
    def __init__(
        self, name: str, metadata: Metadata, tensors: Mapping[str, Tensor], has_imatrix: bool
    ) -> None:
        self._name, self._has_imatrix = name, has_imatrix
        self._default = re.sub(r"(?<=_k)_[sml]$", "", name)
        architecture = metadata.get(ARCHITECTURE)

        def count(key: str) -> int:
            return value if isinstance(value := metadata.get(f"{architecture}.{key}"), int) else 0

        heads = count("attention.head_count")
        self._sharing = heads // (count("attention.head_count_kv") or heads or 1)
        self._layers, self._experts = count("block_count"), count("expert_count")
        self._is_falcon, self._is_tied = architecture == "falcon", "output.weight" not in tensors
        self._is_70b = self._layers == 80 and (
            architecture in _EIGHTY_LAYERS_ARE_70B or (architecture == "llama" and self._sharing > 1)
        )
        ordered = sorted((name for name in tensors if is_quantizable(name, tensors[name].shape)), key=_order)
        values = [name for name in ordered if _VALUES.search(name)]
        self._values = {name: _Place(index, len(values)) for index, name in enumerate(values)}
        self._downs = {
            name: _Place(_order(name)[0] if self._experts > 1 else index, self._layers)
            for index, name in enumerate(name for name in ordered if "ffn_down" in name)
        }

    def dtype_of(self, name: str, row: int) -> DType:
        """Whether its blocks divide the row is left to `fitting`."""
        if name == "output.weight" or (self._is_tied and name in _EMBEDDINGS):
            is_plain = self._is_falcon or self._default == "q8_0" or row % BY_NAME[self._default].block_length
            return BY_NAME["q8_0" if is_plain else "q6_k"]
        found = None
        if name in self._values:
            found = self._for_values(self._values[name])
        elif name in self._downs:
            found = self._for_down(self._downs[name])
        elif "attn_output.weight" in name:
            found = self._for_attention_output()
        elif "attn_k.weight" in name and self._experts == 8:
            found = "q8_0"
        return BY_NAME[found or self._default]

    def _for_values(self, place: _Place) -> str:
        found = {
            "q2_k": "q4_k" if self._sharing >= 4 else "q3_k",
            "q3_k_m": "q5_k" if place.layer < 2 else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": "q5_k" if place.layer < 4 else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if place.is_favoured else None),
            **dict.fromkeys(("iq4_nl", "iq4_xs"), "q5_k" if self._sharing >= 4 else None),
        }.get(self._name) or self._default
        return (
            "q8_0" if self._experts == 8 else "q5_k" if self._is_70b and found in ("q3_k", "q4_k") else found
        )

    def _for_down(self, place: _Place) -> str | None:
        is_first, is_early, is_favoured = place.is_in_first(16), place.is_in_first(8), place.is_favoured
        table = {
            "q2_k": "q3_k",
            "q3_k_m": "q5_k" if is_first else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": "q5_k" if is_early else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if is_favoured else None),
        }
        if is_early:
            table |= (
                {"q4_0": "q4_1", "q5_0": "q5_1"}
                if self._has_imatrix
                else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
            )
        if self._is_falcon:
            table["q3_k_m"] = "q5_k" if is_first else "q4_k" if is_favoured else None
            table["q4_k_m"] = "q6_k" if is_first else "q5_k" if is_favoured else None
            table |= {"q3_k_l": "q4_k", "q4_k_s": None}
        return table.get(self._name)

    def _for_attention_output(self) -> str | None:
        if self._is_falcon:
            return "q4_k" if self._name == "q3_k_l" else None
        if self._experts == 8:
            raised = "q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"
            return "q5_k" if self._name in raised else None
        return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(self._name)


def _order(name: str) -> tuple[int, str]:
    match = re.match(r"blk\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else -1, name
