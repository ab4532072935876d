import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from support import (
    cast,
    contents,
    data_file,
    files,
    layers,
    make_model,
    mlp,
    random,
    run,
    save,
    save_model,
    save_shards,
    stored,
)

import streampack
from streampack.engine import reuse

INDEX_FILES = {"model.manifest", "model_index.c"}
MARK = 32


def update(source, out, **options):
    return streampack.build(source, out, **{"dtype": "f16", "incremental": True, **options})


def stamps(folder):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in folder.iterdir()
        if path.is_file()
    }


def shards(report, kind):
    return [name for name in report.files_written if name.startswith(kind + "_")]


@pytest.mark.parametrize("form", ["safetensors", "onnx"])
def test_one_changed_tensor_appends_its_extent_and_a_mark(tmp_path, out, form):
    def write(tensors):
        return (
            save(tmp_path / "m", tensors)
            if form == "safetensors"
            else save_model(tmp_path / "m", mlp(tensors))
        )

    tensors = layers(200)
    update(write(tensors), out)
    for seed, name in enumerate(["w0", "w77", "w199", "w77"], 1000):
        before, old_stamps = data_file(out).read_bytes(), stamps(out)
        tensors[name] = random(seed, 40, 40)
        report = update(write(tensors), out)

        after, padding = data_file(out).read_bytes(), bytes(-len(before) % 64)
        assert after[:-MARK] == before + padding + tensors[name].astype(np.float16).tobytes()
        assert (report.converted, report.reused, report.bytes_appended) == (1, 199, len(after) - len(before))
        assert 1 <= len(shards(report, "tensor")) <= 2
        assert set(report.files_written) == {report.data_file, *shards(report, "tensor"), *INDEX_FILES}
        touched = {name for name, stamp in stamps(out).items() if old_stamps.get(name) != stamp}
        assert touched == set(report.files_written)
        assert stored(out) == cast(tensors, np.float16)


def numbered_model(ops):
    """Like an exporter's: every name is a running number."""
    nodes, weights, previous = [], {}, "x"
    for index, (op_type, seed) in enumerate(ops):
        inputs, attributes = [previous], {}
        if op_type == "MatMul":
            weights[f"onnx::MatMul_{index}"] = random(seed, 32, 32) / 6
            inputs.append(f"onnx::MatMul_{index}")
        elif op_type == "LeakyRelu":
            attributes["alpha"] = seed / 10_000
        previous = "y" if index == len(ops) - 1 else str(index)
        nodes.append(helper.make_node(op_type, inputs, [previous], name=f"{op_type}_{index}", **attributes))
    return make_model(nodes, weights)


def test_an_inserted_op_rewrites_few_op_shards_and_no_weight(tmp_path, out):
    generator = np.random.default_rng(0)
    ops = [
        (str(generator.choice(["MatMul", "LeakyRelu", "LeakyRelu", "Tanh"])), seed) for seed in range(1200)
    ]
    first = update(save_model(tmp_path / "m", numbered_model(ops)), out)
    assert len(shards(first, "op")) >= 6
    for position in (0, *generator.integers(len(ops), size=8), len(ops) + 9):
        ops.insert(position, ("Abs", 0))
        report = update(save_model(tmp_path / "m", numbered_model(ops)), out)
        assert (report.converted, report.bytes_appended, shards(report, "tensor")) == (0, 0, [])
        assert 1 <= len(shards(report, "op")) <= 3


def test_renamed_moved_duplicated_and_reverted_tensors_append_nothing(tmp_path, out):
    a, b, c = layers(3).values()
    update(save(tmp_path / "m", {"a": a, "b": b}), out)
    update(save(tmp_path / "m", {"a": a, "b": c}), out)
    for tensors in ({"z": a, "b": c}, {"z": c, "b": a}, {"a": a, "b": a, "c": a}, {"a": a, "b": b}):
        report = update(save(tmp_path / "m", tensors), out)
        assert (report.converted, report.bytes_appended) == (0, 0)
        assert stored(out) == cast(tensors, np.float16)


