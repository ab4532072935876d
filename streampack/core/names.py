"""Making names unique."""

from collections.abc import Iterable
from itertools import count


class Names:
    def __init__(self, taken: Iterable[str] = (), separator: str = "#") -> None:
        self._taken, self._separator = set(taken), separator
        self._repeats: dict[str, count[int]] = {}

    def fresh(self, label: str) -> str:
        name = label
        while name in self._taken:
            name = f"{label}{self._separator}{next(self._repeats.setdefault(label, count(2)))}"
        self._taken.add(name)
        return name
