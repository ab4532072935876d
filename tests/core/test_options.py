import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import contents, layers, mlp, random, save, save_model, stored

import streampack

TENSORS = {
    "encoder.0.weight": random(0, 4, 4),
    "encoder.0.bias": random(1, 4),
    "head[0]": random(2, 4),
    "head0": np.arange(2),
    "steps": np.arange(3),
    "mask": np.array([True, False]),
}


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "m", TENSORS)


def dtypes_in(folder):
    return {name: dtype for name, (dtype, _, _) in stored(folder).items()}


def test_the_last_matching_rule_wins_and_integers_never_change(source, out):
    streampack.build(source, out, dtype="f16", rule=["*=bf16", "*.bias=keep", "head[0]=f16"])
    assert stored(out) == contents(
        {
            **TENSORS,
            "encoder.0.weight": TENSORS["encoder.0.weight"].astype(ml_dtypes.bfloat16),
            "head[0]": TENSORS["head[0]"].astype(np.float16),
        }
    )


def test_options_as_people_type_them(source, out):
    streampack.build(
        source, out, dtype=" F16", target="PACK", rule={"*.bias": "BF16"}, align="4K", max_memory="8 MiB"
    )
    assert dtypes_in(out)["encoder.0.bias"] == "bfloat16"
    assert {info.offset % 4096 for info in streampack.inspect(out).tensors} == {0}


def test_an_alignment_below_the_element_size_still_aligns_elements(tmp_path, out):
    tensors = {"a": np.arange(3, dtype=np.float64), "b": np.ones(3, np.float32), "c": np.arange(3)}
    streampack.build(save(tmp_path / "m", tensors), out, align=1, dtype="f16")
    with streampack.open(out) as pack:
        assert all(array.flags.aligned for array in pack.values())


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "encoder.*"}, {"encoder.0.weight", "encoder.0.bias"}),
        ({"include": ["encoder.*", "steps"], "exclude": "*.bias"}, {"encoder.0.weight", "steps"}),
        ({"exclude": ["encoder.*", "head[0]"]}, {"steps", "mask", "head0"}),
    ],
)
def test_include_and_exclude(source, out, options, names):
    streampack.build(source, out, **options)
    assert stored(out) == contents({name: TENSORS[name] for name in names})


def test_an_exclude_that_matches_nothing_is_noted(source, out):
    assert streampack.build(source, out, exclude="decoder.*").notes == [
        "--exclude 'decoder.*' matches no tensor"
    ]


def test_a_graph_cannot_lose_its_weights(tmp_path, out):
    source = save_model(tmp_path / "m.onnx", mlp({**layers(2), "bias": random(0, 40)}))
    with pytest.raises(streampack.UsageError, match=r"'w1'.*--weights-only"):
        streampack.build(source, out, exclude="w1")
    streampack.build(source, out, exclude="w1", weights_only=True, dtype="f16")
    assert dtypes_in(out) == {"w0": "float16", "bias": "float16"}
    assert streampack.inspect(out).ops == {}
    report = streampack.build(source, out, exclude="w1", target="pack", dtype="f16", rule="w1=keep")
    assert dtypes_in(out) == {"w0": "float16", "bias": "float16"}
    assert "so it was dropped" in report.notes[0]


def test_what_is_dropped_with_the_graph_is_named(tmp_path, out):
    model = mlp(layers(1))
    model.graph.node.append(helper.make_node("Constant", [], ["table"], value_floats=[0.5] * 2000))
    report = streampack.build(save_model(tmp_path / "m.onnx", model), out, weights_only=True)
    assert report.notes[0].endswith("dropped with it: 'table'")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtpye": "f16"}, "did you mean 'dtype'"),
        ({"dtype": "f17"}, "--dtype: 'f17' is not one of keep, f32"),
        ({"target": "java"}, "--target: 'java' is not one of"),
        ({"target": "onnx"}, "needs a graph"),
        ({"target": "onnx", "weights_only": True}, "drops the graph"),
        ({"rule": "f16"}, "is not GLOB=DTYPE"),
        ({"rule": "a=f17"}, "'f17' is not one of"),
        ({"rule": "decoder.*=f16"}, "matches no tensor"),
        ({"rule": [1]}, "expected a string"),
        ({"include": "Encoder.*"}, "matches no tensor"),
        ({"exclude": "*"}, "leave no tensor"),
        ({"align": 48}, "power of two"),
        ({"align": "4M"}, "power of two"),
        ({"jobs": 0}, "positive"),
        ({"max_memory": 64}, "a bare number counts bytes"),
        ({"max_memory": "lots"}, "not a size"),
        ({"incremental": "no"}, "true or false"),
        ({"tag": "../up"}, "cannot name files"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_option_is_refused_before_anything_is_written(source, out, options, cause):
    with pytest.raises(streampack.UsageError, match=cause):
        streampack.build(source, out, **options)
    assert not out.exists()
