"""Target `mace-cpp`, and `mace-convert` in front of both MACE targets."""

import hashlib
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from mace_evaluator import arguments, error, evaluate, load
from onnx import helper
from support import ROOT, cli, contents, files, make_model, mlp, random, save_model, value
from toolchain import PROGRAMS, WARNINGS, call

import streampack
from streampack.formats.mace.mace_pb2 import MultiNet

CXX = ("c++", "-std=c++11")


@pytest.fixture(scope="module")
def dump(tmp_path_factory, need_tool):
    """Compiles a folder against our schema under MACE's names, and runs it."""
    need_tool("protoc", "c++")
    root = tmp_path_factory.mktemp("mace")
    schema = (ROOT / "streampack/formats/mace/mace.proto").read_text().replace("streampack.mace", "mace")
    for name, text in (
        ("proto/mace.proto", re.sub(r"Net\b", "NetDef", schema)),
        ("public/mace.h", "#define MACE_API\n"),
    ):
        (root / "mace" / name).parent.mkdir(parents=True)
        (root / "mace" / name).write_text(text)
    call("protoc", "--cpp_out=.", "mace/proto/mace.proto", cwd=root)
    call(*CXX, "-I.", "-c", "mace/proto/mace.pb.cc", cwd=root)

    def compiled(folder, embeds):
        sources = [PROGRAMS / "mace_dump.cc", *folder.glob("*.cc"), root / "mace.pb.o"]
        call(
            *CXX,
            *WARNINGS,
            *["-DEMBEDDED"] * embeds,
            "-isystem",
            root,
            "-I",
            folder,
            *sources,
            "-lprotobuf",
            "-o",
            root / "dump",
        )
        said = call(root / "dump", root / "dumped.pb", root / "dumped.data")
        if not embeds:
            shutil.copyfile(folder / "model.data", root / "dumped.data")
        return root / "dumped.pb", said

    return compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "embed", "options"),
    [
        ("tf_cnn/model.pb", "none", {"dtype": "f16", "runtime": "gpu"}),
        ("tf_cnn/model.pb", "incbin", {"obfuscate": "key"}),
        ("tf_quant/mace_dsp.pb", "array", {}),
    ],
)
def test_the_code_yields_the_message_of_the_file(samples, tmp_path, out, dump, source, embed, options):
    streampack.build(samples / "mace" / source, tmp_path / "files", target="mace", **options)
    streampack.build(samples / "mace" / source, out, target="mace-cpp", embed=embed, **options)
    dumped, said = dump(out, embed != "none")
    assert MultiNet.FromString(dumped.read_bytes()) == MultiNet.FromString(
        (tmp_path / "files" / "model.pb").read_bytes()
    )
    assert contents(load(dumped)[1]) == contents(load(tmp_path / "files" / "model.pb")[1])
    assert re.match("model [0-9a-f]{32} ", said)
    assert any(b"Relu6" in content for content in files(out).values()) != ("obfuscate" in options)


def convolutions(path, filters):
    names = ['x"\\??/', *(f"h{index}" for index in range(len(filters) - 1)), "y"]
    nodes = [
        helper.make_node("Conv", [names[i], name], [names[i + 1]], pads=[1] * 4)
        for i, name in enumerate(filters)
    ]
    return save_model(path, make_model(nodes, filters, [value(names[0], [1, 12, 5, 5])]))


@pytest.mark.parametrize("embed", ["none", "incbin"])
def test_changing_one_filter_rewrites_two_tensor_shards_at_most(tmp_path, out, dump, embed):
    filters = {f"w{index}": random(index, 12, 12, 3, 3) for index in range(300)}
    streampack.build(convolutions(tmp_path / "m.onnx", filters), out, target="mace-cpp", embed=embed)
    filters["w7"] = filters["w7"] + 1
    report = streampack.build(
        convolutions(tmp_path / "m.onnx", filters), out, target="mace-cpp", embed=embed, incremental=True
    )
    shards = [name for name in report.files_written if name.startswith("tensor_")]
    assert (report.converted, len(shards)) in ((1, 1), (1, 2))
    assert {*report.files_written} - {*shards} <= {"model.cc", "model.manifest", report.data_file}
    assert contents(load(dump(out, embed != "none")[0])[1]) == contents(filters)


def test_the_wrong_data_file_gives_no_weights(samples, out, dump):
    report = streampack.build(
        samples / "mace" / "tf_cnn" / "model.pb", out, target="mace-cpp", embed="incbin"
    )
    (out / report.data_file).write_bytes(bytes(10_000))
    with pytest.raises(AssertionError):
        dump(out, True)


def convert(samples, output, *flags):
    source = samples / "mace" / "tf_2018" / "model.pb"
    result = cli(
        "mace-convert",
        "--input",
        source,
        f"--output={output}",
        "--input_node",
        "input",
        "--output_node",
        "output",
        *flags,
    )
    assert result.returncode == 0, result.stderr
    return hashlib.md5(source.read_bytes()).hexdigest(), result.stderr


def assert_runs(samples, path):
    folder = samples / "mace" / "tf_2018"
    assert (
        error(*evaluate(path, {"input": np.load(folder / "input.npy")}), np.load(folder / "expected.npy"))
        < 2e-3
    )


