"""The memory that a twin writes its results to."""


class OutputBuffer:
    """Keeps its memory from chunk to chunk, since fresh memory costs a fault for each page."""

    def __init__(self) -> None:
        self._memory = self.last = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if size > len(self._memory) or self._memory.readonly:
            self._memory = memoryview(bytearray(size))
        self.last = self._memory[:size]
        return self.last
