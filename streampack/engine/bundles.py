"""Small tensors side by side in one buffer, so that they share the calls that read, convert and write."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from xxhash import xxh3_128_digest

from streampack.core.fingerprints import CHUNK
from streampack.core.recipes import Conversion
from streampack.engine.output import Write
from streampack.engine.reading import thread_buffer
from streampack.engine.spans import ChunkDigests, Outcome, Span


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
    """Equal for spans that can share a buffer, and None for one that cannot."""
    job, view, tensor = span.job, span.access.view, span.job.tensor
    if span.start or not view or view.layout or view.dtype.is_packed or job.measure or job.reduction:
        return None
    if tensor is view:
        return view.dtype, job.file, job.returns_bytes
    is_simple = isinstance(tensor, Conversion) and tensor.IS_POINTWISE and tensor.source is view
    return (view.dtype, job.file, tensor.formula) if is_simple and not job.returns_bytes else None


def run_bundle(spans: Sequence[Span], descriptor: int, write: Write) -> list[Outcome]:
    job, views = spans[0].job, [span.access.view for span in spans if span.access.view]
    counts = list(accumulate((span.stop for span in spans), initial=0))
    bounds = [count * views[0].dtype.block_bytes for count in counts]
    source = thread_buffer(bounds[-1])[: bounds[-1]]
    for offset, start, stop in _stretches([view.offset for view in views], bounds):
        views[0].file.read_into(descriptor, source[start:stop], offset)
    source_digests = output_digests = [xxh3_128_digest(source[a:b]) for a, b in pairwise(bounds)]
    if job.returns_bytes:
        return [
            Outcome(ChunkDigests(digest, digest), content=bytes(source[a:b]))
            for digest, (a, b) in zip(source_digests, pairwise(bounds), strict=True)
        ]
    output = source
    if isinstance(job.tensor, Conversion):
        output = job.tensor.kernel(job.name)(0, [source])
        bounds = [count * job.tensor.dtype.block_bytes for count in counts]
        output_digests = [xxh3_128_digest(output[a:b]) for a, b in pairwise(bounds)]
    for offset, start, stop in _stretches([span.job.offset for span in spans], bounds):
        write(output[start:stop], job.file, offset)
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
