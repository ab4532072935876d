"""Building a GGUF: its one file, its options, and rebuilding it."""

import shutil
import threading

import gguf
import pytest
from gguf_files import keys_of, tensors_of, types_of
from language_models import edit_json, write_json
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import cli, flip_byte

import streampack
from streampack.engine import resume
from streampack.pack import manifest as manifests


@pytest.fixture
def source(small_llama, tmp_path):
    return shutil.copytree(small_llama, tmp_path / "model")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "my model.gguf"


def visible(path):
    return sorted(found.name for found in path.parent.iterdir() if not found.name.startswith("."))


def retrain(source, layer):
    weights = load_file(source / "model.safetensors")
    save_file(
        {name: w * 2 if f"layers.{layer}." in name else w for name, w in weights.items()},
        source / "model.safetensors",
    )


def test_the_output_is_that_one_file_and_every_command_takes_it(source, path):
    result = cli("build", source, "-o", path, "--dtype", "Q4_K_M", "--incremental")
    assert f"{path}: stored 20 of 20 tensors" in result.stdout and "they get q5_0, q8_0" in result.stderr
    assert visible(path) == [path.name] and path.is_file()
    assert "is up to date" in cli("build", source, "-o", path, "--dtype", "q4_k_m", "--incremental").stdout
    assert cli("verify", path, "--source", source).returncode == 0
    assert "q6_k" in cli("inspect", path).stdout
    before = path.read_bytes()
    assert streampack.compact(path).files_written == [] and path.read_bytes() == before
    assert (
        streampack.open(path)["token_embd.weight"].tobytes()
        == tensors_of(path)["token_embd.weight"].data.tobytes()
    )
    flip_byte(path, len(before) - 100)
    assert not streampack.verify(path).ok
    streampack.build(source, path, dtype="q4_k_m", incremental=True)
    assert path.read_bytes() == before


def test_a_folder_stays_a_folder(source, tmp_path):
    assert streampack.build(source, tmp_path / "implied", dtype="q8_0").data_file == "model.gguf"
    assert streampack.build(source, tmp_path / "by a rule", rule="*q_proj*=q8_0").data_file == "model.gguf"
    (tmp_path / "folder.gguf").mkdir()
    streampack.build(source, tmp_path / "folder.gguf", target="gguf")
    assert (tmp_path / "folder.gguf/model.gguf").is_file()
    for name in ("other.gguf", "model.safetensors"):
        assert "is a folder, although" in streampack.build(source, tmp_path / name, target="pack").notes[0]
    with pytest.raises(streampack.UsageError, match="q4_k_m is for --target gguf"):
        streampack.build(source, tmp_path / "c", target="c", dtype="q4_k_m")


def test_files_of_others_are_left_alone(source, path):
    path.parent.mkdir()
    path.write_bytes(b"mine")

    def progress(done, due):
        assert not list(path.parent.glob(".*/.streampack-tmp-*")), "the writing has begun"

    with pytest.raises(streampack.OutputError, match="did not write it"):
        streampack.build(source, path, progress=progress)
    path.rename(neighbour := path.with_name("neighbour.gguf"))
    streampack.build(source, path, max_shard_size="1M")
    assert visible(path) == ["my model-00001-of-00002.gguf", "my model-00002-of-00002.gguf", neighbour.name]
    streampack.build(source, path)
    assert visible(path) == [path.name, neighbour.name]
    with pytest.raises(streampack.OutputError, match="source file"):
        streampack.build(path, path, dtype="q8_0")

    # A manifest may name no other file outside its folder.
    manifest = manifests.load(manifest_path := manifests.find(path))
    manifest.files.add(name="../neighbour.gguf")
    manifest_path.unlink()
    manifests.write(manifest_path, manifest)
    streampack.build(source, path, dtype="f16")
    assert neighbour.read_bytes() == b"mine"


def test_a_gguf_does_not_stand_in_for_the_weights_of_its_folder(source, path):
    for _ in range(2):
        assert streampack.build(source, source / "old.gguf").notes == []
    (source / "old.gguf").unlink()
    assert streampack.build(source, source / "old.gguf").notes[0].startswith("restored 'old.gguf'")
    (source / "model.safetensors").unlink()
    with pytest.raises(streampack.SourceError, match=r"not its weights; to read 'old\.gguf', name"):
        streampack.build(source, path)