def test_equal_tensors_are_stored_once_and_near_equal_ones_are_not(tmp_path, out):
    base = random(0, 300, 300)
    near = base.copy()
    near[100, 7] += 1
    tensors = {"a": base, "b": near, "c": base, "d": near, "flat": base.ravel(), "ints": base.view(np.int32)}
    report = streampack.build(save(tmp_path / "m", tensors), out)
    offsets = {info.name: info.offset for info in streampack.inspect(out).tensors}
    assert (offsets["a"], offsets["b"]) == (offsets["c"], offsets["d"])
    assert report.converted == len(set(offsets.values())) == 4
    assert stored(out) == contents(tensors)


def test_a_full_build_reads_each_byte_once(tmp_path, out):
    tensors = layers(5, (600, 600))
    report = update(save(tmp_path / "m", tensors), out)
    assert report.bytes_read == sum(array.nbytes for array in tensors.values())


def test_only_the_changed_shard_is_opened(tmp_path, out, monkeypatch):
    parts = [{f"{part}.{name}": array + part for name, array in layers(4).items()} for part in range(3)]
    source = save_shards(tmp_path / "m", parts)
    update(source, out)
    parts[1]["1.w2"] = random(50, 40, 40)
    changed = save(source / "model-00002-of-00003.safetensors", parts[1])

    opened, real_open = set(), os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.add(str(path)) or real_open(path, *rest))
    report = update(source, out)
    assert {path for path in opened if path.startswith(f"{source}/")} == {str(changed)}
    assert (report.converted, report.bytes_read) == (1, 4 * 6400)
    assert stored(out) == cast(parts[0] | parts[1] | parts[2], np.float16)


def test_nothing_changed_touches_nothing(tmp_path, out):
    source = save(tmp_path / "m", layers(3))
    update(source, out)
    before = stamps(out)
    assert update(source, out).bytes_read == 0
    source.touch()
    rehashed = update(source, out)
    assert (rehashed.bytes_read, rehashed.files_written, rehashed.stale) == (3 * 6400, [], False)
    assert stamps(out) == before


def test_the_stamps_only_save_time(tmp_path, out):
    source = save(tmp_path / "m", layers(3))
    update(source, out)
    shutil.rmtree(out / ".streampack")
    assert update(source, out).files_written == []
    assert update(source, out).bytes_read == 0


def test_without_incremental_nothing_is_reused(tmp_path, out):
    source = save(tmp_path / "m", layers(3))
    update(source, out)
    assert update(source, out, incremental=False).converted == 3


def test_a_changed_option_converts_only_what_it_affects(tmp_path, out):
    tensors = layers(3)
    source = save(tmp_path / "m", tensors)
    update(source, out)
    assert update(source, out, rule="w1=keep").converted == 1
    assert stored(out) == cast(tensors, np.float16) | contents({"w1": tensors["w1"]})
    assert update(source, out, target="pack").converted == 0
    assert set(files(out)) == {"model.manifest", data_file(out).name}


def test_excluded_tensors_do_not_stay_behind_as_dead_bytes(tmp_path, out):
    tensors = layers(3)
    source = save(tmp_path / "m", tensors)
    update(source, out)
    assert update(source, out, exclude="w1").converted == 0
    assert tensors["w1"].astype(np.float16).tobytes() not in data_file(out).read_bytes()


def test_a_changed_alignment_moves_the_extents_without_converting(tmp_path, out):
    tensors = layers(3)
    source = save(tmp_path / "m", tensors)
    update(source, out)
    assert update(source, out, align=4096).converted == 0
    assert [info.offset for info in streampack.inspect(out).tensors] == [0, 4096, 8192]
    assert stored(out) == cast(tensors, np.float16)


@pytest.mark.parametrize("no_compact", [False, True])
def test_dead_bytes_are_bounded(tmp_path, out, monkeypatch, no_compact):
    monkeypatch.setattr(reuse, "DEAD_ALLOWANCE", 0)
    tensors, dead = layers(4), []
    for seed in range(100, 112):
        tensors["w0"] = random(seed, 40, 40)
        update(save(tmp_path / "m", tensors), out, no_compact=no_compact)
        dead.append(streampack.inspect(out).dead_bytes)
        assert stored(out) == cast(tensors, np.float16)
    assert max(dead) == 11 * 3200 if no_compact else 0 < max(dead) <= 4 * 3200


