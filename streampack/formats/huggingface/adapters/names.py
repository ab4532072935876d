"""Finding a base's tensors by the names that they have in memory, which are those that an adapter uses."""

import re
from collections.abc import Iterable

# A model's class puts these before the names of its parts, and they differ between versions of transformers.
_PREFIX = re.compile(r"((language_model|model|transformer|_orig_mod)\.)*")


class Names:
    def __init__(self, stored: Iterable[str]) -> None:
        self._stored = set(stored)
        self._by_short: dict[str, list[str]] = {}
        for name in self._stored:
            self._by_short.setdefault(_short(name), []).append(name)
        self._tops = {name.partition(".")[0] for name in self._by_short}

    def find(self, name: str) -> str | None:
        """None if the base has no such tensor, or several."""
        if name in self._stored:
            return name
        found = self._by_short.get(short := _short(name), [])
        top, _, rest = short.partition(".")
        if not found and top not in self._tops and short.count(".") > 1:
            # Only a model with a head has its class's prefix, such as "bert". The other side may lack it.
            guesses = [rest, *(f"{root}.{short}" for root in self._tops)]
            found = [stored for guess in guesses for stored in self._by_short.get(guess, [])]
        return found[0] if len(found) == 1 else None


def _short(name: str) -> str:
    return _PREFIX.sub("", name, count=1).replace(".block_sparse_moe.", ".mlp.")
