"""Finding a base's tensors by the names that they have in memory, which are those that an adapter uses."""

import re
from collections.abc import Iterable

# A class with a head puts these, or its model's type, before the names. They differ between versions too.
_PREFIX = re.compile(r"((language_model|model|transformer|bert|roberta|deberta|_orig_mod)\.)*")


class Names:
    def __init__(self, stored: Iterable[str], model_type: object) -> None:
        self._stored, self._own_prefix = set(stored), f"{model_type}.".replace("-", "_")
        self._by_short: dict[str, list[str]] = {}
        for name in self._stored:
            self._by_short.setdefault(self._short(name), []).append(name)

    def find(self, name: str) -> str | None:
        """None if the base has no such tensor, or several."""
        found = [name] if name in self._stored else self._by_short.get(self._short(name), [])
        return found[0] if len(found) == 1 else None

    def _short(self, name: str) -> str:
        short = _PREFIX.sub("", name.removeprefix(self._own_prefix), count=1)
        return short.replace(".block_sparse_moe.", ".mlp.")
