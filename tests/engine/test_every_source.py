"""What holds for all sources. The files come from the formats' own libraries."""

import hashlib
import json
import os
import tracemalloc

import numpy as np
import pytest
from support import cast, cli, contents, data_file, layers, random, stored
from writers import WRITERS, dtypes_of, random_array

import streampack
from streampack.engine import staging


@pytest.fixture(params=WRITERS)
def source(request):
    return request.param


@pytest.fixture
def write(source, tmp_path):
    def save(arrays):
        WRITERS[source](tmp_path / "m", arrays)
        return tmp_path / "m"

    return save


def build(path, out, **options):
    return streampack.build(path, out, target="pack", weights_only=True, **options)


@pytest.mark.parametrize("folder", ["pytorch", "zarr", "numpy"])
def test_the_samples(samples, out, folder):
    cases = json.loads((samples / folder / "expected.json").read_text())
    assert set(cases) == {path.name for path in (samples / folder).iterdir()} - {"expected.json"}
    for file, expected in cases.items():
        path = samples / folder / file
        if "reference_error" in expected:
            with pytest.raises(streampack.SourceError, match="object array"):
                build(path, out)
            continue
        build(path, out)
        found = {
            name: {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(content).hexdigest()}
            for name, (dtype, shape, content) in stored(out).items()
        }
        assert found == {name.replace("/", ".") or path.stem: entry for name, entry in expected.items()}, file


@pytest.mark.parametrize("seed", range(3))
def test_random_models(source, write, out, seed):
    generator = np.random.default_rng(seed)
    arrays = {
        f"t{index}.{dtype}": random_array(
            generator, dtype, generator.integers(index % 5 != 0, 7, generator.integers(5))
        )
        for index, dtype in enumerate(dtypes_of(source))
    }
    path = write(arrays)
    build(path, out)
    assert stored(out) == contents(arrays)
    listed = {info.name: (info.dtype, tuple(info.shape)) for info in streampack.inspect(path).tensors}
    assert listed == {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1100, 1300), (3, 500_001), (500_001, 3), (37, 41, 5, 203)], ids=str)
def test_a_tensor_of_many_windows(write, tmp_path, out, shape, monkeypatch):
    arrays = {"w": random(0, *shape)}
    path = write(arrays)
    build(path, out, dtype="f16")
    assert stored(out) == cast(arrays, np.float16)
    monkeypatch.setattr(staging, "LARGEST_STREAMED", 0)
    build(path, tmp_path / "small", dtype="f16", max_memory="1M")
    assert data_file(tmp_path / "small").read_bytes() == data_file(out).read_bytes()
    assert sorted(os.listdir(tmp_path / "small")) == sorted(os.listdir(out))


def test_work_follows_the_change(write, out):
    arrays = layers(4)
    build(write(arrays), out, incremental=True, dtype="f16")
    arrays["w2"][-1, -1] += 1
    arrays["renamed"] = arrays.pop("w0")
    path = write(arrays)
    assert [change.name for change in streampack.diff(out, path).changed] == ["w2"]
    assert not streampack.verify(out, path).ok
    report = build(path, out, incremental=True, dtype="f16")
    assert (report.converted, report.reused) == (1, 3)
    assert stored(out) == cast(arrays, np.float16)
    assert streampack.verify(out, path).ok
    report = build(path, out, incremental=True, dtype="f16")
    assert (report.bytes_read, report.files_written) == (0, [])


def test_another_format_of_the_same_values_converts_nothing(write, tmp_path, out):
    WRITERS["safetensors"](tmp_path / "first", layers(3))
    build(tmp_path / "first", out, dtype="bf16")
    path = write(layers(3))
    assert streampack.diff(tmp_path / "first", path).equal
    assert build(path, out, dtype="bf16", incremental=True).bytes_appended == 0


def test_a_save_during_the_build_is_not_committed(write, out):
    path = write(layers(2))
    build(path, out)
    with pytest.raises(streampack.SourceError, match="changed while"):
        build(path, out, progress=lambda *_: write({"w0": random(8, 40, 40), "w1": random(9, 40, 40)}))
    assert stored(out) == contents(layers(2))


def test_an_interrupted_build_resumes(write, out, monkeypatch):
    monkeypatch.setattr("streampack.engine.resume.CHECKPOINT_BYTES", 1)
    arrays = {"a": random(0, 1500, 1400), "b": random(1, 1500, 1400)}
    path = write(arrays)

    def interrupt(done, due):
        if done > 0.6 * arrays["a"].nbytes * 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(path, out, dtype="f16", max_memory="1M", progress=interrupt)
    assert build(path, out, dtype="f16").bytes_resumed > 0
    assert stored(out) == cast(arrays, np.float16)


def damaged_versions(content, generator, count):
    for _ in range(count):
        changed, at = bytearray(content), int(generator.integers(len(content)))
        match generator.integers(4):
            case 0:
                del changed[at:]
            case 1:
                changed[at] ^= 1 << generator.integers(8)
            case 2:
                changed[at : at + 4] = b"\xff\xff\xff\x7f"[: len(changed) - at]
            case 3:
                changed[at] = generator.choice(list(b"0129-[]{}(),.\0"))
        yield changed


@pytest.mark.slow
def test_damage_gives_only_our_errors(source, write, out):
    path = write({"a": random(0, 4, 5), "b": np.arange(3)})
    parts = [path] if path.is_file() else sorted(part for part in path.rglob("*") if part.is_file())
    generator, refusals = np.random.default_rng(0), 0
    build(path, out, dry_run=True)
    tracemalloc.start()
    try:
        for part in parts:
            content = part.read_bytes()
            for version in damaged_versions(
                content, generator, int(os.environ.get("DAMAGE", 200)) // len(parts)
            ):
                part.write_bytes(version)
                try:
                    streampack.diff(path, path)
                except streampack.SourceError as error:
                    assert str(path) in str(error)
                    refusals += 1
            part.write_bytes(content)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert refusals > 20


@pytest.mark.parametrize("source", ["torch", "npz", "zarr 3"])
def test_the_command_line_needs_no_torch(write, out):
    path = write(layers(2))
    result = cli("build", path, "-o", out, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "jinja2" in imported
    assert not imported & {"torch", "onnx"}