def test_a_clean_build_does_not_depend_on_how_it_ran(tmp_path):
    tensors = {"huge": random(0, 1500, 2001), "odd": random(1, 262_145), **layers(20)}
    results = []
    for index, options in enumerate(
        [{}, {"jobs": 1}, {"jobs": 7}, {"max_memory": "1M"}, {"no_mmap": True}, {"incremental": True}]
    ):
        streampack.build(
            save(tmp_path / f"m{index}", tensors), tmp_path / f"o{index}", dtype="bf16", **options
        )
        results.append(files(tmp_path / f"o{index}"))
    assert all(result == results[0] for result in results)
    assert stored(tmp_path / "o0") == cast(tensors, ml_dtypes.bfloat16)


def edit(generator, layers_, history):
    """One random change to a list of [name, array]."""
    index = generator.integers(len(layers_))
    seed = generator.integers(1 << 30)
    kind = generator.choice(
        ["values", "element", "rename", "swap", "add", "remove", "copy", "revert", "none"]
    )
    name, array = layers_[index]
    history.append(array)
    if kind == "values":
        layers_[index] = name, random(seed, 40, 40)
    elif kind == "element":
        layers_[index] = name, array + (np.arange(1600).reshape(40, 40) == seed % 1600).astype(np.float32)
    elif kind == "rename":
        layers_[index] = f"renamed{seed}", array
    elif kind == "swap":
        other = seed % len(layers_)
        other_name, other_array = layers_[other]
        layers_[other] = other_name, array
        layers_[index] = name, other_array
    elif kind in ("add", "copy"):
        layers_.insert(
            seed % len(layers_), (f"added{seed}", array if kind == "copy" else random(seed, 40, 40))
        )
    elif kind == "remove" and len(layers_) > 1:
        del layers_[index]
    elif kind == "revert":
        layers_[index] = name, history[seed % len(history)]


def write_source(form, folder, tensors):
    if form == "safetensors":
        return save(folder / "m", tensors)
    if form == "sharded":
        items = list(tensors.items())
        return save_shards(folder / "m", [dict(items[part::2]) for part in range(2)])
    # onnx.save appends to the data file, so every offset moves.
    onnx.save(mlp(tensors), folder / "m.onnx", save_as_external_data=form == "external", location="m.bin")
    return folder / "m.onnx"


def without_places(path):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        del tensor.external_data[:]
    return model


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["safetensors", "sharded", "inline", "external"])
def test_incremental_equals_clean(tmp_path, out, monkeypatch, form, seed):
    monkeypatch.setattr(reuse, "DEAD_ALLOWANCE", 0)
    generator = np.random.default_rng([seed, len(form)])
    layers_, history = list(layers(5).items()), []
    has_graph = form in ("inline", "external")
    options = {"target": "onnx" if has_graph else "c", "dtype": "f16", "align": 64}
    references = {"keep": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
    for step in range(20):
        for _ in range(generator.integers(1, 4)):
            edit(generator, layers_, history)
        if generator.random() < 0.2:
            options.update(dtype=generator.choice(list(references)), align=generator.choice([64, 64, 256]))
        source, clean = write_source(form, tmp_path, dict(layers_)), tmp_path / f"clean{step}"
        update(source, out, **options)
        streampack.build(source, clean, **options)

        assert stored(out) == stored(clean) == cast(dict(layers_), references[options["dtype"]])
        assert streampack.inspect(out).source_checksum == streampack.inspect(clean).source_checksum
        verification = streampack.verify(out, source)
        assert verification.problems == []
        assert len(files(out)) == verification.files + 2
        if has_graph:
            assert without_places(out / "model.onnx") == without_places(clean / "model.onnx")
            x = random(step, 1, 40)
            np.testing.assert_array_equal(run(out / "model.onnx", x=x), run(clean / "model.onnx", x=x))
