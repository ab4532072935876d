"""TensorFlow's checkpoints alone, as sources of weights."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from frozen import ops, v1
from support import COMMAND, cast, contents, flip_byte, layers, random, stored
from watcher import Watching, wait_until
from writers import NARROW_DTYPES, NUMPY_DTYPES, random_array

import streampack
from streampack import SourceError

pytestmark = pytest.mark.tensorflow


def save(prefix, arrays):
    """It gives the tensors just these names."""
    ops.SaveV2(
        prefix=str(prefix),
        tensor_names=[*arrays],
        shape_and_slices=[""] * len(arrays),
        tensors=[*arrays.values()],
    )
    return prefix


def data_of(prefix):
    return prefix.with_name(f"{prefix.name}.data-00000-of-00001")


@pytest.mark.parametrize("seed", range(3))
def test_every_dtype(tmp_path, out, seed):
    generator = np.random.default_rng(seed)
    arrays = {
        f"layer/é{index}": random_array(
            generator, dtype, generator.integers(index % 5 != 0, 7, generator.integers(1, 5))
        )
        for index, dtype in enumerate([*NUMPY_DTYPES, *NARROW_DTYPES, "complex128"])
    } | {"scalar": np.array(3.5)}
    report = streampack.build(save(tmp_path / "m", arrays | {"words": ["a", "bc"]}), out, target="pack")
    assert stored(out) == contents(arrays)
    assert report.skipped == {"words": "string"}


def test_an_index_of_many_blocks(tmp_path, out):
    arrays = {f"{index:04}/{'long' * 40}": np.int32([index]) for index in range(3000)}
    streampack.build(save(tmp_path / "m", arrays), out, target="pack")
    assert (tmp_path / "m.index").stat().st_size > 2 * 256 << 10
    assert stored(out) == contents(arrays)


def test_every_way_to_name_it(tmp_path, out):
    variable = tf.Variable(random(0, 9))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=variable), tmp_path / "ran é", 20)
    for step in (10, 9):
        variable.assign(random(step, 9))
        manager.save(step)
    folder = (tmp_path / "ran é").rename(tmp_path / "moved")
    names = {"": 9, "checkpoint": 9, "ckpt-*.index": 10, "ckpt-10": 10, "ckpt-10.index": 10}
    for name, step in (names | {"ckpt-9.data-00000-of-00001": 9}).items():
        streampack.build(folder / name, out, target="pack", include="w")
        assert stored(out) == contents({"w": random(step, 9)}), name
    (folder / "ckpt-9.index").rename(folder / "aside")
    with pytest.raises(SourceError, match=r"ckpt-9\.index is missing"):
        streampack.build(folder, out)
    with pytest.raises(SourceError, match=r"whose \.index file or data files are missing"):
        streampack.build(folder / "ckpt-9.data-00000-of-00001", out)
    (folder / "aside").rename(folder / "ckpt-9.index")
    (folder / "checkpoint").unlink()
    with pytest.raises(SourceError, match=r"several models \('ckpt-10.index', 'ckpt-9.index'\)"):
        streampack.build(folder, out)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_partitioned_variable_is_joined(tmp_path, out, axis):
    with tf.Graph().as_default(), v1.Session() as session:
        shape = [(9001, 3), (3, 9001)][axis]
        variable = v1.get_variable("w", shape, partitioner=v1.fixed_size_partitioner(5, axis))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
        expected = session.run(tf.convert_to_tensor(variable))
    for name in ("model.ckpt", "model.ckpt.meta", ""):
        streampack.build(tmp_path / name, out, target="pack", dtype="f16")
        assert stored(out) == cast({"w": expected}, np.float16)


def test_training_state_is_pointed_out(tmp_path, out):
    module, optimizer = tf.Module(), v1.train.MomentumOptimizer(0.1, 0.9)
    module.w = tf.Variable(random(0, 9))
    optimizer.minimize(lambda: tf.reduce_sum(module.w), var_list=[module.w])
    tf.train.Checkpoint(model=module, optimizer=optimizer).write(tmp_path / "m")
    (note,) = streampack.inspect(tmp_path / "m").notes
    streampack.build(tmp_path / "m", out, subtree="model", exclude=note.split("'")[-2])
    assert stored(out) == contents({"w": module.w.numpy()})


def test_watch_mode_follows_the_latest(tmp_path, out):
    variables = {name: tf.Variable(array) for name, array in layers(3).items()}
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(**variables), tmp_path / "run", 1)
    manager.save()
    with Watching(tmp_path / "run", "-o", out, "--include", "w*", "--quiet-period", "0.1") as watcher:
        watcher.report()
        variables["w1"].assign(random(9, 40, 40))
        manager.save()
        wait_until(lambda: stored(out) == contents(layers(3) | {"w1": random(9, 40, 40)}))
        while not (report := watcher.report())["converted"]:
            pass
        assert report["converted"] == 1


def test_no_damage_to_the_index_changes_a_tensor(tmp_path):
    index = save(tmp_path / "m", layers(3)).with_suffix(".index")
    expected, harmless = streampack.inspect(index).tensors, 0
    for offset in range(index.stat().st_size):
        flip_byte(index, offset)
        try:
            assert streampack.inspect(index).tensors == expected
            harmless += 1
        except SourceError as error:
            assert str(error).startswith(f"{index} is truncated, damaged")
        flip_byte(index, offset)
    assert harmless < 40  # The footer has some padding.


@pytest.mark.parametrize("jobs", [1, 3])
def test_damage_anywhere_in_a_large_tensor_is_found(tmp_path, out, jobs):
    arrays = {"large": random(0, 3001, 2003), "small": random(1, 9)}
    prefix, options = save(tmp_path / "m", arrays), {"target": "pack", "jobs": jobs, "max_memory": "16M"}
    for offset in (0, arrays["large"].nbytes // 2, arrays["large"].nbytes - 1):
        flip_byte(data_of(prefix), offset)
        with pytest.raises(SourceError, match=r"m\.data-00000-of-00001: tensor 'large' .*damaged"):
            streampack.build(prefix, out, **options)
        assert streampack.build(prefix, out, exclude="large", **options).tensors == 1
        flip_byte(data_of(prefix), offset)
    streampack.build(prefix, out, **options)
    assert stored(out) == contents(arrays)


def test_a_damaged_checkpoint_is_not_averaged_in(tmp_path, out):
    first, second = (save(tmp_path / name, layers(2)) for name in "ab")
    flip_byte(data_of(second), 9)
    with pytest.raises(SourceError, match=r"b\.data-00000-of-00001: tensor 'w0'"):
        streampack.build(first, out, average=[second])


def test_an_unchanged_file_is_not_checked_again(tmp_path, out):
    prefix = save(tmp_path / "m", layers(2, (400, 400)))
    assert streampack.build(prefix, out, target="pack", incremental=True).bytes_read >= 2 * 400 * 400 * 4
    prefix.with_suffix(".index").touch()
    assert streampack.build(prefix, out, target="pack", incremental=True).bytes_read == 0


@pytest.mark.slow
@pytest.mark.usefixtures("remove_large_files")
def test_a_large_variable_is_streamed(tmp_path, out):
    prefix = save(tmp_path / "m", {"w": tf.ones([16384, 8192])})
    # A child's peak starts from its parent's, so a small process has to stand between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << (sys.platform != 'darwin') * 10)"
    )
    command = [
        sys.executable,
        "-c",
        measure,
        *COMMAND,
        "build",
        prefix,
        "-o",
        out,
        "--dtype",
        "f16",
        "--quiet",
    ]
    assert int(subprocess.check_output(command)) < 160 << 20
