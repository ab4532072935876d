"""Target `flappie`: a flip-flop network as the C header that Flappie compiles in."""

import re
from collections.abc import Collection, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from streampack.core.dtypes import BY_NAME, F32, F64
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.engine.checking import read_extent
from streampack.formats.flappie import ID, hex_floats
from streampack.formats.writing import DataFileWriter
from streampack.pack.generated import GeneratedFile, Streamed
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Extent, Manifest

_STEM = "rnnrf_flipflop"
# Each recurrent layer's path in Sloika's tree, and its name in Flappie. A backward layer is the only child of
# a wrapper, hence the ".0".
_RECURRENT = {"1.0": "gruB1", "2": "gruF2", "3.0": "gruB3", "4": "gruF4", "5.0": "gruB5"}
_FILTERS, _STRIDE, _LAST = "0.W", "0.stride", "6"
_LANES = 4  # floats in Flappie's SIMD vector
_MAD_FACTOR = 1.4826
_TEXT_PER_VALUE = 16  # bytes, roughly


class _Layer(NamedTuple):
    place: str
    name: str
    weights: tuple[str, ...]


class _Matrix(NamedTuple):
    tensor: str
    extent: Extent
    columns: int
    factor: float


def _layers(names: Collection[str]) -> list[_Layer]:
    is_residual = "1.0.0.iW" in names
    weights = ("iW", "sW", "sW2", "b") if is_residual else ("iW", "sW", "b")
    recurrent = (_Layer(place + ".0" * is_residual, name, weights) for place, name in _RECURRENT.items())
    return [_Layer("0", "conv", ("W", "b")), *recurrent, _Layer(_LAST, "FF", ("W", "b"))]


class FlappieWriter(DataFileWriter):
    """The header's length depends on the values, so it is rendered from the finished data file."""

    STANDS_ALONE = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)?", options[ID]):
            raise UsageError(
                f"--id {options[ID]!r} is not a C identifier, and the header's names are made of it"
            )
        if options.obfuscate:
            raise UsageError("Flappie finds the weights by their names, so --obfuscate cannot hide them")

    def file_names(self) -> list[str]:
        return [f"{self.tag}.h"]

    def lower(self, model: Model) -> bytes:
        _check(model)
        return b""

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        parts = list(_parts(manifest))
        matrices = [part for part in parts if isinstance(part, _Matrix)]
        key = [part if isinstance(part, str) else (part.extent.checksum, part.factor) for part in parts]

        def pieces(data_file: Path) -> Iterator[bytes]:
            for part in parts:
                yield from [part.encode()] if isinstance(part, str) else _numbers(part, data_file)

        size = _TEXT_PER_VALUE * sum(prod(matrix.extent.shape) for matrix in matrices)
        return [
            GeneratedFile(
                f"{self.tag}.h", Streamed(pieces, size, xxh3_128_digest(repr(key).encode())), is_index=True
            )
        ]


def _check(model: Model) -> None:
    version = model.metadata.get("version", "")
    if not version.isdecimal() or int(version) < 2:
        raise ConversionError(
            f"Flappie needs a Sloika model of version 2 or later, and this source has {version or 'none'}; "
            "Sloika's model_upgrade.py upgrades an old one"
        )
    layers = _layers(model.tensors)
    wanted = [f"{layer.place}.{weight}" for layer in layers for weight in layer.weights]
    if missing := [name for name in wanted if name not in model.tensors]:
        raise _another_architecture(f"it lacks {name_some(missing)}")
    if extra := [name for name in model.tensors if name not in wanted]:
        raise _another_architecture(f"it also has {name_some(extra)}")
    if not re.fullmatch("[1-9][0-9]{0,8}", model.metadata.get(_STRIDE, "")):
        raise _another_architecture("its first layer has no stride")
    if unfit := [name for name, tensor in model.tensors.items() if tensor.dtype not in (F32, F64)]:
        raise ConversionError(f"Flappie has floats only; convert {name_some(unfit)} with --dtype f32")
    sizes = _recurrent_sizes(layers, {name: tensor.shape for name, tensor in model.tensors.items()})
    if odd := [f"{name} ({size})" for name, size in sizes.items() if size % _LANES]:
        model.notes.append(
            "warning: Flappie computes wrong numbers unless each GRU's size is a multiple of 4: "
            + ", ".join(odd)
        )


