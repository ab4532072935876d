"""Mapping a file without keeping it open. The mmap module keeps a descriptor, and a store has many files."""

import ctypes
import mmap
import os
import weakref
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
)
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(descriptor: int, size: int) -> memoryview:
    """Read-only. It is unmapped when the last view of it is dropped."""
    address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    content = (ctypes.c_ubyte * size).from_address(address)
    # Arrays may still be in use while the interpreter exits.
    weakref.finalize(content, _LIBC.munmap, address, size).atexit = False
    return memoryview(content).cast("B").toreadonly()


def writable(part: memoryview, address: int) -> memoryview:
    """Given a part of a mapping and its address. A write then copies its page, and spares the file."""
    lead = address % mmap.PAGESIZE
    if _LIBC.mprotect(address - lead, lead + len(part), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    content: Any = (ctypes.c_ubyte * len(part)).from_address(address)
    content.mapping = part
    return memoryview(content).cast("B")
