"""Getting a source tensor's bytes: in mapped windows, or by position."""

import mmap
import threading
from collections.abc import Iterator

from streampack.model.tensors import View
from streampack.stream.fingerprints import CHUNK

# Below this, a mapping costs more than the copy that it saves.
_SMALLEST_WINDOW = 256 << 10
_THREAD = threading.local()


def read_range(view: View, descriptor: int, start: int, stop: int) -> bytes:
    if view.runs:
        from streampack.model.runs import decode

        return decode(view, descriptor, start, stop)
    skipped = view.dtype.nbytes(start)
    return view.file.read_at(descriptor, view.offset + skipped, view.dtype.nbytes(stop) - skipped)


def chunks(view: View, descriptor: int, start: int, stop: int, *, mapped: bool) -> Iterator[memoryview]:
    """Elements `start` to `stop`, a chunk at a time. Each is valid until the next."""
    ranges = [(first, min(first + CHUNK, stop)) for first in range(start, stop, CHUNK)]
    if view.runs:
        for first, last in ranges:
            yield memoryview(read_range(view, descriptor, first, last))
        return
    nbytes = view.dtype.nbytes
    offset = view.offset + nbytes(start)
    if mapped and nbytes(stop - start) >= _SMALLEST_WINDOW:
        window = _map_window(view, descriptor, offset, nbytes(stop - start))
        for first, last in ranges:
            yield window[nbytes(first - start) : nbytes(last - start)]
    else:
        buffer = _thread_buffer(nbytes(min(CHUNK, stop - start)))
        for first, last in ranges:
            chunk = buffer[: nbytes(last - first)]
            view.file.read_into(descriptor, chunk, offset + nbytes(first - start))
            yield chunk


def _thread_buffer(size: int) -> memoryview:
    """Kept for the thread's next span: fresh memory costs a fault for each page."""
    if len(getattr(_THREAD, "buffer", b"")) <= size:
        # A mapping starts on a page, which the system copies to fastest.
        _THREAD.buffer = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)
    return memoryview(_THREAD.buffer)


def _map_window(view: View, descriptor: int, offset: int, length: int) -> memoryview:
    """Unmapped when the last slice of it is dropped."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        window = mmap.mmap(descriptor, lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
    except ValueError:  # the file no longer reaches that far
        raise view.file.changed() from None
    return memoryview(window)[lead:]
