"""A compiled program and the builds that come after it; and checksums in C, against the xxhash library."""

import os
import resource
import shutil
import subprocess
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from support import (
    data_file,
    flip_byte,
    initializers,
    layers,
    make_model,
    random,
    run,
    save,
    save_model,
    value,
)
from toolchain import call, compile_program, running, runtime_flags
from watcher import Watching
from xxhash import xxh3_128_digest

import streampack
from streampack.core import dtypes
from streampack.formats.onnx.binding import bind
from streampack.graph.element_types import TO_ONNX
from streampack.pack.manifest_pb2 import Manifest

OK, IO, TRUNCATED, WRONG_FILE, NOT_FOUND, DAMAGED, RUNTIME = "0", "1", "2", "3", "4", "6", "7"
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


@pytest.fixture(autouse=True)
def compilers(need_tool):
    need_tool("cc")


def network(seed, *, hidden=40, activation="Tanh", bias="bias", slope=0.5):
    """The bias and the Constant are weights that are small enough to stay inside the graph."""
    weights = {
        "first": random(0, 32, hidden) / 6,
        bias: random(seed + 100, hidden),
        "second": random(seed + 200, hidden, 36) / 6,
    }
    nodes = [
        node("MatMul", ["x", "first"], ["a"]),
        node("Add", ["a", bias], ["b"]),
        node(activation, ["b"], ["c"]),
        node("MatMul", ["c", "second"], ["d"]),
        node("Constant", [], ["shift"], value=initializers({"": random(seed + 300, 36)})[0]),
        node("Constant", [], ["slope"], value=initializers({"": np.float32(slope)})[0]),
        node("Add", ["d", "shift"], ["e"]),
        node("Mul", ["e", "slope"], ["y"]),
    ]
    return make_model(nodes, weights, [value("x", [1, 32])], [value("y", [1, 36])])


def build(out, model, **options):
    return streampack.build(save_model(out.with_name("m.onnx"), model), out, incremental=True, **options)


def manifest_in(folder):
    return Manifest.FromString((folder / "model.manifest").read_bytes()[28:])


def sealed(body):
    return b"SPACKMAN\1\0\0\0" + xxh3_128_digest(body) + body


def answer_for(out):
    """What latest.c must print. The graph is that of target onnx, which binds it in Python."""
    crc, manifest = 0, manifest_in(out)
    with streampack.open(out) as pack:
        for tensor in manifest.tensors:
            crc = zlib.crc32(pack[tensor.name].tobytes(), crc)
            if tensor.HasField("scales"):
                crc = zlib.crc32(pack[manifest.tensors[tensor.scales].name].tobytes(), crc)
    return [OK, OK, manifest.source_checksum.hex(), str(crc), str(zlib.crc32(bind(manifest, {})))]


def test_a_running_program_follows_watch_mode(tmp_path, out, runtime):
    source = tmp_path / "m.onnx"

    def retrain(model):
        save_model(tmp_path / "saving", model).rename(source)

    def assert_serves(answer, status, expected):
        assert answer[0] == status
        np.testing.assert_allclose(np.array(answer[1:], np.float32), expected, rtol=1e-4, atol=1e-5)

    def wait_for_new_weights(watcher):
        while not watcher.report()["converted"]:
            pass

    retrain(network(0))
    with Watching(source, "-o", out, "--quiet-period", 0.05) as watcher:
        watcher.report()
        with running(compile_program("serve.c", out, *runtime_flags(runtime)), out) as ask:
            for seed in range(11):
                if seed:
                    retrain(network(seed))
                    wait_for_new_weights(watcher)
                expected = run(source, x=np.ones((1, 32), np.float32))[0][0]
                assert_serves(ask(), OK, expected)
                if seed == 6:
                    before = data_file(out)
                    assert streampack.compact(out).bytes_freed > 0
                    assert not before.exists()
                    assert_serves(ask(), OK, expected)
            retrain(network(11, hidden=48))
            wait_for_new_weights(watcher)
            assert_serves(ask(), WRONG_FILE, expected)


def test_an_error_of_onnx_runtime_has_its_own_status(out, runtime):
    build(out, network(0, activation="NoSuchOp"))
    with running(compile_program("serve.c", out, *runtime_flags(runtime)), out) as ask:
        assert ask() == [RUNTIME]


