"""Small tensors side by side in one buffer, so that they share the calls that read, convert and write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from xxhash import xxh3_128_digest

from streampack.core.tensors import Cast, View
from streampack.engine.fingerprints import CHUNK
from streampack.engine.reading import thread_buffer
from streampack.engine.spans import ChunkDigests, Outcome, Span

Write = Callable[[memoryview, int], None]


def bundled(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """In order. Those of a list are converted alike, and together no longer than a chunk."""
    bundle: list[Span] = []
    kind, count = None, 0
    for span in spans:
        following = _kind(span)
        if bundle and (kind is None or following != kind or count + span.stop - span.start > CHUNK):
            yield bundle
            bundle, count = [], 0
        bundle.append(span)
        kind, count = following, count + span.stop - span.start
    if bundle:
        yield bundle


def _kind(span: Span) -> object:
    """None for a span that needs care of its own."""
    job, view, tensor = span.job, span.access.view, span.job.tensor
    if span.start or not span.stop or view.layout or view.dtype.bits < 8:
        return None
    if job.measure or job.maxima_axis is not None or job.pick_stride > 1:
        return None
    if type(tensor) is Cast:
        return view.dtype, tensor.dtype, tensor.on_overflow, tensor.truncates
    return (view.dtype, job.pick_stride) if type(tensor) is View else None


def run_bundle(
    spans: Sequence[Span], descriptor: int, convert: Callable[[memoryview], memoryview] | None, write: Write
) -> list[Outcome]:
    view, tensor = spans[0].access.view, spans[0].job.tensor
    counts = list(accumulate((span.stop for span in spans), initial=0))
    bounds = [count * (view.dtype.bits // 8) for count in counts]
    source = thread_buffer(bounds[-1])[: bounds[-1]]
    for offset, start, stop in _stretches([span.access.view.offset for span in spans], bounds):
        view.file.read_into(descriptor, source[start:stop], offset)
    source_digests = output_digests = [xxh3_128_digest(source[a:b]) for a, b in pairwise(bounds)]
    if spans[0].job.pick_stride:
        return [
            Outcome(ChunkDigests(digest, digest), picked=bytes(source[a:b]))
            for digest, (a, b) in zip(source_digests, pairwise(bounds), strict=True)
        ]
    output = source
    if convert:
        output, bounds = convert(source), [count * (tensor.dtype.bits // 8) for count in counts]
        output_digests = [xxh3_128_digest(output[a:b]) for a, b in pairwise(bounds)]
    for offset, start, stop in _stretches([span.job.offset for span in spans], bounds):
        write(output[start:stop], offset)
    return [Outcome(digests) for digests in map(ChunkDigests, source_digests, output_digests)]


def _stretches(offsets: Sequence[int | None], bounds: Sequence[int]) -> list[list[int]]:
    """Joins the parts of a buffer that follow each other in the file too: its offset, and their bounds."""
    found: list[list[int]] = []
    for offset, (start, stop) in zip(offsets, pairwise(bounds), strict=True):
        if found and found[-1][2] == start and offset == found[-1][0] + start - found[-1][1]:
            found[-1][2] = stop
        elif offset is not None:
            found.append([offset, start, stop])
    return found
