"""All that a build reads: the source, the models to average it with, and the adapters to merge."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streampack.core.errors import UsageError
from streampack.core.option import is_url
from streampack.core.options import Options
from streampack.formats import checkpoints, sources
from streampack.formats.sources import Source
from streampack.pack.folder import as_source
from streampack.storage.remote.addresses import as_typed, refuse_namesakes
from streampack.storage.remote.hosts import look_again

_WEIGHTED = re.compile(r"(.+)=\s*([-+]?(?:\d{1,20}\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.DOTALL | re.IGNORECASE)
_MAPPING = Path("the mapping")


class Weighted(NamedTuple):
    source: Source
    weight: float


class Inputs(NamedTuple):
    source: Source
    others: list[Weighted]
    adapters: list[Weighted]

    @property
    def all(self) -> list[Source]:
        return [self.source, *(source for source, _ in (*self.others, *self.adapters))]

    @property
    def assets(self) -> list[Path]:
        return [path for source in self.all for path in source.assets.values()]

    @property
    def entries(self) -> list[Path]:
        return [path for source in self.all for path in source.entries]

    def identity(self) -> list[str]:
        """Equal for builds that start from the same files, and weigh them alike."""
        weights = [
            f"{option} {weight.hex()} {source.entries[0].absolute()}"
            for option, given in (("average", self.others), ("lora", self.adapters))
            for source, weight in given
        ]
        return [*(str(path.absolute()) for path in (*self.entries, *self.assets)), *weights]

    def record(self, options: Options) -> dict[str, list[str]]:
        """What the manifest says was merged. It has no paths, which mean nothing on another machine."""
        return {
            option: [
                f"{'hidden' if options.obfuscate else _last_part(source.path)}={weight}"
                for source, weight in given
            ]
            for option, given in (("average", self.others), ("lora", self.adapters))
            if given
        }


def _last_part(path: Path) -> str:
    return os.path.basename(os.path.abspath(path)).encode(errors="replace").decode()


def find_inputs(
    source: Path | Mapping[Any, Any], options: Options, output: Path | None = None, max_age: float = 0
) -> Inputs:
    """What a server said less than `max_age` seconds ago is not asked again."""
    look_again(max_age)

    averaged, adapters = (
        [_path_and_weight(text) for text in texts] for texts in (options.average, options.lora)
    )
    first = as_typed(str(source)) if isinstance(source, Path) else ""
    refuse_namesakes([first, *(path for path, _ in averaged + adapters)])

    def weighted(path: str, weight: float, locate: checkpoints.Locate) -> Weighted:
        return Weighted(checkpoints.find(as_source(path, "the path"), locate, output), weight)

    return Inputs(
        checkpoints.find(source, output=output)
        if isinstance(source, Path)
        else Source(_MAPPING, [_MAPPING], arrays=source),
        [weighted(path, weight, sources.locate) for path, weight in averaged],
        [weighted(path, weight, sources.locate_adapter) for path, weight in adapters],
    )


def _path_and_weight(text: str) -> tuple[str, float]:
    # A checkpoint can have a name such as "epoch=3", and a query can end like "?version=3".
    ends_with_a_value = is_url(text) and "?" in text and re.split(r"[?&]", text)[-1].count("=") < 2
    if os.path.lexists(text) or ends_with_a_value or not (match := _WEIGHTED.fullmatch(text)):
        return text, 1.0
    if not abs(weight := float(match[2])) < 1e30:
        raise UsageError(f"the weight {weight:g} is too large")
    return match[1], weight
