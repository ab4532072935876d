"""Conversions against numpy and ml_dtypes, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from support import cast, contents, random, raw_safetensors, save, stored

import streampack
from streampack.core import dtypes
from streampack.core.fingerprints import CHUNK
from streampack.formats.safetensors.codes import TO_CODE

TARGETS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
NARROW = [dtype.name for dtype in dtypes.ALL if dtype.is_castable and dtype.bits <= 16]

pytestmark = [
    pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning:(test_|support)"),
    pytest.mark.usefixtures("each_kind_of_kernels"),
]


def write(path, tensors, padding=0):
    header, data = {}, b""
    for name, array in tensors.items():
        code = TO_CODE[dtypes.BY_NAME[array.dtype.name]]
        header[name] = {
            "dtype": code,
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += array.tobytes()
    text = raw_safetensors(header)[8:]
    path.write_bytes(raw_safetensors(text + b" " * (-len(text) % 8 + padding), data))
    return path


def check(tmp_path, values, target, padding=0):
    """One special value sends a chunk down the slow path, so the ordinary ones go alone too."""
    ordinary = values[np.abs(values.astype(np.float64)) <= float(ml_dtypes.finfo(TARGETS[target]).max)]
    tensors = {"all": values, "ordinary": ordinary, "odd length": ordinary[3:]}
    source = write(tmp_path / "source", tensors, padding)
    streampack.build(source, tmp_path / "out", target="pack", dtype=target, on_overflow="inf")
    assert stored(tmp_path / "out") == cast(tensors, TARGETS[target])


def hard_f32():
    """Every sign, exponent and top 10 fraction bits, with the low bits on and beside a tie.

    The ties of bfloat16 and of float16's subnormals lie in those top bits.
    """
    high = np.arange(1 << 19, dtype=np.uint32) << 13
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)
    return (high[:, None] | low).ravel().view(np.float32)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", NARROW)
def test_every_value_of_a_narrow_dtype(tmp_path, source, target):
    dtype = dtypes.BY_NAME[source]
    check(tmp_path, np.arange(1 << dtype.bits, dtype=f"u{dtype.bits // 8}").view(dtype.numpy()), target)


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("target", ["f16", "bf16"])
def test_f32_on_every_exponent_tie_subnormal_and_nan(tmp_path, target, padding):
    check(tmp_path, hard_f32(), target, padding)


@pytest.mark.parametrize("target", TARGETS)
def test_f64_beside_the_ties(tmp_path, target):
    ties = hard_f32()[::41].astype(np.float64)
    noise = np.random.default_rng(0).integers(0, 1 << 64, 50_000, np.uint64).view(np.float64)
    check(tmp_path, np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), noise]), target)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF, 0xFF800001])
@pytest.mark.parametrize("target", ["f16", "bf16"])
def test_a_lone_nan_stays_nan(tmp_path, out, target, bits):
    values = random(0, 5000)
    values.view(np.uint32)[1234] = bits
    streampack.build(save(tmp_path / "m", {"w": values}), out, target="pack", dtype=target)
    assert np.flatnonzero(np.isnan(streampack.open(out)["w"])).tolist() == [1234]


@pytest.mark.parametrize(
    ("source", "target", "value"),
    [
        (np.float32, "f16", 65520),
        (np.float32, "bf16", 3.4e38),
        (np.float64, "f32", 1e39),
        (np.float64, "bf16", 1e300),
        (ml_dtypes.bfloat16, "f16", 65536),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_policies(tmp_path, out, source, target, value, sign):
    values = np.ones(CHUNK + 10, source)
    values[-3:] = [np.inf, np.nan, sign * value]
    path = write(tmp_path / "m", {"fine": values[:9], "big": values})
    with pytest.raises(streampack.ConversionError, match=r"tensor 'big' holds .* overflows"):
        streampack.build(path, out, target="pack", dtype=target)
    assert not out.exists()
    for policy, expected in {"clamp": float(ml_dtypes.finfo(TARGETS[target]).max), "inf": np.inf}.items():
        streampack.build(path, out, target="pack", dtype=target, on_overflow=policy, incremental=True)
        tail = streampack.open(out)["big"][-4:].astype(np.float64)
        np.testing.assert_array_equal(tail, [1, np.inf, np.nan, sign * expected])


def test_values_that_round_down_and_infinities_are_no_overflow(tmp_path, out):
    source = save(tmp_path / "m", {"w": np.array([65519.99, -65519.99, -np.inf], np.float32)})
    streampack.build(source, out, target="pack", dtype="f16")
    assert stored(out) == contents({"w": np.array([65504, -65504, -np.inf], np.float16)})
