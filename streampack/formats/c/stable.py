"""--stable-names: the fixed files that the shards go into. cmake/streampack-config.cmake lists them too."""

from streampack.formats.c.rendering import Renderer, Shard
from streampack.formats.c.shards import STABLE_FILES
from streampack.pack.generated import GeneratedFile, Streamed


def stable_names(tag: str) -> list[str]:
    """The files for the names, the wiring, the ops, and each group of tensors, in that order."""
    parts = ["names", "wiring", "ops", *(f"tensors_{number}" for number in range(STABLE_FILES))]
    return [f"{tag}_{part}.c" for part in parts]


def stable_files(tag: str, shards: list[Shard | None], render: Renderer) -> list[GeneratedFile]:
    """The symbols are still named after their content, so a mixture of two builds does not link."""
    unused = render("_unused")
    return [
        GeneratedFile(name, _keyed(shard) if shard else unused, is_index=False)
        for name, shard in zip(stable_names(tag), shards, strict=True)
    ]


def _keyed(shard: Shard) -> bytes | Streamed:
    """A stable file's name does not show that its content has changed, so the shard's name is the key."""
    content = shard.content
    return content._replace(key=shard.name.encode()) if isinstance(content, Streamed) else content
