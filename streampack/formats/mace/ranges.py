"""--ranges: the least and the largest value of each activation."""

from math import isfinite
from pathlib import Path

from streampack.core.errors import UsageError, os_errors_as
from streampack.graph.lowering.net import Limits

MAX_RANGES_BYTES = 64 << 20


def read_ranges(path: str) -> dict[str, Limits]:
    """Read the ranges by name. A name on several lines, one for each sample input, gets their union."""
    with os_errors_as(UsageError, f"--ranges: cannot read {path}"):
        if Path(path).stat().st_size > MAX_RANGES_BYTES:
            raise UsageError(f"--ranges: {path} is above the limit of 64 MiB")
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError:
            raise UsageError(f"--ranges: {path} is not UTF-8 text; save it as UTF-8") from None
    ranges: dict[str, Limits] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        name, _, numbers = line.rpartition("@@")
        try:
            low, high = map(float, numbers.split(","))
        except ValueError:
            low, high = 1, 0
        if not (name.strip() and low <= high and isfinite(high - low)):
            raise UsageError(f"--ranges: {path}, line {number} is not NAME@@MIN,MAX with finite MIN <= MAX")
        name = name.strip().removesuffix(":0")
        earlier = ranges.get(name, (low, high))
        ranges[name] = min(low, earlier[0]), max(high, earlier[1])
    return ranges
