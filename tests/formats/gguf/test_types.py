"""Block types and mixtures, against gguf-py and llama-quantize."""

import gguf
import numpy as np
import pytest
from gguf_files import keys_of, tensors_of, types_of, values_of, write_gguf, write_imatrix
from support import random

import streampack
from streampack.formats.gguf import MIXTURES, TYPES

NAME = "blk.0.ffn_up.weight"


def llama_keys(layers=1, key_heads=4, experts=0):
    def prepare(writer):
        writer.add_block_count(layers)
        writer.add_context_length(64)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(4)
        writer.add_head_count_kv(key_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)

    return prepare


def stored_as(kind, source, out, **options):
    streampack.build(source, out, rule=f"*={kind}", **options)
    return values_of(tensors_of(out)[NAME])


@pytest.mark.parametrize("kind", TYPES)
def test_gguf_py_decodes_our_blocks_to_the_values_that_we_do(tmp_path, out, kind):
    values = random(0, 600, 512) * np.float32(0.05)
    values[1], values[2], values[3, ::9] = 0, 0.25, 3
    found = stored_as(kind, write_gguf(tmp_path / "in.gguf", {NAME: values}), tmp_path / "q.gguf")
    assert types_of(tmp_path / "q.gguf") == {NAME: kind}
    assert np.linalg.norm(found - values) < 0.31 * np.linalg.norm(values) and not found[1].any()
    np.testing.assert_allclose(found[2], 0.25, rtol=0.002)
    report = streampack.build(tmp_path / "q.gguf", out, target="safetensors")
    assert "dequantized" in report.notes[0]
    np.testing.assert_array_equal(streampack.open(out)[NAME], found, strict=True)


@pytest.mark.parametrize("kind", TYPES)
def test_any_bytes_are_decoded_as_gguf_py_does(tmp_path, out, kind):
    code = gguf.GGMLQuantizationType[kind.upper()]
    blocks = np.random.default_rng(0).integers(0, 256, (40, 3 * gguf.GGML_QUANT_SIZES[code][1]), np.uint8)
    streampack.build(write_gguf(tmp_path / "in.gguf", {NAME: (blocks, code)}), out, target="pack")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(streampack.open(out)[NAME], gguf.dequantize(blocks, code))


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_the_error_is_at_most_that_of_llama_quantize(tmp_path, llama_cpp, kind, weighted):
    generator = np.random.default_rng(0)
    values = (generator.standard_t(6, (256, 1024)) * generator.lognormal(-3, 0.3, 1024)).astype(np.float32)
    source = write_gguf(tmp_path / "in.gguf", {NAME: values}, llama_keys(), "llama")
    importance = generator.lognormal(0, 1.5, 1024) if weighted else np.ones(1024)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {NAME: importance}) if weighted else None
    llama_cpp(
        "quantize",
        "--pure",
        *(["--imatrix", imatrix] if weighted else []),
        source,
        tmp_path / "theirs",
        kind,
        1,
    )
    theirs, ours = (
        values_of(tensors_of(tmp_path / "theirs")[NAME]),
        stored_as(kind, source, tmp_path / "q.gguf", imatrix=imatrix),
    )
    assert (importance * (ours - values) ** 2).sum() <= (importance * (theirs - values) ** 2).sum()


SHAPES = {
    "plain": {},
    "tied, with shared keys and odd rows": {"is_tied": True, "key_heads": 1, "row": 288},
    "eight experts": {"experts": 8, "layers": 9},
    "70B": {"layers": 80, "key_heads": 2, "weighted": True},
    "falcon": {"architecture": "falcon", "values": "attn_qkv"},
}


