"""Small random language models and tokenizers, as transformers saves them."""

import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

ROOT = Path(__file__).resolve().parents[2]
TEXT = (
    "The quick brown fox isn't here; I'LL see   why.\n\n\tdef f(x_1):  return x_1**2 + 1234567 # ok\r\n"
    "Café naïve Ångström 你好，世界 こんにちは 🙂🚀 3.14159  and CamelCaseWords/paths/too    "  # noqa: RUF001
)
VOCABULARY = 704
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def corpus():
    return [*(ROOT / "tests/helpers/language_models.py").read_text().splitlines(), *[TEXT] * 5]


@cache
def _trained(pattern):
    """`pattern` is a regular expression, "digits", or None for GPT-2's own."""
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern in (None, "digits"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Training without splitting gives merges across every border, so a wrong way of splitting shows.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=690,
        max_token_length=5,
        special_tokens=["<pad>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    if pattern == "digits":
        plain = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain])
    elif pattern:
        plain = pre_tokenizers.Sequence([pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), plain])
    tokenizer.pre_tokenizer = plain
    tokenizer.add_tokens(["<tool>"])
    return tokenizer.to_str()


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def save_byte_level(folder, pattern=None, ignore_merges=False, adds_start=False):
    tokenizer = tokenizers.Tokenizer.from_str(_trained(pattern))
    tokenizer.model.ignore_merges = ignore_merges
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
    }
    write_json(folder / "tokenizer_config.json", settings)


@cache
def sentencepiece_model(**settings):
    model = io.BytesIO()
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        vocab_size=690,
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **usual | settings,
    )
    return model.getvalue()


def save_wordpiece(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=600, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))


def random_model(model_type, kind=transformers.AutoModelForCausalLM, **settings):
    """Its norms and biases are random too, or a mix-up among them would not show."""
    torch.manual_seed(0)
    sizes = {} if model_type in ("gpt2", "gemma3") else SIZES
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 1 / weight.shape[-1] ** 0.5)
    return model


def save_model(folder, model, **options):
    model.save_pretrained(folder, **options)
    save_byte_level(folder)
    return folder


def load(folder, kind=transformers.AutoModelForCausalLM, **options):
    """Fails unless the folder has just the tensors that the model needs."""
    model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 43)[None]).logits.float()


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
