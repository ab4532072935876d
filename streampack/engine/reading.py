"""Getting a view's bytes: in mapped windows, by position, or through its decoder."""

import mmap
import threading
from collections.abc import Iterator

from streampack.core.fingerprints import CHUNK
from streampack.core.layouts import Literal, Runs, Zipped
from streampack.core.tensors import View
from streampack.storage.members import stretch

# Below this, a mapping costs more than the copy that it saves.
_SMALLEST_WINDOW = 256 << 10
# Mapped pages count as our memory.
_LARGEST_WINDOW = 8 << 20
_THREAD = threading.local()


def chunks(
    view: View,
    descriptor: int,
    start: int,
    stop: int,
    *,
    mapped: bool,
    slab: tuple[int, ...] | None = None,
    threads: int = 1,
) -> Iterator[memoryview]:
    """Elements `start` to `stop`, a chunk at a time. Each is valid until the next."""
    if view.layout is None:
        return _plain_chunks(view, descriptor, start, stop, mapped)
    size = view.dtype.nbytes(min(CHUNK, stop - start))
    return _recut(_decoded(view, descriptor, start, stop, slab, threads), size) if size else iter(())


def _ranges(start: int, stop: int) -> list[tuple[int, int]]:
    return [(first, min(first + CHUNK, stop)) for first in range(start, stop, CHUNK)]


def _decoded(
    view: View, descriptor: int, start: int, stop: int, slab: tuple[int, ...] | None, threads: int
) -> Iterator[memoryview]:
    layout, nbytes = view.layout, view.dtype.nbytes
    if isinstance(layout, Runs):
        from streampack.storage.runs import decode

        return (memoryview(decode(view, layout, descriptor, *part)) for part in _ranges(start, stop))
    if isinstance(layout, Literal):
        last = layout.content[-nbytes(1) :]
        parts = (
            (layout.content[nbytes(first) : nbytes(end)], end - first) for first, end in _ranges(start, stop)
        )
        return (memoryview(part + last * (count - len(part) // len(last))) for part, count in parts)
    if isinstance(layout, Zipped):
        return stretch(
            view.file, descriptor, layout.member, view.offset + nbytes(start), view.offset + nbytes(stop)
        )
    from streampack.engine.gathering import pieces

    return pieces(view, descriptor, start, stop, slab, threads)


def _recut(pieces: Iterator[memoryview], size: int) -> Iterator[memoryview]:
    carried, count = thread_buffer(size), 0
    for piece in pieces:
        while len(piece):
            if count == 0 and len(piece) >= size:
                yield piece[:size]
                piece = piece[size:]
                continue
            taken = min(size - count, len(piece))
            carried[count : count + taken] = piece[:taken]
            piece, count = piece[taken:], (count + taken) % size
            if count == 0:
                yield carried[:size]
    if count:
        yield carried[:count]


def _plain_chunks(view: View, descriptor: int, start: int, stop: int, mapped: bool) -> Iterator[memoryview]:
    nbytes = view.dtype.nbytes
    step, end = nbytes(CHUNK), view.offset + nbytes(stop)
    longest = max(step, _LARGEST_WINDOW - _LARGEST_WINDOW % step)
    for offset in range(view.offset + nbytes(start), end, longest):
        size = min(longest, end - offset)
        window = view.file.map(descriptor, offset, size) if mapped and size >= _SMALLEST_WINDOW else None
        for first in range(0, size, step):
            if window:
                yield window[first : first + step]
            else:
                count = min(step, size - first)
                view.file.read_into(descriptor, chunk := thread_buffer(count)[:count], offset + first)
                yield chunk


def thread_buffer(size: int) -> memoryview:
    """Kept for the thread's next span: fresh memory costs a fault for each page."""
    if len(getattr(_THREAD, "buffer", b"")) <= size:
        # A mapping starts on a page, which the system copies to fastest.
        _THREAD.buffer = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)
    return memoryview(_THREAD.buffer)
