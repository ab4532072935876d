"""Recipes and a blob that the engine has never heard of, through every part of it."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from int8_reference import quantized
from support import cast, contents, random, save, stored

import streampack
from streampack.core.blobs import Blob, Stamp
from streampack.core.dtypes import F16, F32, DType
from streampack.core.layouts import Strided
from streampack.core.option_table import parse_options
from streampack.core.recipes import Part, Recipe
from streampack.core.tensors import Tensor, View
from streampack.engine import resume
from streampack.engine.evaluation import read_whole
from streampack.engine.spans import Job
from streampack.engine.workers import Workers
from streampack.formats import sources
from streampack.graph.building import weights
from streampack.recipes.cast import Cast

SHAPE = (701, 1003)


@dataclass(unsafe_hash=True)
class Sum(Recipe):
    """It needs the same range of each input."""

    first: Tensor
    second: Tensor
    dtype, text = F32, "sum 1"
    shape = property(lambda self: self.first.shape)
    inputs = property(lambda self: (self.first, self.second))

    def kernel(self, name):
        return lambda start, parts: np.add(*(np.frombuffer(part, np.float32) for part in parts)).data.cast(
            "B"
        )


@dataclass(unsafe_hash=True)
class Concatenation(Recipe):
    """It needs other ranges than it gives."""

    first: Tensor
    second: Tensor
    STREAMS_FIRST_INPUT = False
    dtype, text = F32, "concatenation 1"
    shape = property(lambda self: (self.first.shape[0] + self.second.shape[0], *self.first.shape[1:]))
    inputs = property(lambda self: (self.first, self.second))

    def needs(self, start, stop):
        edge = self.first.count
        parts = Part(0, start, min(stop, edge)), Part(1, max(start, edge) - edge, stop - edge)
        return [part for part in parts if part.start < part.stop]

    def kernel(self, name):
        return lambda start, parts: memoryview(b"".join(parts))


def expected(arrays):
    a, b, c = (arrays[name] for name in "abc")
    return {"sum": a + b, "joined": np.concatenate([a + c, b]), "plain": c}


@pytest.fixture(autouse=True)
def as_trees(monkeypatch):
    real = sources.read

    def read(*arguments, **keywords):
        model = real(*arguments, **keywords)
        a, b, c = (model.tensors[name] for name in "abc")
        model.tensors = {"sum": Sum(a, b), "joined": Concatenation(Sum(a, c), b), "plain": c}
        return model

    monkeypatch.setattr(sources, "read", read)


def model():
    return {name: random(seed, *SHAPE) for seed, name in enumerate("abc")}


@pytest.mark.parametrize("target", ["pack", "safetensors"])
def test_only_the_trees_over_a_changed_leaf_are_computed_again(tmp_path, out, target):
    arrays, options = model(), {"target": target, "dtype": "f16", "incremental": True, "max_memory": "1M"}
    streampack.build(source := save(tmp_path / "m", arrays), out, **options)
    assert stored(out) == cast(expected(arrays), np.float16)
    for name, converted in (("b", 2), ("c", 2), ("a", 2)):
        arrays[name][-1, -1] += 1
        save(source, arrays)
        assert not streampack.verify(out, source).ok
        assert streampack.build(source, out, **options).converted == converted
        assert stored(out) == cast(expected(arrays), np.float16)
        assert streampack.verify(out, source).ok


def test_int8_and_the_report_work_on_a_tree(tmp_path, out):
    arrays = model()
    source = save(tmp_path / "m", arrays)
    report = streampack.build(source, out, target="pack", dtype="int8", report=tmp_path / "report.html")
    assert stored(out) == quantized(expected(arrays))
    assert {row.name: row.maximum for row in report.statistics.tensors} == {
        name: array.max() for name, array in expected(arrays).items()
    }


def test_a_transposed_input_that_is_not_streamed(tmp_path, out):
    arrays = model()
    transposed = {name: torch.from_numpy(array.T.copy()).T for name, array in arrays.items()}
    torch.save(transposed, tmp_path / "m")
    streampack.build(tmp_path / "m", out, target="pack", max_memory="1M")
    assert stored(out) == contents(expected(arrays))


def test_a_tree_resumes(tmp_path, out, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    source = save(tmp_path / "m", arrays := model())

    def interrupt(done, due):
        # The first part is the hashing of the three leaves.
        if done > 5 * arrays["a"].nbytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, out, target="pack", max_memory="1M", progress=interrupt)
    assert streampack.build(source, out, target="pack").bytes_resumed > 4 * arrays["a"].nbytes
    assert stored(out) == contents(expected(arrays))


class MemoryBlob(Blob):
    def open(self):
        return nullcontext(-1)

    def read_into(self, descriptor, buffer, offset):
        buffer[:] = self.content[offset : offset + len(buffer)]


def in_memory(content):
    blob = MemoryBlob("memory", Stamp(len(content), 0, 0, 0, 0))
    blob.content = content
    return blob


def results(*tensors):
    found = {}

    def collect(span, outcome):
        found[span.job.name] = found.get(span.job.name, b"") + outcome.content

    with Workers(parse_options({"max_memory": "1M"})) as workers:
        workers.run([Job(str(n), tensor, returns_bytes=True) for n, tensor in enumerate(tensors)], collect)
    return list(found.values())


def test_a_blob_need_not_be_a_file():
    array = random(0, *SHAPE)
    view = View(F32, SHAPE, in_memory(array.tobytes()), 0)
    assert results(view, Cast(view, F16, "error"), weights.transposed(view, (1, 0))) == [
        array.tobytes(),
        array.astype(np.float16).tobytes(),
        array.T.tobytes(),
    ]


def test_a_dtype_of_large_blocks_is_copied_whole():
    dtype, content = DType("blocks", 256, 144), np.random.default_rng(0).bytes(144 * 3000)
    view = View(dtype, (1000, 768), in_memory(content), 0)
    assert view.nbytes == len(content)
    assert results(view) == [content]


def test_a_transpose_keeps_the_byte_order_and_the_sign():
    array = random(0, 5, 7)
    layout = Strided((7, 1), big_endian=True, negate=True)
    view = View(F32, (5, 7), in_memory(array.astype(">f4").tobytes()), 0, layout)
    assert read_whole("w", weights.transposed(view, (1, 0))) == (-array.T).tobytes()
