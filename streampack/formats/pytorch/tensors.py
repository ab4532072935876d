"""Reading a tensor's dtype, shape and place from the pickled call that would rebuild it."""

from typing import Any

from streampack.core import dtypes
from streampack.core.errors import SourceError
from streampack.core.layouts import Strided, reach, unless_plain
from streampack.core.limits import MAX_NESTING
from streampack.core.tensors import shape_fault
from streampack.formats.numpy.reader import UnreadableError
from streampack.formats.pytorch.containers import Place, reference
from streampack.storage.inert_pickle import Global, PickleError, Record
from streampack.storage.listing import Entry

_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_REFUSED = {
    "_rebuild_qtensor": "is quantized; save its .dequantize() or .int_repr()",
    "_rebuild_sparse_tensor": "is sparse; save its .to_dense()",
    "_rebuild_sparse_csr_tensor": "is sparse; save its .to_dense()",
    "_rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
    "_rebuild_nested_tensor": "is a nested tensor; save its parts",
    "_rebuild_njt": "is a nested tensor; save its parts",
    "_rebuild_wrapper_subclass": "is of a quantized, distributed or otherwise wrapping subclass; "
    "save a plain tensor",
}
_PACKED_PAIRS = "float4_e2m1fn_x2"


def is_tensor(value: Any) -> bool:
    """Whether the value is a call that rebuilds a tensor.

    Unknown calls count too, so that such a tensor is refused and not skipped as other data.
    """
    return (
        isinstance(value, Record)
        and isinstance(maker := value.maker, Global)
        and maker.module.partition(".")[0] == "torch"
        and (maker.name.startswith("_rebuild_") or str(maker) == "torch.nn.parameter.Parameter")
    )


def unwrapped(record: Record) -> tuple[Record, list[Any]]:
    """The tensor inside parameters and subclasses, and the Python attributes that those carry."""
    states = []
    for _ in range(MAX_NESTING):
        match record.maker.name, record.arguments:
            case "_rebuild_parameter" | "Parameter", (inner, *_):
                pass
            case "_rebuild_parameter_with_state", (inner, _, _, state):
                states.append(state)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (maker, _, arguments, state):
                inner = Record(maker, arguments)
                states.append(state)
            case _:
                return record, states
        if not is_tensor(inner):
            return record, states
        record = inner
    raise PickleError(f"it nests more than the limit of {MAX_NESTING} levels")


def entry_of(
    path: str, name: str | None, record: Record, places: dict[str, Place], big_endian: bool
) -> Entry:
    def fault(what: str) -> SourceError:
        return SourceError(f"{path}: {'its tensor' if name is None else f'tensor {name!r}'} {what}")

    match record.maker.name, record.arguments:
        case "_rebuild_device_tensor_from_cpu_tensor", (inner, Global(name=wanted), *_) if (
            is_tensor(inner) and inner.maker.name in _PLAIN
        ):
            entry = entry_of(path, name, inner, places, big_endian)
            if entry.dtype != wanted:
                raise UnreadableError(f"is stored as {entry.dtype} for a device's {wanted}; save its .cpu()")
            return entry
        case "_rebuild_tensor_v3", (
            stored,
            int(first),
            tuple(shape),
            tuple(strides),
            _,
            _,
            Global(name=kind),
            *rest,
        ):
            storage = reference(stored)
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (
            stored,
            int(first),
            tuple(shape),
            tuple(strides),
            *rest,
        ):
            storage, rest = reference(stored), rest[2:]
            kind = storage.dtype
        case maker, _ if maker in _PLAIN:
            raise fault("is damaged: it lacks its storage, shape or strides")
        case maker, _:
            raise UnreadableError(_REFUSED.get(maker, f"is made by {record.maker}; save a plain tensor"))

    dtype = dtypes.BY_NAME.get("uint8" if kind == _PACKED_PAIRS else kind)
    if dtype is None or dtype.is_packed:
        raise UnreadableError(f"has the dtype {kind}, which streampack does not store")
    if wrong := shape_fault(shape):
        raise fault(wrong)
    if len(strides) != len(shape) or not all(type(n) is int and 0 <= n < 1 << 63 for n in (first, *strides)):
        raise fault("has impossible strides or an impossible offset")
    if (place := places.get(storage.key)) is None:
        raise fault(f"lacks its storage {storage.key!r}: the file is incomplete")
    start = storage.first * storage.width + dtype.nbytes(first) if 0 not in shape else 0
    if start + dtype.nbytes(reach(shape, strides)) > place.size:
        raise fault(f"reaches past the end of its storage of {place.size} bytes: the file is damaged")
    flags = rest[0] if rest and isinstance(rest[0], dict) else {}
    if any(flag not in ("conj", "neg") for flag, is_set in flags.items() if is_set):
        raise UnreadableError("has a flag that streampack does not know")
    if kind == _PACKED_PAIRS:
        if not shape or unless_plain(shape, Strided(strides)):
            raise UnreadableError("is a strided view of packed 4-bit pairs; save its .contiguous()")
        pairs = [*shape[:-1], 2 * shape[-1]]
        return Entry(name, "float4_e2m1fn", pairs, place.offset + start, None, place.member)
    strided = strides, big_endian, bool(flags.get("conj")), bool(flags.get("neg"))
    return Entry(name, dtype.name, list(shape), place.offset + start, strided, place.member)