def _another_architecture(cause: str) -> ConversionError:
    return ConversionError(
        f"this is no flip-flop network of a convolution, five GRUs and a last layer: {cause}"
    )


def _recurrent_sizes(layers: list[_Layer], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each GRU, by name. Raises if a layer does not fit the one before it."""
    sizes, inputs = {}, 1
    for layer in layers:
        found = {weight: shapes[f"{layer.place}.{weight}"] for weight in layer.weights}
        found["b"] = (prod(found["b"]),)
        if "sW" in found:
            size = sizes[layer.name] = (*found["sW"], 0, 0)[1]
            gates = 2 if "sW2" in found else 3
            wanted = {
                "iW": (3 * size, inputs),
                "sW": (gates * size, size),
                "sW2": (size, size),
                "b": (3 * size,),
            }
        else:
            size, window = (*found["W"], 0)[0], (*found["W"], 0, 0, 0)[2]
            wanted = {"W": (size, inputs, window) if layer.name == "conv" else (size, inputs), "b": (size,)}
        for weight, shape in found.items():
            if shape != wanted[weight] or 0 in shape:
                raise _another_architecture(
                    f"{layer.place}.{weight} is {list(shape)}, which does not fit there"
                )
        inputs = size
    return sizes


def _parts(manifest: Manifest) -> Iterator[str | _Matrix]:
    """The header's text and matrices, in order. The odd indents and names copy Flappie's export script."""
    options = options_of(manifest)
    extents = {tensor.name: manifest.extents[tensor.extent] for tensor in manifest.tensors}
    prefix = f"{options['id']}_"
    guard = f"FLIPFLOP_{prefix.upper()}MODEL_H"
    yield f'#pragma once\n    #ifndef {guard}\n    #define {guard}\n    #include "../util.h"\n    '
    for layer in _layers(extents):
        stem = f"{layer.name}_{_STEM}_{prefix}"
        for weight in layer.weights:
            tensor = f"{layer.place}.{weight}"
            yield from _matrix(stem + weight, tensor, extents[tensor], is_scaled=options["scale"])
        if layer.name == "conv":
            filters, _, window = extents[_FILTERS].shape
            yield f"#define {stem}stride  {manifest.metadata[_STRIDE]}\n#define {prefix}nfilter  {filters}\n"
            yield f"    #define _{stem}winlen  {window}\n    "
    yield f"#endif /* {guard} */"


def _matrix(name: str, tensor: str, extent: Extent, *, is_scaled: bool) -> Iterator[str | _Matrix]:
    """A row of the array is a column to Flappie. Each value of a filter gets a vector of its own."""
    count, length = (1, prod(extent.shape)) if tensor.endswith(".b") else (extent.shape[0], extent.shape[-1])
    is_filter = tensor == _FILTERS
    yield f"float __{name}[] = {{\n"
    yield _Matrix(tensor, extent, 1 if is_filter else length, _MAD_FACTOR if is_filter and is_scaled else 1)
    length = _LANES * (length - 1) + 1 if is_filter else length
    vectors = -(-length // _LANES)
    fields = {"nr": length, "nrq": vectors, "nc": count, "stride": _LANES * vectors, "data.f": f"__{name}"}
    members = ",\n".join(f"\t.{field} = {value}" for field, value in fields.items())
    yield f"}};\n_Mat _{name} = {{\n{members}\n}};\nconst flappie_matrix {name} = &_{name};\n\n"


def _numbers(matrix: _Matrix, data_file: Path) -> Iterator[bytes]:
    def checked(chunk: memoryview) -> hex_floats.Array:
        with np.errstate(all="ignore"):
            # The factor is rounded to the array's dtype first, as in Flappie's export script.
            values: hex_floats.Array = (
                np.frombuffer(chunk, BY_NAME[matrix.extent.dtype].numpy()) * matrix.factor
            )
            if not np.isfinite(values.astype(np.float32, copy=False)).all():
                raise ConversionError(f"tensor {matrix.tensor!r} holds a value that is no finite float")
        return values

    width = -(-matrix.columns // _LANES) * _LANES
    return hex_floats.rows(map(checked, read_extent(data_file, matrix.extent)), matrix.columns, width)
