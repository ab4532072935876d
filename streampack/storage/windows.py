"""A stretch of a blob that is a file in its own right, such as an archive inside a larger file."""

from contextlib import AbstractContextManager

from streampack.core.blobs import Blob


class Window(Blob):
    _whole: Blob
    _offset: int

    @classmethod
    def into(cls, whole: Blob, offset: int, size: int) -> "Window":
        window = cls(f"{whole.path} at byte {offset}", whole.stamp._replace(size=size))
        window._whole, window._offset = whole, offset
        return window

    def open(self) -> AbstractContextManager[int]:
        return self._whole.open()

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        self._whole.read_into(descriptor, buffer, self._offset + offset)
