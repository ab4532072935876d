"""A progress bar in bytes, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    bar: Any = None

    def show(done: int, due: int) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm

            bar = tqdm(total=due, unit="B", unit_scale=True, unit_divisor=1024, leave=False)
        bar.total = due
        bar.update(done - bar.n)

    try:
        yield show if sys.stderr.isatty() else None
    finally:
        if bar is not None:
            bar.close()
