"""Each C kernel against numpy and ml_dtypes, bit for bit, on each instruction set."""

import os
from math import prod

import ml_dtypes
import numpy as np
import pytest

from streampack.core.dtypes import BY_NAME
from streampack.recipes.block_formats import BLOCK_FORMATS
from streampack.recipes.kernels import block_search, low_rank
from streampack.recipes.twins import blocks as twins

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
TARGETS = ["float32", "float16", "bfloat16", *FLOAT8]
SOURCES = [*TARGETS, "float8_e8m0fnu"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def placed(array, shift=0):
    """Its bytes, `shift` bytes into a block that ends with them, so that a sanitizer sees any overrun."""
    block = np.empty(shift + array.nbytes, np.uint8)[shift:]
    block[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return block


def room(count, dtype, shift=0):
    return placed(np.full(count * np.dtype(dtype).itemsize, 0xA5, np.uint8), shift)


def hard_values(dtype):
    """Every value of a narrow dtype. For f32, each sign, exponent and top 10 fraction bits, beside a tie."""
    if (size := np.dtype(dtype).itemsize) < 4:
        return np.arange(1 << 8 * size, dtype=f"u{size}").view(dtype)
    high = np.arange(1 << 19, dtype=np.uint32) << 13
    return (high[:, None] | np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)).ravel().view(dtype)


def largest_of(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def weights(generator, shape, dtype):
    values = generator.standard_normal(shape, np.float32).clip(-4, 4) * np.float32(2.0) ** generator.integers(
        -12, 5
    )
    return (np.abs(values) + np.float32(1e-9) if dtype == "float8_e8m0fnu" else values).astype(dtype)


def random_run(generator):
    repeats, channels = generator.choice([1, 1, 2, 5]), generator.choice([1, 2, 7, 16, 33, 100])
    return int(repeats), int(channels), int(generator.choice([1, 1, 2, 3, 8, 15, 16, 17, 64, 131]))


def cast(kernels, values, target, shifts=(0, 0)):
    output = room(len(values), target, shifts[1])
    is_done = kernels.cast(values.dtype.name, target, placed(values, shifts[0]), output)
    return output.tobytes() if is_done else None


@pytest.mark.parametrize("source", SOURCES)
def test_a_cast_of_every_value_in_range(kernels, source):
    values = hard_values(source)
    for target in TARGETS:
        in_range = values[np.abs(values.astype(np.float32)) <= largest_of(target)]
        # Not every pair of float8 types has a cast of its own, and going through f32 is exact.
        assert cast(kernels, in_range, target) == in_range.astype(np.float32).astype(target).tobytes(), target


@pytest.mark.parametrize("source", SOURCES)
def test_a_cast_leaves_any_other_value_to_numpy(kernels, source):
    generator, values = np.random.default_rng(0), hard_values(source)
    magnitudes = np.abs(values.astype(np.float32))
    order = np.argsort(magnitudes.view(np.uint32))
    for target in TARGETS:
        others = values[order[~(magnitudes[order] <= largest_of(target))]]
        infinities = values[np.isinf(magnitudes)]
        for value in (*others[:6], *others[-6:], *infinities, *generator.choice(others, 12)):
            chunk = np.ones(generator.integers(1, 70), source)
            chunk[generator.integers(len(chunk))] = value
            assert cast(kernels, chunk, target) is None, (target, value)


@pytest.mark.parametrize("source", SOURCES)
def test_a_cast_of_any_length_and_alignment(kernels, source):
    generator = np.random.default_rng(1)
    for length in (*range(50), *generator.integers(50, 5000, 20)):
        values, target = weights(generator, length, source), str(generator.choice(TARGETS))
        found = cast(kernels, values, target, generator.integers(0, 16, 2))
        assert found == values.astype(np.float32).astype(target).tobytes(), (length, target)


@pytest.mark.parametrize("source", SOURCES)
def test_the_largest_magnitudes(kernels, source):
    generator, hard = np.random.default_rng(2), hard_values(source)
    runs = [(random_run(generator), None) for _ in range(60)]
    each = hard if len(hard) <= 1 << 16 else hard[::47]
    for shape, given in (
        *runs,
        ((1, len(each), 1), each),
        ((1, len(each) // 2, 2), each[: len(each) // 2 * 2]),
    ):
        values = weights(generator, shape, source) if given is None else given.reshape(shape)
        before = np.where(generator.random(shape[1]) < 0.3, np.float32(1), np.float32(0))
        largest = placed(before, generator.integers(16))
        kernels.find_largest(source, shape, placed(values, generator.integers(16)), largest)
        expected = np.maximum(np.abs(values.astype(np.float32)).max(axis=(0, 2)), before)
        np.testing.assert_array_equal(np.frombuffer(largest.tobytes(), np.float32), expected)


def assert_quantizes(kernels, values, scales, shifts=(0, 0, 0)):
    output = room(values.size, np.int8, shifts[2])
    kernels.quantize(
        values.dtype.name, values.shape, placed(values, shifts[0]), placed(scales, shifts[1]), output
    )
    expected = np.rint(values.astype(np.float32) / scales[:, None]).astype(np.int8)
    assert output.tobytes() == expected.tobytes(), values.shape


@pytest.mark.parametrize("source", TARGETS)
def test_quantizing_any_shape_and_alignment(kernels, source):
    generator = np.random.default_rng(3)
    for _ in range(60):
        values = weights(generator, random_run(generator), source)
        scales = np.abs(values.astype(np.float32)).max(axis=(0, 2)) / np.float32(127)
        assert_quantizes(kernels, values, np.where(scales, scales, 1), generator.integers(0, 16, 3))


@pytest.mark.parametrize("source", SOURCES)
def test_quantizing_every_finite_value(kernels, source):
    values = hard_values(source)
    values = values[np.isfinite(values.astype(np.float32))]
    for steps in (127, 62.5, 1.5):  # The last two give ties.
        scales = np.maximum(np.abs(values.astype(np.float32)) / np.float32(steps), np.finfo(np.float32).tiny)
        assert_quantizes(kernels, values.reshape(1, -1, 1), scales)


def scale(kernels, values, factors, offsets, shifts=(0, 0, 0, 0)):
    output = room(values.size, np.float32, shifts[3])
    given = (placed(array, shift) for array, shift in zip((values, factors, offsets), shifts, strict=False))
    return output.tobytes() if kernels.scale(values.dtype.name, values.shape, *given, output) else None


@pytest.mark.parametrize("source", SOURCES)
def test_scaling_rounds_the_product_and_then_the_sum(kernels, source):
    generator, hard = np.random.default_rng(4), hard_values(source)
    cases = [weights(generator, random_run(generator), source) for _ in range(60)]
    for values in (*cases, hard[np.isfinite(hard.astype(np.float32))].reshape(1, 1, -1)):
        factors, offsets = generator.uniform(-1, 1, (2, values.shape[1])).astype(np.float32)
        product, shifts = values.astype(np.float32) * factors[:, None], generator.integers(0, 16, 4)
        assert scale(kernels, values, factors, offsets[:0], shifts) == product.tobytes()
        assert scale(kernels, values, factors, offsets, shifts) == (product + offsets[:, None]).tobytes()


@pytest.mark.parametrize(("value", "factor"), [(np.nan, 1), (np.inf, 0), (1, np.nan), (3e38, 2)])
def test_scaling_leaves_results_that_are_not_finite_to_numpy(kernels, value, factor):
    for shape in ((1, 1, 37), (1, 37, 1)):
        values, factors = np.ones(shape, np.float32), np.ones(shape[1], np.float32)
        values.flat[-1], factors[-1] = value, factor
        assert scale(kernels, values, factors, factors[:0]) is None


@pytest.mark.parametrize("source", TARGETS)
def test_a_low_rank_update_has_the_bytes_of_numpy(kernels, source):
    generator = np.random.default_rng(7)
    for _ in range(40):
        rows, rank, columns = sizes = tuple(map(int, generator.choice([1, 2, 4, 7, 16, 33, 70], 3)))
        column, scale = int(generator.integers(3)), generator.uniform(-2, 2)
        values, left = (
            weights(generator, (rows, columns), source),
            weights(generator, (rows, rank), "float32"),
        )
        right = weights(generator, (rank, column + columns + generator.integers(3)), "float32")
        given = [placed(array, generator.integers(16)) for array in (values, left, right)]
        found, expected = room(values.size, np.float32, generator.integers(16)), room(values.size, np.float32)
        low_rank.add_product("w", BY_NAME[source], sizes, column, scale, *given, expected.data)
        assert kernels.add_product(source, sizes, column, scale, *given, found)
        assert found.tobytes() == expected.tobytes(), sizes
    left[-1, -1] = np.nan
    assert not kernels.add_product(source, sizes, column, scale, given[0], placed(left), given[2], found)


def padded_rows(generator, shape, size):
    """Random elements, with gaps between the rows and at any alignment. Also gives all of its memory."""
    pitch = shape[-1] * size + int(generator.choice([0, 1, 64]))
    memory = placed(generator.integers(0, 256, (prod(shape[:-1]) - 1) * pitch + shape[-1] * size, np.uint8))
    memory = placed(memory, generator.integers(16))
    return np.ndarray(shape, f"u{size}", memory, 0, (shape[1] * pitch, pitch, size)), memory


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_transposing_any_shape_and_alignment(kernels, size):
    generator = np.random.default_rng(size)
    for _ in range(60):
        count, (height, width) = (
            generator.integers(1, 3),
            generator.choice([1, 2, 3, 15, 16, 17, 64, 70, 200], 2),
        )
        values, _ = padded_rows(generator, (count, height, width), size)
        output, memory = padded_rows(generator, (count, width, height), size)
        expected = memory.copy()
        np.ndarray(output.shape, output.dtype, expected, 0, output.strides)[...] = values.swapaxes(1, 2)
        kernels.transpose(values, output.swapaxes(1, 2))
        assert memory.tobytes() == expected.tobytes(), (height, width)


def test_copying_any_length_and_alignment(extension):
    generator = np.random.default_rng(5)
    for length in (*range(150), 70_001):
        content, output = generator.integers(0, 256, length, np.uint8), room(length, np.uint8, length % 67)
        extension.copy_past_cache(placed(content, length % 5), output)
        assert output.tobytes() == content.tobytes()


def test_reading_runs_stops_at_the_first_that_is_not_whole(extension, tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(100)))
    descriptor, output = os.open(path, os.O_RDONLY), bytearray(b"." * 15)
    assert extension.read_runs(descriptor, np.int64([97, 65, 98, 0]), 3, output, 4) == 2
    os.close(descriptor)
    assert output[:8] == b"abc.ABC." and output[12:] == b"..."


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cast", ("float32", "float16", bytes(8), bytearray(3))),
        ("cast", ("float32", "float16", bytes(9), bytearray(4))),
        ("cast", ("float64", "float16", bytes(8), bytearray(2))),
        ("find_largest", ("float16", (1, 2, 2), bytes(8), bytearray(4))),
        ("find_largest", ("float16", (1 << 62, 2, 2), b"", bytearray(8))),
        ("quantize", ("float16", (1, 2, 2), bytes(8), bytes(4), bytearray(4))),
        ("quantize", ("float16", (-1, 2, -2), bytes(8), bytes(8), bytearray(4))),
        ("scale", ("float16", (1, 2, 2), bytes(8), bytes(8), bytes(4), bytearray(16))),
        ("scale", ("float16", (1, 2, 2), bytes(8), bytes(8), b"", bytearray(8))),
        ("add_product", ("float16", (1, 2, 2), 1, 1.0, bytes(4), bytes(8), bytes(16), bytearray(8))),
        ("add_product", ("float16", (1, 2, 2), 0, 1.0, bytes(4), bytes(4), bytes(16), bytearray(8))),
        ("transpose", (np.zeros((4, 4)), np.zeros((4, 4)))),
        ("transpose", (np.zeros((4, 4)), np.zeros((3, 4)).T)),
        ("transpose", (np.zeros((4, 4)), np.zeros((4, 4), np.float32).T)),
        ("read_runs", (0, np.int64([0, 0]), 4, bytearray(7), 4)),
        ("copy_past_cache", (bytes(2), bytearray(1))),
        ("quantize_blocks", (b"", bytes(128), b"", bytearray(34))),
        ("quantize_blocks", (twins.description(BY_NAME["q8_0"]), bytes(124), b"", bytearray(34))),
        ("use", ("mmx",)),
    ],
)
def test_arguments_that_do_not_fit_are_refused(extension, name, arguments):
    with pytest.raises(ValueError):
        getattr(extension, name)(*arguments)


def quantize_blocks(kernels, dtype, values, importance, shift=0):
    output = room(dtype.nbytes(values.size), np.uint8, shift)
    description = placed(np.frombuffer(twins.description(dtype), np.uint8))
    is_done = kernels.quantize_blocks(description, placed(values, shift), placed(importance, shift), output)
    return output.tobytes() if is_done else None


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_blocks_have_the_bytes_of_numpy(kernels, name):
    generator, dtype = np.random.default_rng(6), BY_NAME[name]
    for count in (1, 15, 67):
        sizes = 10.0 ** generator.choice([-44, -35, -12, -6, -2, -2, -2, 0, 3.5], (count, 1))
        values = (
            (generator.standard_t(4, (count, dtype.block_length)) * sizes)
            .clip(-65504, 65504)
            .astype(np.float32)
        )
        for block, kind in zip(values[1:], generator.integers(0, 12, count - 1), strict=True):
            variants = [
                0,
                -0.0,
                block[0],
                np.abs(block),
                -np.abs(block),
                block.round(2),
                block * (block > 0),
                65504,
            ]
            block[:] = variants[kind] if kind < len(variants) else block
        given = generator.lognormal(0, 3, values.shape) * (generator.random((count, 1)) < 0.9)
        for importance in (values[:0], given.astype(np.float32)):
            expected = block_search.quantized(dtype, values.data.cast("B"), importance.tobytes())
            assert quantize_blocks(kernels, dtype, values, importance, count % 16) == bytes(expected)
    for value in (np.nan, np.inf, -65505):
        values[-1, -1] = value
        assert quantize_blocks(kernels, dtype, values, values[:0]) is None
