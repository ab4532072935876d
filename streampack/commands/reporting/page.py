"""Laying out the report's charts, and rendering its page."""

from collections import Counter
from collections.abc import Iterator
from math import ceil, floor, log2, log10
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from streampack.commands.reports import ExtentState, Statistics, TensorStatistics
from streampack.core.errors import printable, size_text
from streampack.core.options import Options

WIDTH, CHART_HEIGHT = 1000, 300
MAP_ROWS = 8
# Extents narrower than this share a box with neighbours in the same state.
_NARROWEST = 4


class Axis(NamedTuple):
    """A logarithmic axis of `length` pixels, from one whole exponent to another."""

    low: int
    high: int
    length: int

    def place(self, exponent: float) -> float:
        return round((exponent - self.low) / (self.high - self.low) * self.length, 1)

    def ticks(self) -> range:
        return range(self.low, self.high + 1, ceil((self.high - self.low) / 10))


class Box(NamedTuple):
    row: int
    x: float
    width: float
    state: str
    label: str


def render(statistics: Statistics, source: str, options: Options) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=size_text, printable=printable)
    sizes: Counter[str] = Counter()
    for tensor in statistics.tensors:
        sizes[tensor.dtype] += tensor.nbytes
    # The largest errors come first, since those tensors are the ones that may need a --rule.
    rows = sorted(
        statistics.tensors, key=lambda row: -(2 if row.relative_error is None else row.relative_error)
    )
    return (
        environment.get_template("report.html.j2")
        .render(
            statistics=statistics,
            source=source,
            options=options.for_output(),
            is_dry=options.dry_run,
            sizes=sizes.most_common(),
            rows=rows,
            has_nodes=any(row.nodes for row in rows),
            boxes=list(_boxes(statistics)),
            width=WIDTH,
            height=CHART_HEIGHT,
            map_rows=MAP_ROWS,
            **_chart(rows),
        )
        .encode()
    )


def _chart(rows: list[TensorStatistics]) -> dict[str, Any]:
    points = [(row, log2(row.source_nbytes), log10(row.relative_error)) for row in rows if row.relative_error]
    if not points:
        return {"points": []}
    _, sizes, errors = zip(*points, strict=True)
    across = Axis(max(0, ceil(min(sizes)) - 1), floor(max(sizes)) + 1, WIDTH)
    up = Axis(ceil(min(errors)) - 1, floor(max(errors)) + 1, CHART_HEIGHT)
    return {
        "points": [(row, across.place(size), up.place(error)) for row, size, error in reversed(points)],
        "across": across,
        "up": up,
    }


def _boxes(statistics: Statistics) -> Iterator[Box]:
    scale = WIDTH * MAP_ROWS / statistics.data_file_bytes
    runs: list[list[ExtentState]] = []
    for extent in (extent for extent in statistics.extents if extent.length):
        is_narrow = runs and (extent.offset + extent.length - runs[-1][0].offset) * scale < 2 * _NARROWEST
        if is_narrow and runs[-1][0].state == extent.state:
            runs[-1].append(extent)
        else:
            runs.append([extent])
    # New and dead extents are drawn last, so that live ones do not cover their narrow boxes.
    for run in sorted(runs, key=lambda run: run[0].state != "live"):
        first, length = run[0], sum(extent.length for extent in run)
        more = f" and {len(run) - 1} more" if len(run) > 1 else ""
        label = f"{first.name or 'unused'}{more}: {size_text(length)} at {first.offset:,}, {first.state}"
        start, end = first.offset * scale, (run[-1].offset + run[-1].length) * scale
        for row in range(int(start // WIDTH), ceil(end / WIDTH)):
            left, right = max(start - row * WIDTH, 0), min(end - row * WIDTH, WIDTH)
            yield Box(row, round(left, 1), round(max(right - left, 1.5), 1), first.state, label)
