"""Target `safetensors`, with all that makes its folder load in transformers."""

import json
from contextlib import suppress
from pathlib import Path

from streampack.core import dtypes
from streampack.core.errors import OutputError, SourceError, UsageError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.huggingface import compressing
from streampack.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from streampack.formats.huggingface.config import (
    QUANTIZATION,
    Config,
    as_text,
    config_of,
    set_dtype,
    with_config,
)
from streampack.formats.huggingface.ties import tied_copies
from streampack.formats.safetensors.writer import SafetensorsWriter
from streampack.pack.containers import Container, Contents

_WEIGHTS_KEY = "transformers_weights"


class FolderWriter(SafetensorsWriter):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._scheme = compressing.scheme_of(options)

    def lower(self, model: Model) -> bytes:
        lowered = super().lower(model)
        try:
            config = config_of(model)
        except SourceError as error:
            config, model.misfit = {}, str(error)
        if self.options.obfuscate:
            model.assets = {name: asset for name, asset in model.assets.items() if name == CONFIG}
            model.misfit = "--obfuscate changes the names of its tensors"
        if self._scheme and (model.misfit or CONFIG not in model.assets):
            cause = model.misfit if CONFIG in model.assets else "the source has none"
            raise UsageError(f"{self._scheme} only loads with a {CONFIG} that fits the tensors, and {cause}")
        if CONFIG not in model.assets:
            model.assets = {}
        elif model.misfit:
            model.notes.append(
                f"left out {CONFIG}, so transformers will not load this folder: {model.misfit}"
            )
            del model.assets[CONFIG]
        else:
            self._fit(config, model)
            model.assets = with_config(model, config).assets
            model.metadata = {"format": "pt"} | model.metadata
        return lowered

    def _fit(self, config: Config, model: Model) -> None:
        if (dtype := dtypes.BY_OPTION.get(self.options.dtype)) and dtype.is_float:
            set_dtype(config, dtype)
        if self._scheme:
            compressing.compress(model, config, self._scheme, self.options)
        config.pop(_WEIGHTS_KEY, None)
        if self.tag != Options.tag.default and "model_type" in config:
            single, index = self.file_names()
            config[_WEIGHTS_KEY] = index if self.is_sharded(model.tensors) else single

    def assets(self, model: Model) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        # Beside a model, an adapter's config would make transformers look for its weights.
        for name in sorted(model.assets.keys() - {ADAPTER_CONFIG}):
            try:
                found[name] = model.assets[name].read()
            except SourceError as error:
                model.notes.append(f"warning: left out {name}: {error}")
        if CONFIG in found and json.detect_encoding(found[CONFIG]) != "utf-8":
            found[CONFIG] = as_text(json.loads(found[CONFIG]))  # transformers refuses a byte order mark.
        return found

    def check_users_own(self, path: Path, ours: bytes) -> None:
        if not (self._scheme and path.name == CONFIG):
            return
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if json.loads(path.read_bytes())[QUANTIZATION] == json.loads(ours)[QUANTIZATION]:
                return
        raise OutputError(
            f"{path} is your own file, and its {QUANTIZATION} is not that of this build, so the weights "
            "would load wrongly; move it away, or choose another output"
        )

    def plan(self, contents: Contents) -> list[Container]:
        config = json.loads(contents.assets.get(CONFIG, b"{}"))
        # A config that names the weights has counted on all of them, to know whether they are sharded.
        copies = (
            ()
            if _WEIGHTS_KEY in config and self.is_sharded(contents.tensors)
            else tied_copies(config, contents.tensors, contents.identities)
        )
        tensors = {name: tensor for name, tensor in contents.tensors.items() if name not in copies}
        if self._scheme:
            tensors = compressing.as_declared(tensors)
        # Without its config the folder does not load, so that is absent while other files are replaced.
        assets = [
            Container(name, [content], is_index=name == CONFIG, is_asset=True)
            for name, content in contents.assets.items()
        ]
        return [*super().plan(contents._replace(tensors=tensors)), *assets]
