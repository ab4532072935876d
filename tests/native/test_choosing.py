"""Whole builds with and without the C kernels."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import files, layers, random, save

import streampack
from streampack.commands import outcome
from streampack.core.blobs import Stamp
from streampack.core.dtypes import BY_NAME, F32
from streampack.core.tensors import View
from streampack.engine.evaluation import read_whole
from streampack.recipes.cast import Cast
from streampack.recipes.derived import Derived
from streampack.storage.files import LocalFile


@pytest.mark.parametrize("dtype", ["keep", "f32", "f16", "bf16", "int8"])
def test_every_choice_of_kernels_gives_the_same_files(tmp_path, extension, use_kernels, dtype):
    wide = torch.from_numpy(random(0, 1100, 700))
    tensors = {
        f"{kind}": wide.to(kind) for kind in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    }
    tensors |= {f"{name} transposed": tensor.T for name, tensor in tensors.items()}
    tensors |= {
        "permuted": wide.reshape(11, 100, 7, 100).permute(3, 0, 2, 1),
        "small": wide[:40, :40].clone(),
    }
    torch.save(tensors, tmp_path / "m.pt")
    results = []
    for name in ("numpy", *extension.instruction_sets()):
        use_kernels(name)
        report = tmp_path / f"{name}.html"
        streampack.build(tmp_path / "m.pt", tmp_path / name, dtype=dtype, report=report)
        results.append((files(tmp_path / name), report.read_bytes()))
    assert all(result == results[0] for result in results[1:])


def view_of(path, values):
    path.write_bytes(values.tobytes())
    return View(BY_NAME[values.dtype.name], values.shape, LocalFile(str(path), Stamp.at(path)), 0)


@pytest.mark.parametrize("special", [1, np.nan, np.inf])
@pytest.mark.parametrize(("axis", "channels"), [(0, 900), (1, 7), (2, 50), (0, 1)])
def test_scaling_over_several_chunks(tmp_path, each_kind_of_kernels, axis, channels, special):
    values, (factors, offsets) = random(0, 900, 7, 50).astype(np.float16), random(1, 2, channels)
    values[800, 3, 3] = special
    view = view_of(tmp_path / "w", values)
    shape = [channels if number == axis else 1 for number in range(3)]
    expected = values.astype(np.float32) * factors.reshape(shape) + offsets.reshape(shape)
    assert (
        read_whole("w", Derived(F32, view, view, axis, factors.tobytes(), offsets.tobytes()))
        == expected.tobytes()
    )


@pytest.mark.parametrize("target", ["float8_e4m3fn", "float8_e5m2"])
def test_overflow_of_float8_with_or_without_an_infinity(tmp_path, each_kind_of_kernels, target):
    view = view_of(tmp_path / "w", np.float32([1, -1e6, np.nan]))
    with pytest.raises(streampack.ConversionError, match="-1000000, which overflows"):
        read_whole("w", Cast(view, BY_NAME[target], "error"))
    clamped = np.frombuffer(read_whole("w", Cast(view, BY_NAME[target], "clamp")), target)
    np.testing.assert_array_equal(clamped.astype(float), [1, -float(ml_dtypes.finfo(target).max), np.nan])


def test_a_slow_build_says_why(tmp_path, out, extension, use_kernels, monkeypatch):
    source = save(tmp_path / "m", layers(2))
    use_kernels("NumPy")
    assert not streampack.build(source, out, dtype="f16").notes
    monkeypatch.setattr(outcome, "_LARGE_BUILD", 1000)
    assert "STREAMPACK_KERNELS=numpy" in streampack.build(source, out, dtype="f16").notes[0]
    use_kernels("")
    assert not streampack.build(source, out, dtype="f16").notes
    monkeypatch.setattr("streampack.native.extension", None)
    use_kernels("")
    assert "install a C compiler" in streampack.build(source, out, dtype="f16").notes[0]


def test_unknown_kernels_are_refused(tmp_path, out, use_kernels):
    use_kernels("nmupy")
    with pytest.raises(streampack.UsageError, match=r"STREAMPACK_KERNELS=nmupy .* numpy"):
        streampack.build(save(tmp_path / "m", layers(1)), out, dtype="f16")
    assert not out.exists()