def test_the_header_refuses_an_old_onnx_runtime(out, runtime):
    build(out, network(0))
    command = ["cc", "-DORT_API_VERSION=21", "-E", out / "model_ort.h"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode and "needs ONNX Runtime 1.22" in result.stderr
    call("cc", "-DORT_API_VERSION=22", *command[2:])


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "int8", "obfuscate": "key", "stable_names": True}], ids=str
)
def test_only_values_may_change(tmp_path, out, options):
    build(out, network(0), **options)
    first = answer_for(out)
    with running(compile_program("latest.c", out), out) as ask:
        build(out, network(1), **options)
        assert ask() == answer_for(out) != ask("own") == first
        for model, other_options in [
            (network(1, hidden=48), {}),
            (network(1, activation="Relu"), {}),
            (network(1, bias="bean"), {}),
            (network(1, slope=2), {}),
            (network(1), {"dtype": "f16"}),
            (network(1), {"weights_only": True}),
            (network(1), {"target": "safetensors", "stable_names": False}),
        ]:
            build(out, model, **options | other_options)
            assert ask() == [WRONG_FILE], other_options

        # A device gets the next build as a delta.
        build(out, network(2), **options)
        build(shutil.copytree(out, tmp_path / "new", symlinks=True), network(3), **options)
        streampack.delta(out, tmp_path / "new", tmp_path / "delta")
        streampack.apply(tmp_path / "delta", out)
        assert ask() == answer_for(tmp_path / "new")


def test_weights_without_a_graph_are_matched_by_name(tmp_path, out):
    tensors = layers(3)
    np.savez(tmp_path / "m.npz", **tensors)
    streampack.build(tmp_path / "m.npz", out)
    with running(compile_program("latest.c", out), out) as ask:
        tensors["w1"] = tensors["w0"]
        np.savez(tmp_path / "m.npz", **dict(reversed(tensors.items())))
        streampack.build(tmp_path / "m.npz", out)
        status, verified, _, crc, _ = ask()
        assert (status, verified, int(crc)) == (OK, OK, zlib.crc32(b"".join(tensors.values())))
        for other in (layers(2), layers(4), {**layers(2), "w9": tensors["w2"]}, layers(3, (20, 80))):
            streampack.build(save(tmp_path / "m", other), out)
            assert ask() == [WRONG_FILE]


def test_opening_while_builds_replace_the_data_file(out, no_waiting):
    build(out, network(0))
    answers, seen = [answer_for(out)], set()

    def rebuild():
        for seed in range(1, 25):
            streampack.build(save_model(out.with_name("m.onnx"), network(seed)), out)
            answers.append(answer_for(out))

    with running(compile_program("latest.c", out), out) as ask, ThreadPoolExecutor() as pool:
        builds = pool.submit(rebuild)
        while not builds.done():
            seen.add(tuple(ask()))
        builds.result()
    assert len(seen) > 1 and seen <= set(map(tuple, answers))