def skeleton(
    path, layers=17, key_heads=4, experts=0, row=256, is_tied=False, values="attn_v", architecture="llama"
):
    matrix, down = random(0, 2, row), "ffn_down_exps" if experts else "ffn_down"
    names = ["token_embd", *([] if is_tied else ["output"])]
    names += [f"blk.{n}.{part}" for n in range(layers) for part in (values, "attn_k", "attn_output", down)]
    tensors = {f"{name}.weight": matrix for name in names} | {
        "blk.0.ffn_gate_inp.weight": matrix,
        "a_norm.weight": matrix,
    }

    def prepare(writer):
        llama_keys(layers, key_heads, experts)(writer)
        writer.add_layer_norm_eps(1e-5)

    return write_gguf(path, tensors, prepare, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixture_has_the_types_of_llama_quantize(tmp_path, llama_cpp, shape):
    settings = dict(SHAPES[shape])
    weighted = settings.pop("weighted", False)
    source = skeleton(tmp_path / "in.gguf", **settings)
    imatrix = (
        write_imatrix(tmp_path / "imatrix.gguf", dict.fromkeys(types_of(source), np.ones(256)))
        if weighted
        else None
    )
    for mixture in (*TYPES, *MIXTURES):
        llama_cpp(
            "quantize", *(["--imatrix", imatrix] if weighted else []), source, tmp_path / "theirs", mixture, 1
        )
        streampack.build(source, ours := tmp_path / "ours.gguf", dtype=mixture.upper(), imatrix=imatrix)
        assert types_of(ours) == types_of(tmp_path / "theirs"), mixture
        assert keys_of(ours)["general.file_type"] == keys_of(tmp_path / "theirs")["general.file_type"]


def test_each_expert_has_its_own_importance_and_both_forms_of_file_agree(tmp_path):
    name, values = "blk.0.ffn_up_exps.weight", random(0, 3, 400, 768)
    importance = np.float32([np.arange(768) % 3 == expert for expert in range(3)])
    source = write_gguf(tmp_path / "in.gguf", {name: values})
    new = write_imatrix(tmp_path / "imatrix.gguf", {name: importance})
    old = tmp_path / "imatrix.dat"
    old.write_bytes(
        b"".join([np.int32([1, len(name)]), name.encode(), np.int32([1, importance.size]), importance])
    )
    for imatrix in (new, old):
        streampack.build(source, tmp_path / f"{imatrix.suffix[1:]}.gguf", dtype="q2_k", imatrix=imatrix)
    assert (tmp_path / "gguf.gguf").read_bytes() == (tmp_path / "dat.gguf").read_bytes()
    errors = (values_of(tensors_of(tmp_path / "dat.gguf")[name]) - values) ** 2
    for expert in range(3):
        by_column = errors[expert].reshape(-1, 3).mean(axis=0)
        assert by_column[expert] < 0.6 * np.delete(by_column, expert).min()
    assert streampack.verify(tmp_path / "dat.gguf", source, imatrix=old).ok
    assert not streampack.verify(tmp_path / "dat.gguf", source).ok

    write_imatrix(new, {name: 1 - importance})
    assert (
        streampack.build(
            source, tmp_path / "gguf.gguf", dtype="q2_k", imatrix=new, incremental=True
        ).converted
        == 1
    )


@pytest.mark.parametrize(
    ("importances", "message"),
    [
        ({NAME: np.ones(100)}, "has 100 numbers"),
        ({"other": np.ones(256)}, "for none"),
        ({NAME: -np.ones(256)}, "negative"),
    ],
)
def test_an_importance_matrix_that_does_not_fit(tmp_path, importances, message):
    source = write_gguf(tmp_path / "in.gguf", {NAME: random(0, 4, 256)})
    with pytest.raises(streampack.StreampackError, match=message):
        streampack.build(
            source, tmp_path / "q.gguf", dtype="q4_k", imatrix=write_imatrix(tmp_path / "i", importances)
        )


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e5])
def test_a_value_that_blocks_cannot_hold_is_an_error(tmp_path, each_kind_of_kernels, value):
    (values := random(0, 4, 256))[3, 200] = value
    with pytest.raises(streampack.ConversionError, match=f"{NAME}.* q4_k cannot hold"):
        streampack.build(
            write_gguf(tmp_path / "in.gguf", {NAME: values}), tmp_path / "q.gguf", dtype="q4_k_m"
        )
