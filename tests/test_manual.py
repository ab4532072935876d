"""The README and the guides, followed on small models that have the names which the pages use."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from adapters import save_adapter
from language_models import edit_json, load, logits, save_model
from manual import BLOCK, Reader
from support import ROOT, cli, make_model, random, run, stored, value

import streampack
from streampack.cli.arguments import parse
from streampack.cli.compatibility import COMPATIBILITY_COMMANDS
from streampack.cli.examples import EXAMPLES

GUIDES = ROOT / "docs/guides"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture
def reader(tmp_path, need_folder, small_llama):
    """Its folder has the models that several pages start from."""
    shutil.copytree(small_llama, tmp_path / "base")
    weights = {"encoder.weight": random(0, 64, 64) / 8, "head.weight": random(1, 64, 32) / 8}
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "encoder.weight"], ["hidden"], "encoder"),
        onnx.helper.make_node("MatMul", ["hidden", "head.weight"], ["y"], "head"),
    ]
    onnx.save(
        make_model(nodes, weights, [value("x", [1, 64])], [value("y", [1, 32])]), tmp_path / "model.onnx"
    )
    state = {name: torch.from_numpy(array) for name, array in weights.items()}
    torch.save({"state_dict": state, "optimizer": {"moment": torch.ones(3)}}, tmp_path / "last.ckpt")
    return Reader(tmp_path, [Path(need_folder("LLAMA_CPP_ROOT", "llama.cpp's programs in bin/")) / "bin"])


def save_full_run(folder):
    model = load(folder / "base")
    for step in (100, 200):
        with torch.no_grad():
            model.model.norm.weight += 1
        save_model(folder / f"full-run/checkpoint-{step}", model)
        (folder / f"full-run/checkpoint-{step}/trainer_state.json").write_text("{}")


def test_each_guide_has_a_test():
    names = {f"test_{page.stem.replace('-', '_')}" for page in GUIDES.glob("*.md")}
    assert names and names <= globals().keys()


@pytest.mark.slow
def test_readme(reader, tmp_path, samples):
    save_adapter(tmp_path / "run/checkpoint-1", load(tmp_path / "base"))
    (tmp_path / "run/checkpoint-1/trainer_state.json").write_text("{}")
    shutil.copytree(samples / "graphdef/saved_model_dir", tmp_path / "saved_model")
    reader.follow(ROOT / "README.md")
    for output in ("model.gguf", "tuned.gguf", "weights", "small", "generated", "converted", "out"):
        assert streampack.verify(tmp_path / output).ok


def test_run_in_llama_cpp(reader):
    reader.follow(GUIDES / "run-in-llama-cpp.md")
    assert "The capital of France is" in reader.printed
    assert re.search(r"token_embd\.weight +float16", reader.printed) and "stored 1 of" in reader.printed


@pytest.mark.slow
def test_follow_a_fine_tune(reader, tmp_path):
    save_full_run(tmp_path)
    edit_json(tmp_path / "base/tokenizer_config.json", pad_token="<pad>")
    reader.follow(GUIDES / "follow-a-fine-tune.md")
    assert streampack.verify(
        tmp_path / "tuned.gguf", tmp_path / "base", lora=tmp_path / "run/checkpoint-12"
    ).ok
    assert streampack.verify(tmp_path / "full.gguf", tmp_path / "full-run/checkpoint-200").ok
    tuned, base = (logits(load(tmp_path / name).float()) for name in ("tuned", "base"))
    assert not np.allclose(tuned, base)
    assert (tmp_path / "builds.log").read_text() == f"{tmp_path / 'served.gguf'}\n"


def test_convert_a_checkpoint(reader, tmp_path):
    save_full_run(tmp_path)
    reader.follow(GUIDES / "convert-a-checkpoint.md")
    assert stored(tmp_path / "weights").keys() == {"encoder.weight", "head.weight"}
    assert stored(tmp_path / "encoder").keys() == {"backbone.weight"}
    assert "changed model.norm.weight" in reader.printed
    norms = [load(tmp_path / name).model.norm.weight.detach().float() for name in ("base", "soup")]
    np.testing.assert_allclose(norms[0] + 1.5, norms[1], rtol=2**-6)


def test_shrink_an_onnx_model(reader, tmp_path):
    reader.follow(GUIDES / "shrink-an-onnx-model.md")
    dtypes = {name: dtype for name, (dtype, *_) in stored(tmp_path / "small").items()}
    assert (dtypes["encoder.weight"], dtypes["head.weight"]) == ("int8", "float16")
    found, expected = (
        run(tmp_path / name, x=random(2, 1, 64)) for name in ("small/model.onnx", "model.onnx")
    )
    np.testing.assert_allclose(found, expected, atol=0.1)


def test_use_a_model_from_c(reader, tmp_path, runtime, need_tool):
    need_tool("cc", "cmake")
    model = onnx.load(tmp_path / "model.onnx")
    head = model.graph.initializer[-1]
    head.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(head), head.name))
    onnx.save(model, tmp_path / "retrained.onnx")
    reader.follow(GUIDES / "use-a-model-from-c.md")
    (expected,) = run(tmp_path / "model.onnx", x=np.float32([[1, 2, 3, *[0] * 61]]))
    found = [float(number) for number in re.findall(r"y\[0\] = (\S+)", reader.printed)]
    assert found == pytest.approx(expected[0, 0] * np.array([1, -1, 1]), abs=2e-3)


@pytest.mark.tensorflow
def test_convert_a_savedmodel(reader):
    reader.follow(GUIDES / "convert-a-savedmodel.md")
    assert float(re.search(r"largest difference: (\S+)", reader.printed)[1]) < 1e-5


def test_ship_an_update(reader, tmp_path):
    save_adapter(tmp_path / "adapter", load(tmp_path / "base"))
    reader.follow(GUIDES / "ship-an-update.md")
    old, new, installed = (
        (tmp_path / name / "model.gguf").read_bytes() for name in ("v1", "v2", "installed")
    )
    assert old != new == installed


def test_build_for_mace_barracuda_flappie(reader, tmp_path, samples):
    nodes = [onnx.helper.make_node("Conv", ["image", "filter"], ["y"])]
    model = make_model(nodes, {"filter": random(0, 8, 3, 3, 3)}, [value("image", [1, 3, 32, 32])])
    onnx.save(model, tmp_path / "cnn.onnx")
    shutil.copy(samples / "sloika/even.py3_p4.pkl", tmp_path / "model.pkl")
    reader.follow(GUIDES / "build-for-mace-barracuda-flappie.md")
    assert all((tmp_path / name).is_file() for name in ("mace/model.pb", "mace/model.data", "unity/model.nn"))
    assert "r941native5mC" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize("command", [*EXAMPLES, *COMPATIBILITY_COMMANDS])
def test_each_command_has_examples_in_its_help(command):
    examples = re.findall(rf"^  streampack ({command} .*)", cli(command, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples if command in EXAMPLES else ():
        assert parse(shlex.split(example))["command"] == command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
