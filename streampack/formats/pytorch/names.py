"""Naming a checkpoint's tensors by their path in it, and listing the other values as skipped."""

from collections.abc import Iterator
from typing import Any

from streampack.core.limits import MAX_NAME, MAX_NESTING, MAX_TENSORS, check_count
from streampack.formats.numpy.reader import UnreadableError
from streampack.formats.pytorch.containers import Checkpoint, Part, is_storage
from streampack.formats.pytorch.tensors import entry_of, is_tensor, unwrapped
from streampack.storage.inert_pickle import Global, LongString, OpaqueKey, PickleError, Record, safe_key
from streampack.storage.listing import Listing

# A module keeps its tensors and children in these attributes. Leaving them out of the path gives the names of
# its state_dict.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# A container can appear twice in its parent, and so on upwards, which takes exponential time to walk.
_MAX_REVISITS = MAX_TENSORS // 4

Path = tuple[str, ...]


def list_tensors(path: str, checkpoint: Checkpoint) -> Listing:
    walk = _Walk(path, checkpoint.big_endian)
    walk.visit_part(checkpoint.main, ())
    if checkpoint.constants:
        walk.visit_part(checkpoint.constants, ("CONSTANTS",))
        walk.listing["skipped"]["code"] = "TorchScript"
    return walk.listing


class _Walk:
    def __init__(self, path: str, big_endian: bool) -> None:
        self._path, self._big_endian = path, big_endian
        self.listing = Listing(entries=[], skipped={}, refused=[])
        self._skipped: list[tuple[Path, str]] = []
        # Containers by id: whether one holds tensors, or None while we are inside it.
        self._seen: dict[int, bool | None] = {}
        self._revisits = 0

    def visit_part(self, part: Part, root: Path) -> None:
        self._places = part.places
        self._visit(part.value, root, 0, is_repeat=False)
        self.listing["skipped"].update((self._join(path) or "the root", what) for path, what in self._skipped)

    def _visit(self, value: Any, path: Path, depth: int, is_repeat: bool) -> bool:
        """List what is in `value`, and return whether it holds a tensor, an array or a storage."""
        if depth > MAX_NESTING:
            raise PickleError(f"it nests more than the limit of {MAX_NESTING} levels")
        self._revisits += is_repeat
        if self._revisits > _MAX_REVISITS:
            raise PickleError(
                f"its containers repeat each other more than the limit of {_MAX_REVISITS:,} times"
            )
        if is_tensor(value):
            tensor, states = unwrapped(value)
            self._add(path, tensor)
            children = [child for state in states for child in _attributes(state)]
            if not children:
                return True
        elif what := _array_like(value):
            self._skipped.append((path, what))
            return True
        elif isinstance(value, dict | list | tuple | Record):
            children = None
        else:
            return self._skip(path, value)
        if (holds := self._seen.get(id(value), True)) is None or (not holds and children is None):
            return self._skip(path, value)

        is_repeat |= id(value) in self._seen
        self._seen[id(value)], mark, holds = None, len(self._skipped), children is not None
        for keys, child in _children(value) if children is None else children:
            holds |= self._visit(child, (*path, *keys), depth + 1, is_repeat)
        self._seen[id(value)] = holds
        if not holds and path:
            del self._skipped[mark:]
            self._skip(path, value)
        return holds

    def _skip(self, path: Path, value: Any) -> bool:
        # `_metadata` is a state dict's own record of its modules' versions.
        if not _is_empty(value) and path[-1:] != ("_metadata",):
            self._skipped.append((path, _describe(value)))
        return False

    def _add(self, path: Path, tensor: Record) -> None:
        name = self._join(path) if path else None
        check_count(self._path, len(self.listing["entries"]) + len(self.listing["refused"]) + 1)
        try:
            self.listing["entries"].append(entry_of(self._path, name, tensor, self._places, self._big_endian))
        except UnreadableError as cause:
            self.listing["refused"].append((name, str(cause)))

    def _join(self, path: Path) -> str:
        if sum(map(len, path)) + len(path) > MAX_NAME:
            raise PickleError(f"it has a name above the limit of {MAX_NAME} characters")
        return ".".join(path)


