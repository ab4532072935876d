"""A progress bar in bytes, on a terminal only."""

import sys
from typing import Any


class ProgressBar:
    """Appears when it is first called, and again after each `clear`."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._is_wanted = sys.stderr is not None and sys.stderr.isatty()

    def __call__(self, done: int, due: int) -> None:
        if not self._is_wanted:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=due, unit="B", unit_scale=True, unit_divisor=1024, leave=False)
        self._bar.total = due
        self._bar.update(done - self._bar.n)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
