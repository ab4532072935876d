"""Ending with a message when a file is truncated under a mapping."""

import ctypes
import os
import signal

_MESSAGE = (
    b"streampack: error: a file was truncated or became unreadable while it was being read; "
    b"the previous build is intact. Try again once it is saved, or pass --no-mmap\n"
)


def _on_bus_error(_: int) -> None:
    os.write(2, _MESSAGE)
    os._exit(2)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)


def exit_on_bus_error() -> None:
    # A handler set with signal.signal never runs: the faulting read is retried before Python gets a turn.
    ctypes.CDLL(None).signal(int(signal.SIGBUS), _HANDLER)