def _children(value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for number, (key, child) in enumerate(value.items()):
            yield _key_names(key, number), child
            if isinstance(key, OpaqueKey) and is_tensor(key.value):
                yield (f"key{number}", "key"), key.value
    elif isinstance(value, list | tuple):
        yield from (((str(index),), child) for index, child in enumerate(value))
    elif isinstance(value, Record):
        if _is_mapping_of_pairs(value):
            yield from _children({safe_key(key): child for key, child in value.arguments[0]})
        elif isinstance(value.arguments, tuple):
            yield from _children([child for child in value.arguments if not isinstance(child, Global)])
        yield from _children(value.items) if not value.arguments else _children({"items": value.items})
        yield from _children(value.entries)
        yield from _attributes(value.state)


def _is_mapping_of_pairs(record: Record) -> bool:
    """Python 2 saves an OrderedDict as a list of pairs."""
    match record:
        case Record(Global("collections", "OrderedDict"), (list(pairs),)):
            return all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)
    return False


def _attributes(state: Any) -> Iterator[tuple[Path, Any]]:
    match state:
        case (dict() | None as ordinary, dict(slots)):
            yield from _children(ordinary)
            yield from _children(slots)
        case {"_modules": _, "_parameters": _}:
            for keys, child in _children(state):
                if keys and keys[0] in _MODULE_PARTS:
                    yield from _children(child)
                else:
                    yield keys, child
        case dict():
            yield from _children(state)
        case _:
            yield ("state",), state


def _key_names(key: Any, number: int) -> Path:
    match key:
        case tuple():
            return tuple(name for part in key for name in _key_names(part, number))
        case bytes():
            return (key.decode(errors="backslashreplace"),)
        case OpaqueKey(Record(Global("_codecs", "encode"), (str(text), _))):  # bytes, up to protocol 2
            return _key_names(text.encode("latin-1", "replace"), number)
        case OpaqueKey(Record(Global(name="scalar"), (Record(arguments=(str(kind), *_)), content))):
            return (_numpy_scalar(kind, content) or f"key{number}",)
        case OpaqueKey(Record(Global(), (str(member) | int(member),))):  # a member of an enum
            return (str(member),)
        case OpaqueKey():
            return (f"key{number}",)
    return (str(key),)


def _numpy_scalar(kind: str, content: Any) -> str | None:
    match content:
        case Record(Global("_codecs", "encode"), (str(text), _)):
            content = text.encode("latin-1", "replace")
    if not isinstance(content, bytes):
        return None
    if kind.startswith(("i", "u")):
        return str(int.from_bytes(content[:8], "little", signed=kind.startswith("i")))
    return content.decode("utf-32-le", "replace") if kind.startswith("U") else None


def _array_like(value: Any) -> str | None:
    if is_storage(value):
        return "bare storage"
    maker = value.maker if isinstance(value, Record) else None
    if (
        isinstance(maker, Global)
        and maker.module.startswith("numpy")
        and maker.name in ("_reconstruct", "_frombuffer")
    ):
        return "numpy array"
    return None


def _is_empty(value: Any) -> bool:
    if isinstance(value, Record):
        is_collection = isinstance(value.maker, Global) and value.maker.module == "collections"
        return is_collection and not (value.arguments or value.items or value.entries or value.state)
    return value is None or (isinstance(value, dict | list | tuple) and not value)


def _describe(value: Any) -> str:
    if isinstance(value, Record):
        return str(value.maker) if isinstance(value.maker, Global) else "object"
    return (
        "class or function"
        if isinstance(value, Global)
        else "str"
        if isinstance(value, LongString)
        else type(value).__name__
    )