def test_a_decoder_of_embeddings_keeps_its_pooling(source, path):
    write_json(
        source / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    )
    (source / "1_Pooling").mkdir()
    write_json(source / "1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    streampack.build(source, path)
    assert keys_of(path)["llama.pooling_type"] == gguf.PoolingType.LAST


def test_a_changed_layer_is_all_that_is_quantized_again(source, path, tmp_path):
    streampack.build(source, path, dtype="q4_k_m")
    retrain(source, 1)
    report = streampack.build(source, path, dtype="q4_k_m", incremental=True)
    assert (report.converted, report.files_written[0], report.data_file) == (9, path.name, path.name)
    streampack.build(source, tmp_path / "clean.gguf", dtype="q4_k_m", jobs=3, max_memory="1M", no_mmap=True)
    assert path.read_bytes() == (tmp_path / "clean.gguf").read_bytes()


def test_a_new_chat_template_or_config_converts_nothing(source, path):
    streampack.build(source, path, dtype="q8_0")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert "metadata differs" in streampack.verify(path, source).problems[0]
    assert streampack.build(source, path, dtype="q8_0", incremental=True).converted == 0
    edit_json(source / "config.json", max_position_embeddings=99)
    assert streampack.build(source, path, dtype="q8_0", incremental=True).converted == 0
    assert (keys_of(path)["tokenizer.chat_template"], keys_of(path)["llama.context_length"]) == (
        "{{ messages }}",
        99,
    )


def test_an_interrupted_build_goes_on(source, path, tmp_path, monkeypatch):
    def progress(done, due):
        if list(path.parent.glob(".*/.streampack-tmp-*")) and done > 0.8 * due:
            raise KeyboardInterrupt

    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, path, dtype="q4_k_m", max_memory="1M", progress=progress)
    assert visible(path) == []
    assert streampack.build(source, path, dtype="q4_k_m").converted < 20
    streampack.build(source, tmp_path / "clean.gguf", dtype="q4_k_m")
    assert path.read_bytes() == (tmp_path / "clean.gguf").read_bytes()


def test_watching_follows_the_weights_and_the_tokenizer(source, path, tmp_path):
    timer = threading.Timer(60, (stop := threading.Event()).set)
    timer.start()
    command = f'echo "$STREAMPACK_OUTPUT,$STREAMPACK_DATA_FILE" > "{tmp_path}/said"'
    reports = streampack.watch(source, path, dtype="q8_0", quiet_period=0.05, stop=stop, exec=command)
    try:
        assert next(reports).converted == 20
        retrain(source, 0)
        assert next(reports).converted == 9
        (source / "chat_template.jinja").write_text("new")
        assert next(reports).converted == 0 and keys_of(path)["tokenizer.chat_template"] == "new"
        assert (tmp_path / "said").read_text() == f"{path},{path}\n"
    finally:
        reports.close()
        timer.cancel()


def test_a_rule_takes_either_name(source, path):
    rules = [
        "model.layers.0.self_attn.q_proj.weight=q6_k",
        "blk.1.attn_[qk].*=fp16",
        "token_embd.*=keep",
        "*norm*=q8_0",
    ]
    report = streampack.build(source, path, dtype="q4_0", rule=rules)
    types = [
        types_of(path)[f"{name}.weight"]
        for name in ("blk.0.attn_q", "blk.1.attn_k", "token_embd", "blk.0.attn_k")
    ]
    assert types == ["q6_k", "f16", "bf16", "q4_0"]
    assert "'*norm*' matches only" in report.notes[0]
    with pytest.raises(streampack.UsageError, match="matches no tensor"):
        streampack.build(source, path, rule="nothing=q8_0")
    with pytest.raises(streampack.UsageError, match="'q4_k_m' is not one of"):
        streampack.build(source, path, rule="*=q4_k_m")


def test_the_report_has_each_error(source, path, tmp_path):
    report = streampack.build(source, path, dtype="q4_0", report=tmp_path / "report.html")
    errors = {tensor.name: tensor.relative_error for tensor in report.statistics.tensors}
    assert 0.07 < errors["blk.0.attn_q.weight"] < 0.09 and errors["output_norm.weight"] == 0
    assert "q4_0" in (tmp_path / "report.html").read_text()


def test_metadata(source, path, out):
    pairs = [
        "general.name=a=b",
        "llama.context_length=77",
        "tokenizer.ggml.add_bos_token=True",
        "new=float:0.5",
    ]
    streampack.build(source, path, metadata=pairs)
    assert [keys_of(path)[pair.split("=")[0]] for pair in pairs] == ["a=b", 77, True, 0.5]
    for pair in (
        "llama.context_length=many",
        "llama.context_length=-1",
        "tokenizer.ggml.tokens=a",
        "general.alignment=8",
        "=a",
    ):
        with pytest.raises(streampack.UsageError, match="--metadata"):
            streampack.build(source, path, metadata=pair)
    assert "changes how it cuts" in streampack.build(source, path, metadata="general.name=my phi3").notes[0]
    streampack.build(source, out, target="safetensors", metadata={"by": "me"})
    with safe_open(out / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "by": "me"}


@pytest.mark.slow
def test_smollm2_answers_in_llama_cpp(download, llama_cpp, path, remove_large_files):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", name).parent
    streampack.build(folder, path, dtype="q4_k_m")
    question = "What is the capital of France?"
    assert "Paris" in llama_cpp(
        "completion", "-m", path, "-p", question, "-cnv", "-st", "--temp", 0, "-n", 16, "-c", 256, "-t", 1
    )
