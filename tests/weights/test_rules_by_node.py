"""--rule by a node's name, and the nodes that the report lists."""

import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support import initializers, make_model, random, save_model, value

import streampack


@pytest.fixture
def source(tmp_path):
    """Named as PyTorch's exporter would."""
    weights = {f"onnx::MatMul_{number}": random(number, 40, 40) for number in (1, 2, 3)}
    constant = numpy_helper.from_array(random(5, 1, 40))
    nodes = [
        make_node("MatMul", ["x", "onnx::MatMul_1"], ["a"], "/first/MatMul"),
        make_node("Constant", [], ["/first/Constant_output_0"], value=constant),
        make_node("Mul", ["a", "/first/Constant_output_0"], ["b"], "/first/Mul"),
        make_node("Gemm", ["b", "onnx::MatMul_2", "bias"], ["c"], "/second[0]/Gemm"),
        make_node("Transpose", ["onnx::MatMul_3"], ["turned"], "/head/Transpose"),
        make_node("MatMul", ["c", "turned"], ["d"], "/head/MatMul"),
        make_node("MatMul", ["d", "onnx::MatMul_3"], ["y"]),
    ]
    ends = [value("x", [1, 40])], [value("y", [1, 40])]
    return save_model(tmp_path / "m.onnx", make_model(nodes, weights | {"bias": random(4, 40)}, *ends))


def narrowed(folder):
    return [info.name for info in streampack.inspect(folder).tensors if info.dtype == "float16"]


def nodes_of(source, out, **options):
    report = streampack.build(source, out, report=out.with_name("r.html"), incremental=True, **options)
    return {tensor.name: tensor.nodes for tensor in report.statistics.tensors}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("/first/MatMul", ["onnx::MatMul_1"]),
        ("/second[0]/Gemm", ["onnx::MatMul_2"]),
        ("/head/MatMul", ["onnx::MatMul_3"]),
        ("y", ["onnx::MatMul_3"]),
        ("/*/MatMul", ["onnx::MatMul_1", "onnx::MatMul_3"]),
        ("/first/Mul", ["/first/Constant_output_0"]),
        ("node:/first/*", ["onnx::MatMul_1"]),
    ],
)
@pytest.mark.parametrize("options", [{"target": "onnx"}, {"weights_only": True}], ids=["graph", "weights"])
def test_a_node_stands_for_its_weights(source, out, rule, expected, options):
    streampack.build(source, out, rule={rule: "f16"}, **options)
    assert narrowed(out) == expected
    assert streampack.verify(out, source).problems == []


def test_a_glob_that_matches_tensors_means_only_those_and_says_so(source, out):
    (note,) = streampack.build(source, out, rule="/first/*=f16").notes
    assert narrowed(out) == ["/first/Constant_output_0"]
    assert "'/first/MatMul'; 'node:/first/*' does" in note
    assert streampack.build(source, out, rule=["/first/*=f16", "node:/first/*=f16"]).notes == []


def test_a_slip_gets_the_nodes_name(source, out):
    with pytest.raises(streampack.UsageError, match="did you mean '/head/MatMul'"):
        streampack.build(source, out, rule="/head/Matmul=f16")


def test_the_report_has_them_also_after_a_build_without_one(source, out):
    streampack.build(source, out, dtype="int8", incremental=True)
    for _ in range(2):
        assert nodes_of(source, out, dtype="int8") == {
            "onnx::MatMul_1": ["/first/MatMul"],
            "onnx::MatMul_2": ["/second[0]/Gemm"],
            "onnx::MatMul_3": ["/head/Transpose", "/head/MatMul", "y"],
            "bias": ["/second[0]/Gemm"],
            "/first/Constant_output_0": ["/first/Mul"],
        }


def test_an_obfuscated_report_has_the_names_of_the_stored_graph(source, out):
    nodes = nodes_of(source, out, target="onnx", obfuscate="key", rule="/first/MatMul=f16")
    assert "/first" not in out.with_name("r.html").read_text()
    (name,) = narrowed(out)
    assert nodes[name][0].encode() in (out / "model.onnx").read_bytes()


@pytest.mark.parametrize("target", ["mace", "barracuda"])
def test_a_lowered_graph_has_nodes_too(source, out, target):
    assert all(nodes_of(source, out, target=target).values())


def test_a_rule_takes_an_op_of_mace(source, out):
    (op,) = nodes_of(source, out, target="mace")["onnx::MatMul_1"]
    streampack.build(source, out, target="mace", rule={f"node:{op}": "f16"})
    assert narrowed(out) == ["onnx::MatMul_1"]


def test_each_subgraph_has_its_own_weights_and_the_outer_ones(tmp_path, out):
    def branch(name, seed):
        nodes = [
            make_node("MatMul", ["x", "w"], ["h"], f"{name}/own"),
            make_node("MatMul", ["h", "outer"], ["z"], f"{name}/shared"),
        ]
        return helper.make_graph(nodes, name, [], [value("z")], initializers({"w": random(seed, 40, 40)}))

    node = make_node("If", ["flag"], ["y"], then_branch=branch("then", 1), else_branch=branch("else", 2))
    inputs = [value("x"), value("flag", [], TensorProto.BOOL)]
    source = save_model(tmp_path / "m.onnx", make_model([node], {"outer": random(0, 40, 40)}, inputs))
    found = sorted(map(sorted, nodes_of(source, out).values()))
    assert found == [["else/own"], ["else/shared", "then/shared"], ["then/own"]]
