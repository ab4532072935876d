"""A unit of work, and the loop that every weight byte goes through.

Units and their results are plain, picklable values, so any executor can run them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from xxhash import xxh3_128_digest

from streampack.core.errors import ConversionError, OutputError, os_errors_as
from streampack.core.tensors import Cast, Quantized, Stepped
from streampack.engine.bundles import Write, bundled, run_bundle
from streampack.engine.fingerprints import CHUNK
from streampack.engine.reading import chunks
from streampack.engine.spans import ChunkDigests, Outcome, Span
from streampack.pack.folder import start_writeback, write_at

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNSIGNED: dict[int, Literal["B", "H", "I", "Q"]] = {8: "B", 16: "H", 32: "I", 64: "Q"}


class Destination(NamedTuple):
    data_file: str
    journal: str


class Unit(NamedTuple):
    spans: list[Span]
    destination: Destination | None
    mapped: bool


class Converter(Protocol):
    def __call__(self, chunk: memoryview) -> memoryview: ...

    def restored(self) -> "NDArray[Any]": ...


def run_unit(unit: Unit) -> list[Outcome]:
    with writer(unit.destination) as write:
        return run_spans(unit, write)


def run_spans(unit: Unit, write: Write) -> list[Outcome]:
    results = []
    for file, spans in groupby(unit.spans, key=lambda span: span.access.view.file):
        with file.open() as descriptor:
            for bundle in bundled(spans):
                results += _run_together(bundle, descriptor, write, unit.mapped)
    return results


def _run_together(spans: list[Span], source: int, write: Write, mapped: bool) -> list[Outcome]:
    if len(spans) > 1:
        # One by one, the error names the right tensor.
        with suppress(ConversionError):
            convert = converter(spans[0]._replace(stop=sum(span.stop for span in spans)))
            return run_bundle(spans, source, convert, write)
    return [_run_span(span, source, write, mapped) for span in spans]


def _run_span(span: Span, source: int, write: Write, mapped: bool) -> Outcome:
    job, view = span.job, span.access.view
    convert = converter(span)
    source_digests, output_digests, figures, picked = [], [], [], []
    maxima: dict[tuple[int, int], NDArray[Any]] = {}
    start = span.start
    for chunk in chunks(view, source, span.start, span.stop, mapped=mapped, slab=span.access.slab):
        source_digests.append(xxh3_128_digest(chunk))
        output = convert(chunk) if convert else chunk
        output_digests.append(xxh3_128_digest(output) if convert else source_digests[-1])
        if job.offset is not None:
            write(output, job.offset + job.tensor.dtype.nbytes(start))
        if job.measure:
            from streampack.recipes.measuring import measure

            figures.append(measure(chunk, view.dtype, convert.restored() if convert else None))
        if job.maxima_axis is not None:
            from streampack.recipes.channels import add_maxima

            add_maxima(maxima, chunk, view, job.maxima_axis, start)
        if stride := job.pick_stride:
            elements = chunk.cast(_UNSIGNED[view.dtype.bits])
            picked.append(elements[-start % stride :: stride].tobytes())
        start += CHUNK
    digests = ChunkDigests(b"".join(source_digests), b"".join(output_digests))
    runs = [(first, largest) for (first, _), largest in maxima.items()]
    return Outcome(digests, figures, runs, b"".join(picked))


def converter(span: Span) -> Converter | None:
    tensor, size = span.job.tensor, min(CHUNK, span.stop - span.start)
    if isinstance(tensor, Cast):
        from streampack.recipes.cast import Caster

        return Caster(span.job.name, tensor, size)
    if isinstance(tensor, Stepped):
        from streampack.recipes.cast import Stepper

        return Stepper(tensor)
    if isinstance(tensor, Quantized) and span.access.scales:
        from streampack.recipes.channels import Quantizer

        return Quantizer(tensor, span.access.scales, span.start, size)
    return None


@contextmanager
def writer(destination: Destination | None, *, writes_back: bool = True) -> Iterator[Write]:
    if destination is None:
        yield lambda chunk, offset: None
        return
    action = f"cannot write the data file in {os.path.dirname(destination.data_file) or os.curdir}"
    with os_errors_as(OutputError, action):
        descriptor = os.open(destination.data_file, os.O_WRONLY)
    written: list[tuple[int, int]] = []

    def write(chunk: memoryview, offset: int) -> None:
        with suppress(OSError):
            os.utime(destination.journal)  # shows that this write is ours
        with os_errors_as(OutputError, action):
            write_at(descriptor, chunk, offset)
        written.append((offset, offset + len(chunk)))

    try:
        yield write
        if written and writes_back:
            start_writeback(descriptor, written[0][0], written[-1][1])
    finally:
        os.close(descriptor)
