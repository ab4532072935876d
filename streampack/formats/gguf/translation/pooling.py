"""How a model of embeddings makes one vector from those of its tokens."""

from streampack.formats.gguf.translation.assets import Assets, Config

# llama.cpp's number for each of sentence-transformers' ways of pooling.
_POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_POOLING_FOLDER = "1_Pooling"


def pooling_type(assets: Assets) -> int | None:
    """From sentence-transformers' files, if the folder has them."""
    pooling = None
    for entry in assets.json("modules.json", list) or ():
        module = Config(assets.path("modules.json"), entry if isinstance(entry, dict) else {})
        kind = str(module.get("type")).rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise module.unsupported(f"a module is {kind!r}", "Transformer, Pooling or Normalize")
        if kind == "Pooling":
            module.require("path", _POOLING_FOLDER)
            settings = Config(
                assets.folder / (name := f"{_POOLING_FOLDER}/config.json"), assets.json(name) or {}
            )
            flags = (
                key for key, value in settings.values.items() if key.startswith("pooling_mode_") and value
            )
            modes = [key.removeprefix("pooling_mode_") for key in flags] or [
                str(settings.get("pooling_mode"))
            ]
            if len(modes) > 1 or (pooling := _POOLINGS.get(modes[0])) is None:
                raise settings.unsupported(f"the pooling is {' and '.join(modes)}", "mean, cls or lasttoken")
    return pooling