def test_a_forged_manifest_reaches_nothing_else(tmp_path, out):
    build(out, network(0), dtype="int8")
    good, path = manifest_in(out), out / "model.manifest"
    end, name = good.commits[-1].end, good.data_file
    outside = shutil.copy(data_file(out), tmp_path / name[3:])
    with running(compile_program("latest.c", out), out) as ask:
        for part, field, forged, status in [
            (lambda m: m, "data_file", f"../{outside.name}", DAMAGED),
            (lambda m: m.extents[0], "offset", end // 64 * 64, DAMAGED),
            (lambda m: m.extents[0], "offset", 2**64 - 64, DAMAGED),
            (lambda m: m.extents[0], "offset", 1, WRONG_FILE),
            (lambda m: m.extents[0], "length", 1, DAMAGED),
            (lambda m: m.tensors[0], "extent", len(good.extents), DAMAGED),
            (lambda m: m.tensors[0], "scales", 0, WRONG_FILE),
            (lambda m: m.tensors[0], "scale_axis", 7, WRONG_FILE),
            (lambda m: m.tensors[1], "name", good.tensors[0].name, (DAMAGED, WRONG_FILE)),
            (lambda m: m.commits[-1], "end", end + 1, TRUNCATED),
            (lambda m: m.commits[-1], "end", 31, DAMAGED),
            (lambda m: m.commits[-1], "digest", bytes(16), WRONG_FILE),
        ]:
            manifest = Manifest.FromString(good.SerializeToString())
            setattr(part(manifest), field, forged)
            path.write_bytes(sealed(manifest.SerializeToString()))
            (answer,) = ask()
            assert answer in status, field

        path.write_bytes(sealed(good.SerializeToString()))
        for victim, status in ((out / name, TRUNCATED), (path, DAMAGED)):
            victim.unlink()
            assert ask() == [IO]
            os.mkfifo(victim)
            assert ask() == [status]


def damaged(content, generator):
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        start = generator.randrange(len(content) + 1)
        size = generator.choice([1, 1, 1, 2, 8, 40])
        other = generator.randrange(len(content) + 1)
        replacements = [generator.randbytes(size), bytes(size), b"\xff" * size, content[other : other + size]]
        stop = generator.choice([start + size] * 6 + [start, start + 2 * size, len(content)])
        content[start:stop] = generator.choice(replacements)
    return bytes(content)


def with_odd_field(body, generator):
    """It still parses, so the checks behind the parser are reached."""
    manifest = Manifest.FromString(body)
    part = generator.choice([*manifest.commits, *manifest.extents, *manifest.tensors])
    field, old = generator.choice([pair for pair in part.ListFields() if pair[0].name != "statistics"])
    if isinstance(old, int):
        top = 2**32 if field.type == field.TYPE_UINT32 else 2**64
        setattr(part, field.name, generator.choice([0, old + 1, old - 1, old + 64, 2 * old, -1, -64]) % top)
    elif isinstance(old, str | bytes):
        setattr(part, field.name, generator.choice([old[:-1], old * 2, old[::-1]]))
    else:
        old[:] = generator.choice([[], [*old, 1], old[::-1], [2**63]])
    return manifest.SerializeToString()


@pytest.mark.slow
def test_ten_thousand_damages_under_sanitizers(out):
    build(out, network(0), dtype="int8")
    program = compile_program("latest.c", out, "-O1", *SANITIZERS)
    build(out, network(1), dtype="int8")
    paths, expected = (out / "model.manifest", data_file(out)), answer_for(out)
    whole, data = (path.read_bytes() for path in paths)
    generator, statuses = Random(0), Counter()

    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    def overwrite(*contents):
        for path, content in zip(paths, contents, strict=True):
            with path.open("r+b") as file:
                file.write(content)
                file.truncate()

    # Without address randomization: older sanitizers crash at random on kernels with more of it.
    with running("setarch", "-R", program, out, preexec_fn=few_descriptors) as ask:
        for trial in range(10_000):
            # Most manifests get a checksum that fits, as a forger would give them.
            if is_forged := trial % 10 > 1:
                overwrite(
                    sealed((damaged if trial % 10 < 7 else with_odd_field)(whole[28:], generator)), data
                )
            elif trial % 10:
                overwrite(damaged(whole, generator), data)
            else:
                overwrite(whole, damaged(data, generator))
            answer = ask()
            statuses[tuple(answer[:2])] += 1
            if answer[:2] == [OK, OK] and not is_forged:
                assert answer == expected
        overwrite(whole, data)
        assert ask() == expected
    print(statuses)
    assert statuses.keys() == {(OK, OK), (OK, DAMAGED), (IO,), (TRUNCATED,), (WRONG_FILE,), (DAMAGED,)}


@pytest.mark.parametrize("embed", ["none", "incbin"])
def test_verify_agrees_with_xxhash_on_every_length_and_dtype(tmp_path, out, embed):
    generator = Random(0)
    shapes = [(dtypes.BY_NAME["uint8"], [size]) for size in (*range(330), 1023, 1024, 1025, 2049, 17 << 18)]
    shapes += [(dtype, shape) for dtype in dtypes.ALL for shape in ([2, 4], [4, 2**16 + 1])]
    shapes += [(dtypes.F32, []), (dtypes.F32, [0, 10**10 + 7])]
    weights = [
        TensorProto(
            name=f"w{index}",
            data_type=TO_ONNX[dtype],
            dims=shape,
            raw_data=generator.randbytes(dtype.shape_nbytes(shape)),
        )
        for index, (dtype, shape) in enumerate(shapes)
    ]
    build(out, make_model([node("Identity", ["x"], ["y"])], weights), embed=embed, weights_only=True)
    extent = max(manifest_in(out).extents, key=lambda extent: extent.length)
    for status in (OK, DAMAGED):
        if embed != "none" or status == OK:
            program = compile_program("latest.c", out)
        with running(program, out) as ask:
            assert ask("own")[:2] == ask()[:2] == [OK, status]
        flip_byte(data_file(out), extent.offset + extent.length - 1)


def test_the_inputs_and_outputs(tmp_path, out):
    odd = 'a "b" */ é??/'
    inputs = [
        value(odd, ["batch", 3, None, odd], TensorProto.INT64),
        value("w", [2]),
        value("scalar", []),
        value("text", [0], TensorProto.STRING),
        onnx.helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None),
    ]
    build(out, make_model([node("Add", ["w", "scalar"], ["y"])], {"w": random(0, 2)}, inputs))
    assert call(compile_program("signature.c", out)).splitlines() == [
        f"in|{odd}|int64|1|-1:batch|3:|-1:|-1:{odd}",
        "in|scalar|float32|1",
        "in|text|unknown|1|0:",
        "in|list|unknown|0",
        "out|y|float32|0",
    ]
    streampack.build(save(tmp_path / "m", layers(1)), out)
    assert call(compile_program("signature.c", out)) == ""


def test_a_tensor_of_half_bytes_must_be_aligned_too(out):
    weights = [
        TensorProto(name=name, data_type=TensorProto.INT4, dims=[32], raw_data=name.encode() * 16)
        for name in "ab"
    ]
    model = make_model([node("Identity", ["x"], ["y"])], weights)
    build(out, model, weights_only=True, align=64)
    with running(compile_program("latest.c", out), out) as ask:
        for align, status in ((128, OK), (16, WRONG_FILE)):
            build(out, model, weights_only=True, align=align)
            assert ask()[0] == status


def test_a_session_of_weights_without_a_graph_is_not_found(tmp_path, out, runtime):
    streampack.build(save(tmp_path / "m", layers(1)), out, stable_names=True)
    with running(compile_program("serve.c", out, *runtime_flags(runtime)), out) as ask:
        assert ask() == [NOT_FOUND]
