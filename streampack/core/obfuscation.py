"""--obfuscate: inner names become keyed hashes. The graph's structure and the weights stay readable."""

from streampack.core.errors import ConversionError
from streampack.core.options import keyed_hash


class Obfuscator:
    def __init__(self, key: str) -> None:
        self._key = key
        # The names that the model's callers need. A graph adds them before any name is hashed.
        self.kept = {""}
        # Each hash, and the name that it stands for.
        self.originals: dict[str, str] = {}
        self._hashes: dict[str, str] = {}

    def name(self, name: str) -> str:
        return name if name and name in self.kept else self.hash(name)

    def hash(self, name: str | bytes) -> str:
        text = name.decode(errors="replace") if isinstance(name, bytes) else name
        if (hashed := self._hashes.get(text)) is None:
            hashed = self._hashes[text] = keyed_hash(self._key, text)
        if self.originals.setdefault(hashed, text) != text or hashed in self.kept:
            raise ConversionError(
                f"--obfuscate: the hash of {text!r} collides with a name; choose another key"
            )
        return hashed
