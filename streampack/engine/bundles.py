"""Small tensors side by side in one job, so that they share the work of planning, reading and writing.

A bundle's tensor is flat, and no longer than a chunk. It has a digest for each member, where any other job
has one for each chunk.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, pairwise

from xxhash import xxh3_128_digest

from streampack.core.errors import ConversionError
from streampack.core.fingerprints import CHUNK, DIGEST_SIZE, heading
from streampack.core.recipes import Conversion
from streampack.core.tensors import View
from streampack.engine.output import Write
from streampack.engine.reading import chunks, thread_buffer
from streampack.engine.spans import ChunkDigests, Digests, Job, Members, Outcome

_MOST_MEMBERS = 256


def bundled(jobs: Iterable[Job]) -> list[Job]:
    """In order. It depends on the jobs alone, so a resumed build finds its bundles in the journal."""
    found: list[Job] = []
    members: list[Job] = []
    counts: list[int] = []
    kind, total = None, 0
    for job in jobs:
        following, size = _kind(job), job.tensor.source.count
        if members and (following != kind or not 0 < size <= CHUNK - total or len(members) == _MOST_MEMBERS):
            found.append(_joined(members, counts))
            members, counts, total = [], [], 0
        if following and size:
            members.append(job)
            counts.append(size)
            kind, total = following, total + size
        else:
            found.append(job)
    return [*found, _joined(members, counts)] if members else found


def _kind(job: Job) -> object:
    """Equal for jobs that can share a buffer, and None for one that cannot."""
    _, tensor, file, offset, limit, _, measure, returns_bytes, reduction, members = job
    view = tensor.source
    if type(view) is not View or view.layout or view.dtype.block_length > 1:
        return None
    if limit is not None or measure or returns_bytes or reduction or members:
        return None
    if tensor is view:
        return view.file, view.dtype, file, offset is None
    if isinstance(tensor, Conversion) and tensor.IS_POINTWISE:
        return view.file, view.dtype, file, offset is None, tensor.text
    return None


def _joined(jobs: list[Job], counts: list[int]) -> Job:
    first = jobs[0]
    if len(jobs) == 1:
        return first
    views = [job.tensor.leaves[0] for job in jobs]
    flat = View(views[0].dtype, (sum(counts),), views[0].file, views[0].offset)
    members = Members(
        names=[job.name for job in jobs],
        shapes=[view.shape for view in views],
        counts=array("q", counts),
        sources=array("q", [view.offset for view in views]),
        outputs=array("q", [job.offset for job in jobs if job.offset is not None]),
    )
    tensor = replace(first.tensor, source=flat) if isinstance(first.tensor, Conversion) else flat
    return Job(first.name, tensor, first.file, first.offset, members=members)


def unbundled(jobs: Sequence[Job], results: Sequence[Digests]) -> Iterator[Digests]:
    """The result of each job that went into `bundled`, given what came out of that and its results."""
    for job, result in zip(jobs, results, strict=True):
        if not (job.members and result.members):
            yield result
            continue
        (source, output), before, after = result.members, job.tensor.source.dtype.name, job.tensor.dtype.name
        for start, shape in zip(count(0, DIGEST_SIZE), job.members.shapes, strict=False):
            fingerprint = xxh3_128_digest(heading(before, shape) + source[start : start + DIGEST_SIZE])
            checksum = xxh3_128_digest(heading(after, shape) + output[start : start + DIGEST_SIZE])
            yield Digests(fingerprint, checksum, result.resumed, None)


def run_bundle(job: Job, members: Members, descriptor: int, write: Write, *, mapped: bool) -> Outcome:
    tensor, view = job.tensor, job.tensor.leaves[0]
    bounds = list(accumulate(members.counts, initial=0))
    source_bounds, output_bounds = (
        [size * at for at in bounds] for size in (view.dtype.block_bytes, tensor.dtype.block_bytes)
    )
    if len(stretches := _stretches(members.sources, source_bounds)) == 1:
        source = next(chunks(view, descriptor, 0, bounds[-1], mapped=mapped))
    else:
        source = thread_buffer(source_bounds[-1])[: source_bounds[-1]]
        for offset, start, stop in stretches:
            view.file.read_into(descriptor, source[start:stop], offset)
    # Short hashes hold the GIL, so they come after the kernel has brought the bytes into the cache.
    output = _converted(tensor, members, source, source_bounds) if isinstance(tensor, Conversion) else source
    source_digests = _digests(source, source_bounds)
    output_digests = source_digests if output is source else _digests(output, output_bounds)
    for offset, start, stop in _stretches(members.outputs, output_bounds):
        write(output[start:stop], job.file, offset)
    return Outcome(ChunkDigests(source_digests, output_digests))


def _converted(tensor: Conversion, members: Members, source: memoryview, bounds: list[int]) -> memoryview:
    try:
        return tensor.kernel(members.names[0])(0, [source])
    except ConversionError:
        # One by one, the message names the right tensor.
        for name, (start, stop) in zip(members.names, pairwise(bounds), strict=True):
            tensor.kernel(name)(0, [source[start:stop]])
        raise


def _digests(content: memoryview, bounds: list[int]) -> bytes:
    return b"".join([xxh3_128_digest(content[start:stop]) for start, stop in pairwise(bounds)])


def _stretches(offsets: Sequence[int], bounds: Sequence[int]) -> list[tuple[int, int, int]]:
    """Joins the parts of a buffer that follow each other in the file too: its offset, and their bounds."""
    shifts = [offset - start for offset, start in zip(offsets, bounds, strict=False)]
    firsts = [index for index, shift in enumerate(shifts) if not index or shift != shifts[index - 1]]
    return [(offsets[first], bounds[first], bounds[end]) for first, end in pairwise([*firsts, len(offsets)])]
