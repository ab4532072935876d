"""What the user is told: about formats that are not read, slips of the finger, and a build's result."""

import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from support import cli, contents, layers, mlp, save, save_model, stored

import streampack


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Each as its own library writes it."""
    import keras
    import tensorflow as tf
    import tensorstore

    root = tmp_path_factory.mktemp("foreign")
    for name in ("keras", "hdf5", "tflite", "lfs"):
        (root / name).mkdir()
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.save(root / "keras/m.keras")
    model.save(root / "unzipped", zipped=False)
    model.save(root / "hdf5/m.h5")
    function = tf.function(tf.nn.relu).get_concrete_function(tf.TensorSpec([2]))
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([function], function).convert()
    (root / "tflite/m.tflite").write_bytes(flatbuffer)
    database = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{root}/orbax/params/"}).result()
    database["w/.zarray"] = b"{}"
    (root / "lfs/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    for name in ("keras/m.keras", "hdf5/m.h5", "tflite/m.tflite"):
        (root / name.partition("/")[0]).with_suffix(".bin").write_bytes((root / name).read_bytes())
    return root


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("keras keras/m.keras keras.bin unzipped", "a Keras model; .*model.export"),
        ("hdf5 hdf5/m.h5 hdf5.bin", "an HDF5 file; .*model.export.*h5py"),
        ("tflite tflite/m.tflite tflite.bin", r"\(TFLite\) model; .*tf2onnx"),
        ("orbax orbax/params orbax/params/manifest.ocdbt", "an Orbax checkpoint.*use_ocdbt=False"),
        ("lfs lfs/model.safetensors", "a Git LFS pointer.*git lfs pull"),
    ],
)
@pytest.mark.tensorflow
def test_a_format_that_is_not_read_is_named_with_the_way_out(foreign, out, paths, message):
    for path in paths.split():
        with pytest.raises(streampack.SourceError, match=message):
            streampack.build(foreign / path, out)


@pytest.mark.tensorflow
def test_a_graph_that_starts_like_json(tmp_path):
    import tensorflow as tf

    for length in range(60, 120):
        with tf.Graph().as_default() as graph:
            tf.compat.v1.placeholder(tf.float32, [2], "x" * length)
        if (content := graph.as_graph_def().SerializeToString()).startswith(b"\n{"):
            (tmp_path / "m").write_bytes(content)
    assert streampack.inspect(tmp_path / "m").ops == {"Placeholder": 1}


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "m.onnx", mlp({f"encoder.{name}": w for name, w in layers(2).items()}))


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("build M --dtpye f16", "did you mean --dtype?); see 'streampack build --help'"),
        ("build M --on_overflow=inf", "did you mean --on-overflow?"),
        ("build M -target onnx", "did you mean --target?"),
        ("build M --incr", "did you mean --incremental?"),
        ("verify --sorce M out", "did you mean --source?); see 'streampack verify --help'"),
        ("inspect M --dtype f16", "--dtype is an option of build"),
        ("--verison", "did you mean --version?"),
        ("build M -output there", "did you mean --output?"),
        ("biuld M", "did you mean build?"),
        ("build M extra", "extra; see 'streampack build --help'"),
        ("build M --target safetensor", "did you mean 'safetensors'?"),
        ("build M --dtype bflaot16", "did you mean 'bf16'?"),
        ("build M --rule *=in8", "did you mean 'int8'?"),
        ("build M --on-overflow clip", "did you mean 'clamp'?"),
        ("build M --rule encodr.*=f16", "did you mean 'encoder.*'?"),
        ("build M --include encoder.W1", "did you mean 'encoder.w1'?"),
        ("build M --compute f16 --keep-f32 matmul", "did you mean 'MatMul'?"),
    ],
)
def test_a_slip_gets_the_nearest_right_word(source, words, hint):
    result = cli(*(source if word == "M" else word for word in words.split()), cwd=source.parent)
    assert result.returncode == 2 and hint in result.stderr


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("f16", ["F16", "fp16", "Half", "float16", "torch.float16", torch.half, np.float16, np.dtype("f2")]),
        ("bf16", ["BF16", "bfloat16", "torch.bfloat16", ml_dtypes.bfloat16]),
        ("f32", ["FP32", "float32", "torch.float32", "np.float32"]),
        ("int8", ["INT8", "torch.int8"]),
    ],
)
def test_a_dtype_has_many_spellings(source, out, name, spellings):
    streampack.build(source, out, dtype=name, rule={"*0": name})
    for spelling in spellings:
        assert not streampack.build(source, out, dtype=spelling, rule={"*0": spelling}, check=True).stale
    assert not streampack.build(source, out, dtype=name, rule=f"*0={spellings[1]}", check=True).stale


def test_no_error_is_longer_than_a_screen(tmp_path, source, out):
    name = "layer\n" * 2000
    huge = save(tmp_path / "m", {name: np.float32([1e9])})
    for arguments, options, end in [
        (([layers(300)], out), {}, "not a path, but of type list"),
        ((source, out), {"rule": [layers(300)]}, ""),
        ((source, out), {"target": "x" * 100_000}, "zarr"),
        ((huge, out), {"dtype": "f16"}, "pass --on-overflow clamp or inf"),
    ]:
        with pytest.raises(streampack.StreampackError) as caught:
            streampack.build(*arguments, **options)
        assert len(str(caught.value)) <= 1600 and str(caught.value).endswith(end)
    for words in ([huge, "-o", out, "--dtype", "f16"], [source, *["word"] * 3000]):
        assert 0 < len(cli("build", *words).stderr) < 24 * 80


def test_the_summary_accounts_for_every_tensor(tmp_path, out):
    weights = {"a": np.ones(4), "b": np.ones(4), "c": np.ones(4), "d": np.zeros(4)}
    words = "build", save(tmp_path / "m", weights), "-o", out, "--incremental"
    assert "would store 4 of 4 tensors" in cli(*words, "--dry-run").stdout
    assert "stored 4 of 4 tensors" in cli(*words).stdout
    save(tmp_path / "m", weights | {"d": np.arange(4.0)})
    shown = cli(*words).stdout
    assert "stored 1 of 4 tensors" in shown and "the other 3 are reused" in shown


def test_quiet_prints_only_errors(tmp_path, source, out):
    def printed(*words):
        result = cli(*words, cwd=tmp_path)
        return result.stdout + result.stderr

    assert printed("build", source, "-o", out, "--dtype", "f16", "--quiet") == ""
    assert [printed(command, out, "--quiet") for command in ("verify", "compact")] == ["", ""]
    assert json.loads(printed("build", source, "-o", out, "--quiet", "--json"))["tensors"] == 2
    assert "is missing" in printed("build", "nothing", "--quiet")
    (out / "model.h").unlink()
    assert "model.h is missing" in printed("verify", out, "--quiet")
    (tmp_path / "streampack.toml").write_text('source = "m.onnx"\nquiet = true')
    assert printed("build") == "" != printed("build", "--no-quiet")
    assert streampack.build(source, out, quiet=True).tensors == 2


def test_a_dry_run_changes_no_file(tmp_path, source, out):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    extras = {"report": tmp_path / "r.html", "name_map": tmp_path / "names.json", "obfuscate": "key"}
    for _ in ("without an output folder", "with one"):
        before = state()
        report = streampack.build(
            source, out / "inner", dtype="int8", dry_run=True, incremental=True, **extras
        )
        assert state() == before and "a dry run writes no" in report.notes[-1]
        streampack.build(source, out / "inner")


@pytest.mark.parametrize("kind", ["npz", "compressed npz", "torch"])
def test_a_damaged_zip_directory_is_refused_or_harmless(tmp_path, kind):
    arrays, path = {name: np.full(2, ord(name), np.float32) for name in "abc"}, tmp_path / "m"
    with path.open("wb") as file:
        if kind == "torch":
            torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, file)
        else:
            (np.savez if kind == "npz" else np.savez_compressed)(file, **arrays)
    whole, expected = path.read_bytes(), streampack.inspect(path).tensors
    start, refused = zipfile.ZipFile(path).start_dir, 0
    damages = [
        whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :]
        for at in range(start, len(whole))
        for bits in (1, 0x70)
    ]
    for damaged in [*damages, *(whole[:-count] + bytes(count) for count in range(1, 23))]:
        path.write_bytes(damaged)
        try:
            assert streampack.inspect(path).tensors == expected
        except streampack.SourceError:
            refused += 1
    assert refused > len(damages) / 3
    path.write_bytes(whole)
    streampack.build(path, tmp_path / "out")
    assert stored(tmp_path / "out") == contents(arrays)
