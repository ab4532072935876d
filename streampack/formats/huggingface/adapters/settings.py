"""adapter_config.json: what an adapter's tensors mean."""

import math
import re
from typing import Any

from streampack.core.errors import ConversionError, SourceError
from streampack.core.model import Asset
from streampack.formats.huggingface.config import read_json

# The keys that are either read here or have no bearing on the merged weights. Any other has to be unset.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *(
        "inference_mode",
        "runtime_config",
        "megatron_core",
        "megatron_config",
        "merge_weights",
        "lora_dropout",
    ),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # These only count with an initialisation or a method that is refused.
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "qalora_group_size",
}
# Other initialisations change the base's weights, so that the adapter only fits the changed ones.
_HARMLESS_INITS = "true", "false", "none", "gaussian", "orthogonal", "mica", "nora", "eva"


class Settings:
    def __init__(self, asset: Asset) -> None:
        self.path, self._values = asset.path, read_json(asset)
        if (method := str(self._values.get("peft_type")).upper()) != "LORA":
            raise ConversionError(f"{self.path}: its peft_type is {method}, and only LORA can be merged")
        if (init := str(self._values.get("init_lora_weights")).lower()) not in _HARMLESS_INITS:
            raise ConversionError(
                f"{self.path}: init_lora_weights is {init!r}, which changes the base, so the adapter does "
                "not fit the original; save it with PEFT's path_initial_model_for_weight_conversion"
            )
        if unknown := [key for key, value in self._values.items() if value and key not in _KNOWN]:
            raise ConversionError(f"{self.path}: it sets {unknown[0]}, and such an adapter cannot be merged")

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def scale_of(self, module: str, rank: int) -> float:
        """`rank` is that of the module's tensors, which has to be the one that is set."""
        if (expected := self._number("r", "rank_pattern", module)) != rank:
            raise SourceError(
                f"{self.path} gives {module!r} the rank {expected:g}, but its tensors have {rank}"
            )
        alpha = self._number("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def _number(self, key: str, patterns: str, module: str) -> float:
        """As in PEFT, the first pattern wins that matches the module's name from one of its dots on."""
        try:
            matches = (
                value
                for pattern, value in (self.get(patterns) or {}).items()
                if re.match(rf"(.*\.)?({pattern})$", module)
            )
            value = next(matches, self._values.get(key, 8))
        except (AttributeError, re.error):
            raise SourceError(
                f"{self.path}: {patterns} does not map regular expressions to numbers"
            ) from None
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise SourceError(f"{self.path}: the {key} of {module!r} is {value!r}, which is no number")
        return float(value)

    def names(self, key: str) -> list[str]:
        given = self.get(key) or []
        return [str(name) for name in given] if isinstance(given, list) else [str(given)]

    def saves(self, name: str) -> bool:
        """Whether the tensor is of a module that was trained as a copy of its own."""
        return any(f"{module}." in name for module in self.names("modules_to_save"))

    def token_indices(self, module: str) -> list[int]:
        """The rows of an embedding that were trained."""
        given = self.get("trainable_token_indices")
        if isinstance(given, dict):
            given = next((rows for key, rows in given.items() if module.endswith(key)), None)
        if not isinstance(given, list) or not all(type(row) is int for row in given):
            raise SourceError(f"{self.path}: trainable_token_indices has no list of rows for {module!r}")
        return given
