"""A unit of work, and the loop that every weight byte goes through.

Units and their results are plain, picklable values, so any executor can run them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import NamedTuple

from xxhash import xxh3_128_digest

from streampack.core.fingerprints import CHUNK, hashed_leaf
from streampack.core.recipes import Recipe
from streampack.engine.bundles import run_bundle
from streampack.engine.evaluation import NO_CHUNK, Evaluator
from streampack.engine.output import Destination, Write, writer
from streampack.engine.reading import chunks
from streampack.engine.spans import ChunkDigests, Outcome, Span


class Unit(NamedTuple):
    spans: list[Span]
    destination: Destination | None
    mapped: bool
    # For a unit that reads from servers: it waits for the bytes, and serves the reads from them.
    fetch: Callable[[], AbstractContextManager[None]] | None = None


def run_unit(unit: Unit) -> list[Outcome]:
    with writer(unit.destination) as write:
        return run_spans(unit, write)


def run_spans(unit: Unit, write: Write) -> list[Outcome]:
    results = []
    with (unit.fetch or nullcontext)():
        for file, spans in groupby(unit.spans, key=lambda span: span.access.view and span.access.view.file):
            with file.open() if file else nullcontext(-1) as descriptor:
                results += [_run_span(span, descriptor, write, unit.mapped) for span in spans]
    return results


def _run_span(span: Span, descriptor: int, write: Write, mapped: bool) -> Outcome:
    job, (view, slab, _, ready, threads), first, stop = span
    if first == stop:
        return Outcome(ChunkDigests(b"", b""))
    if job.members:
        return run_bundle(job, job.members, descriptor, write, mapped=mapped)
    tensor, starts = job.tensor, range(first, stop, CHUNK)
    evaluate = Evaluator(job.name, tensor, ready) if isinstance(tensor, Recipe) else None
    hashes_leaf = evaluate and hashed_leaf(tensor)
    given = (
        chunks(view, descriptor, first, stop, mapped=mapped, slab=slab, threads=threads)
        if view
        else [NO_CHUNK] * len(starts)
    )
    source_digests, output_digests, statistics, content, summary = [], [], [], [], None
    for chunk, start in zip(given, starts, strict=True):
        if hashes_leaf:
            source_digests.append(xxh3_128_digest(chunk))
        output = evaluate(start, min(start + CHUNK, stop), chunk) if evaluate else chunk
        output_digests.append(xxh3_128_digest(output))
        if job.offset is not None:
            write(output, job.file, job.offset + tensor.dtype.nbytes(start))
        if job.measure:
            from streampack.recipes.kernels.measuring import measure

            statistics.append(evaluate.statistics() if evaluate else measure(chunk, tensor.dtype, None))
        if job.reduction:
            summary = job.reduction.summarize(summary, start, output)
        if job.returns_bytes:
            content.append(bytes(output))
    digests = ChunkDigests(b"".join(source_digests or output_digests), b"".join(output_digests))
    return Outcome(digests, statistics, summary, b"".join(content))