def test_mace_convert_writes_a_graph_its_dump_and_its_data(samples, out):
    flags = "--runtime=gpu --data_type DT_HALF --winograd Y --input_shape 1,8,8,3 --dsp_mode 3"
    checksum, said = convert(samples, out / "net.pb", *flags.split(), "--obfuscate", "--old", 1)
    assert sorted(path.name for path in out.iterdir()) == ["net.data", "net.pb", "net.pb_txt"]
    net, _ = load(out / "net.pb")
    assert arguments(net).items() >= {"runtime_type": 2, "dsp_mode": 3, "model_checksum": checksum}.items()
    assert arguments(net.op[0]).items() >= {"T": 3, "wino_block_size": 2}.items()
    assert "ignored --old 1" in said
    assert "--obfuscate without a value means false" in said
    assert_runs(samples, out / "net.pb")


def test_mace_convert_has_the_old_defaults_and_keeps_its_input(samples, tmp_path):
    source = shutil.copyfile(samples / "mace" / "tf_2018" / "model.pb", tmp_path / "m.pb")
    assert (
        "no node 'input_node'" in cli("mace-convert", "--input", source, "--output", tmp_path / "x.pb").stderr
    )
    result = cli(
        "mace-convert", "--input", source, "--output", source, "--input_node=input", "--output_node=output"
    )
    assert (result.returncode, "would be overwritten" in result.stderr) == (2, True)
    assert files(tmp_path) == {"m.pb": (samples / "mace" / "tf_2018" / "model.pb").read_bytes()}


def test_mace_convert_keeps_the_weights_of_its_input(tmp_path):
    model = mlp({"w": random(0, 40, 40)}, inputs=[value("x", [1, 40])])
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    before, flags = files(tmp_path), ["--input=net.onnx", "--input_node=x", "--output_node=y", "--output"]
    for output in ("net.pb", "."):
        assert cli("mace-convert", *flags, output, cwd=tmp_path).returncode == 2
    assert cli("mace-convert", *flags, "net.gpu", cwd=tmp_path).returncode == 0
    assert files(tmp_path).items() > before.items()
    assert streampack.inspect(tmp_path / "net.gpu").nbytes == 6400


def test_mace_convert_writes_source_that_compiles(samples, out, dump):
    convert(samples, out / "net.cc", "--output_type", "source", "--data_type", "DT_HALF")
    checksum, _ = convert(samples, out / "net.cc", "--output_type", "source", "--obfuscate", "true")
    assert len(list(out.glob("tensor_*"))) == len(list(out.glob("op_*"))) == 1
    dumped, said = dump(out, True)
    assert checksum in said
    assert_runs(samples, dumped)


TEMPLATE = """\ufeff{% if mode == 0 %}
{{ [tag, runtime, tensor.name, tensor.dims, offset,
    tensor_info.data_type, tensor_info.data | length, tensor.float_data[0]] | tojson }}
{% elif mode == 1 %}
{{ [embed_model_data, model_data_size, model_data | list] | tojson }}
{% elif mode == 2 %}
{% for op in net.op[start:end] %}
{{ op.type }} {{ op.input | stringfy }} {{ op.HasField("mem_id") }}
{%- for arg in op.arg if arg.HasField("s") and not arg.strings %} {{ arg.s | tojson }}{% endfor %};
{% endfor %}
{% else %}
{{ [model_pb_checksum, tensors | map(attribute="name") | list,
    net.version, net.mem_arena.mem_block] | tojson }}
{% endif %}
"""


def test_a_single_template_gets_the_variables_of_2018(samples, tmp_path, out):
    (tmp_path / "model.template").write_text(TEMPLATE, newline="\r\n")
    flags = "--output_type source --runtime gpu --data_type DT_HALF --model_tag net --embed_model_data no"
    checksum, _ = convert(
        samples, out / "model.cc", "--template", tmp_path / "model.template", *flags.split()
    )
    written, theirs = files(out), (samples / "mace" / "tf_2018" / "mace2018_gpu_source.data").read_bytes()
    assert written.keys() == {
        "model.cc",
        "net.data",
        "op0.cc",
        "tensor_data.cc",
        *(f"tensor{n}.cc" for n in range(3)),
    }
    assert json.loads(written["tensor_data.cc"]) == [False, len(theirs), list(written["net.data"])]
    tensors = [json.loads(written[f"tensor{number}.cc"]) for number in range(3)]
    assert [row[4] for row in tensors] == [0, 216, 224]
    assert tensors[0] == [
        "net",
        "gpu",
        "_Conv2D_filter",
        [4, 3, 3, 3],
        0,
        3,
        216,
        np.frombuffer(theirs, np.float16)[0],
    ]
    assert written["net.data"][216:224] == theirs[216:224]
    assert written["op0.cc"].startswith(
        f'Conv2D "input", "{tensors[0][2]}", "{tensors[1][2]}" False "RELUX";\n'.encode()
    )
    assert json.loads(written["model.cc"]) == [checksum, [row[2] for row in tensors], "", []]


def test_a_faulty_template_names_its_line_and_leaves_nothing(samples, tmp_path, out):
    (tmp_path / "t").write_text("\n{% if mode == 3 %}{{ 1 / 0 }}{% endif %}")
    with pytest.raises(AssertionError, match=r"cannot render .*t, line 2"):
        convert(samples, out / "model.cc", "--output_type=source", "--template", tmp_path / "t")
    assert not list(out.iterdir())
