"""The ways that a GraphDef stores its constants, in binary and in text."""

import numpy as np
import pytest
import tensorflow as tf
from frozen import v1
from support import contents, random, stored
from writers import NUMPY_DTYPES

import streampack
from streampack import SourceError
from streampack.formats.tensorflow import reader

pytestmark = pytest.mark.tensorflow

TEXT = """# A comment.
node < name: 'a' op: "Con" "st", attr { key: "value" value: { tensor {
  dtype: 1; tensor_shape { dim { size: 5 } } float_val: [1e-3f, -inf] float_val: 2 } } } >
"""


def saved(path, tensors, as_text=False):
    graph = v1.GraphDef()
    for name, tensor in tensors.items():
        graph.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(tensor)
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=as_text)
    return path


@pytest.mark.parametrize("as_text", [False, True])
def test_typed_fields_repeat_their_last_value(tmp_path, out, as_text):
    tensors = {"content": tf.make_tensor_proto(random(0, 30, 40)), "text": tf.make_tensor_proto("words")}
    for dtype in (*NUMPY_DTYPES, "bfloat16"):
        for count in (0, 1, 3, 3000):
            numbers = (random(count, count) * 50).astype(int).astype(tf.as_dtype(dtype).as_numpy_dtype)
            if dtype != "complex64" or count < 3000:
                tensors[f"{dtype} {count}"] = tensor = tf.make_tensor_proto(numbers, shape=[700, 500])
                assert not tensor.tensor_content
    report = streampack.build(saved(tmp_path / "model", tensors, as_text), out, weights_only=True)
    assert report.skipped == {"text": "string"}
    del tensors["text"]
    assert stored(out) == contents({name: tf.make_ndarray(tensor) for name, tensor in tensors.items()})


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_text_as_people_write_it(tmp_path, out, text):
    (tmp_path / "model.pbtxt").write_bytes(text.encode())
    streampack.build(tmp_path, out, weights_only=True)
    assert stored(out) == contents({"a": np.float32([1e-3, -np.inf, 2, 2, 2])})


def test_text_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TEXT", len(TEXT) - 1)
    (tmp_path / "model.pbtxt").write_text(TEXT)
    with pytest.raises(SourceError, match=r"above the limit.*as_text=False"):
        streampack.inspect(tmp_path / "model.pbtxt")


@pytest.mark.parametrize("count", [5, 5000])
def test_content_must_fill_the_shape(tmp_path, count):
    tensor = tf.make_tensor_proto(random(0, count))
    tensor.tensor_shape.dim[0].size += 1
    with pytest.raises(SourceError, match=f"'w' holds {4 * count} bytes"):
        streampack.inspect(saved(tmp_path / "model.pb", {"w": tensor}))
