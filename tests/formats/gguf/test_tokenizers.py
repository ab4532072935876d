"""llama.cpp must cut text into the tokens that the folder's own tokenizer gives."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from gguf_files import keys_of
from language_models import (
    TEXT,
    edit_json,
    random_model,
    save_byte_level,
    save_model,
    sentencepiece_model,
    write_json,
)

import streampack
from streampack.formats.gguf.translation.tokenizer.byte_level import PATTERNS

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(small_llama, tmp_path):
    return shutil.copytree(small_llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))


def converted(folder):
    streampack.build(folder, path := folder.with_name("m.gguf"))
    return path


def ids_from(llama_cpp, path, text):
    path.with_name("text").write_bytes(text.encode())
    return json.loads(
        llama_cpp(
            "tokenize", "-m", path, "-f", path.with_name("text"), "--ids", "--no-escape", "--log-disable"
        )
    )


def own_ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-2", {}),
        ("smollm", {"pattern": "digits", "adds_start": True}),
        ("llama-bpe", {"pattern": PATTERNS["llama-bpe"], "ignore_merges": True}),
        ("dbrx", {"pattern": PATTERNS["llama-bpe"], "adds_start": True}),
        ("qwen2", {"pattern": PATTERNS["qwen2"]}),
        ("tekken", {"pattern": PATTERNS["tekken"], "ignore_merges": True, "adds_start": True}),
        ("gpt-4o", {"pattern": PATTERNS["gpt-4o"]}),
    ],
)
def test_byte_level_bpe(folder, llama_cpp, name, settings):
    save_byte_level(folder, **settings)
    path, text = converted(folder), f"{TEXT}<|end|>a<tool> b"
    assert keys_of(path)["tokenizer.ggml.pre"] == name
    assert ids_from(llama_cpp, path, text) == own_ids(folder, text)


def test_the_pattern_of_qwen_is_the_one_in_transformers():
    described = json.loads(transformers.Qwen2Tokenizer().backend_tokenizer.to_str())
    assert described["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] == PATTERNS["qwen2"]


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_from_its_own_file(folder, llama_cpp, adds_space):
    (folder / "tokenizer.model").write_bytes(model := sentencepiece_model(add_dummy_prefix=adds_space))
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": {"700": {"content": "<|end|>"}}})
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXT + "\N{SNOWMAN}")
    assert ids_from(llama_cpp, converted(folder), TEXT + "\N{SNOWMAN}<|end|>") == [1, *expected, 700]


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
def test_sentencepiece_from_the_file_of_transformers(folder, llama_cpp, kind, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    tokenizer = getattr(transformers, kind).from_pretrained(tmp_path, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    text = TEXT + "\N{SNOWMAN} an unseen sentence, with the returned values"
    assert ids_from(llama_cpp, converted(folder), text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("repository", "model_type", "size", "files"),
    [
        ("openai-community/gpt2", "llama", 50257, ["tokenizer.json"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", 49152, ["tokenizer.json"]),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", 30522, ["tokenizer.json"]),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", 30522, ["vocab.txt"]),
    ],
)
def test_published_tokenizers(tmp_path, llama_cpp, download, repository, model_type, size, files):
    kind = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    random_model(model_type, kind, vocab_size=size).save_pretrained(folder := tmp_path / "model")
    for name in (*files, "tokenizer_config.json"):
        shutil.copyfile(download(repository, name), folder / name)
    expected = tokenizers.Tokenizer.from_file(str(download(repository, "tokenizer.json")))
    expected.no_padding()
    assert ids_from(llama_cpp, converted(folder), TEXT) == expected.encode(TEXT).ids


def test_special_tokens_and_the_chat_template(tmp_path):
    folder = save_model(tmp_path / "model", random_model("llama"))
    templates = [{"name": "default", "template": "old"}, {"name": "tool use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<tool>"}, chat_template=templates)
    keys = keys_of(converted(folder))
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("old", "tools")
    assert keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.eos_token_id"]] == "<tool>"
    assert keys["tokenizer.ggml.tokens"][-1] == "[PAD703]"
    (folder / "chat_template.jinja").write_bytes("\N{BYTE ORDER MARK}{{ é }}\r\n".encode())
    assert keys_of(converted(folder))["tokenizer.chat_template"] == "{{ é }}\n"


def test_further_endings_stop_an_answer(folder):
    save_byte_level(folder)
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 690, 1, 0]})
    (note,) = streampack.build(folder, path := folder.with_name("m.gguf")).notes
    assert [keys_of(path)[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 690, 1]
    assert "will not stop at '<pad>'" in note


@pytest.mark.parametrize(("kind", "start"), [("LlamaTokenizerFast", [1]), ("PreTrainedTokenizerFast", [])])
def test_the_settings_of_transformers_4_add_a_start_where_it_obeyed_them(folder, llama_cpp, kind, start):
    save_byte_level(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind, add_bos_token=True)
    assert ids_from(llama_cpp, converted(folder), "a") == start + own_ids(folder, "a")


def test_merging_that_llama_cpp_cannot_be_told_gets_a_warning(folder):
    save_byte_level(folder, PATTERNS["gpt-4o"], ignore_merges=True)
    assert "ignore_merges" in streampack.build(folder, folder.with_name("m.gguf")).notes[0]


def with_pattern(folder):
    save_byte_level(folder, r"\w+|\W")


def with_lower_case(folder):
    save_byte_level(folder)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})


def with_too_many_tokens(folder):
    save_byte_level(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"more": 5000}})


def with_case(folder):
    (folder / "vocab.txt").write_text("[CLS]\n[SEP]\nA\n")
    write_json(folder / "tokenizer_config.json", {"do_lower_case": False})


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder: None, "has no tokenizer.json"),
        (with_pattern, r"pre-tokenizer is not known: .*w\+.* knows gpt-2"),
        (with_lower_case, "normalizer Lowercase"),
        (with_too_many_tokens, "of another model"),
        (with_case, "drops case"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": '), "not valid JSON"),
        (lambda folder: write_json(folder / "tokenizer.json", {"model": []}), "do not have the form"),
        (lambda folder: write_json(folder / "tokenizer.json", {"model": {"type": "Unigram"}}), "is Unigram"),
        (lambda folder: (folder / "tokenizer.model").write_text("IQ== 0\n"), "no SentencePiece model"),
        (
            lambda folder: (folder / "tokenizer.model").write_bytes(
                sentencepiece_model(model_type="unigram")
            ),
            "is BPE",
        ),
        (
            lambda folder: (folder / "tokenizer.model").write_bytes(sentencepiece_model(byte_fallback=False)),
            "to bytes",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(folder, prepare, message):
    prepare(folder)
    with pytest.raises(streampack.StreampackError, match=message):
        converted(folder)
