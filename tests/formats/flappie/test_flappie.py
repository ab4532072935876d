"""Sloika's pickles as a source, and Flappie's header."""

import re
from functools import partial

import numpy as np
import pytest
from sloika_models import Layer, flipflop, save, variable, with_variables
from support import cli, contents, random, stored
from toolchain import call

import streampack
from streampack import ConversionError, SourceError
from streampack.formats.flappie import hex_floats

ID = "r941native5mC"
FLAGS = {
    "": {},
    "scale": {"scale": True},
    "id": {"id": ID},
    "scale_id": {"scale": True, "id": ID},
    "parse_flipflop": {},
}


def test_every_sample_header_is_reproduced(samples, out):
    folder, count = samples / "sloika", 0
    for header in sorted(folder.glob("*.h.txt")):
        stem, _, kind = header.name.removesuffix(".h.txt").partition(".")
        if stem == "nonfinite" or kind == "parse_runlen":
            continue
        for source in (*folder.glob(f"{stem}.py*"), *folder.glob(f"{stem}_cuda*")):
            streampack.build(source, out, target="flappie", incremental=True, **FLAGS[kind])
            assert (out / "model.h").read_bytes() == header.read_bytes(), (source, kind)
            count += 1
    assert count == 32
    assert streampack.verify(out, source).ok


def test_the_command_prints_the_header_and_warns_of_odd_sizes(samples):
    folder = samples / "sloika"
    even = cli("flappie", "--id", ID, "--scale", folder / "even.py3_p4.pkl")
    assert (even.stdout, even.stderr) == ((folder / "even.scale_id.h.txt").read_text(), "")
    odd = cli("flappie", "--no-scale", folder / "odd.py2_p0.pkl")
    assert odd.stdout == (folder / "odd.h.txt").read_text()
    assert "multiple of 4: gruB1 (6), gruF2 (7)" in odd.stderr


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("version1.py3_p3.pkl", [], "version 2 or later, and this source has 1"),
        ("pretrained.pkl", [], "version 2 or later, and this source has none"),
        ("nonfinite.py3_p3.pkl", [], "no finite float"),
        ("even.py3_p4.pkl", ["--id", "a-b.c"], "not a C identifier"),
        ("even.py3_p4.pkl", ["--id", "9a"], "not a C identifier"),
    ],
)
def test_refusals_leave_no_partial_header(samples, out, name, flags, cause):
    result = cli("flappie", *flags, samples / "sloika" / name)
    assert (result.returncode, result.stdout, cause in result.stderr) == (2, "", True)
    assert cli("build", samples / "sloika" / name, "-o", out, "--target", "flappie", *flags).returncode == 2
    assert not list(out.glob("*.h"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layers: layers.pop(3), "it lacks '3.0.iW'"),
        (lambda layers: layers.append(layers[6]), "it also has '7.W'"),
        (lambda layers: setattr(layers[0], "W", variable(random(0, 8, 2, 5))), r"0\.W is \[8, 2, 5\]"),
        (lambda layers: setattr(layers[2], "sW", variable(random(0, 16, 8))), r"2\.sW is \[16, 8\]"),
        (lambda layers: delattr(layers[0], "stride"), "no stride"),
        (lambda layers: setattr(layers[6], "b", variable(np.full(40, 1e300))), "no finite float"),
    ],
)
def test_another_architecture(tmp_path, out, change, cause):
    root = flipflop(partial(random, 0), 8)
    change(root.sublayers)
    with pytest.raises(ConversionError, match=cause):
        streampack.build(save(tmp_path / "m.pkl", root), out, target="flappie")


@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, np.uint32), (np.float64, np.uint64)])
@pytest.mark.parametrize(("columns", "width"), [(1, 4), (7, 8), (12, 12), (42_000, 42_000)])
def test_numbers_are_spelled_as_python_spells_them(dtype, bits, columns, width):
    generator = np.random.default_rng(columns)
    patterns = generator.integers(0, np.iinfo(bits).max, 42_000, bits)
    # Shifts give subnormals, zeros, and every count of trailing zeros.
    down, up = (generator.integers(0, 8 * patterns.itemsize, len(patterns)).astype(bits) for _ in range(2))
    values = np.nan_to_num(np.where(patterns % 2, patterns >> down, patterns >> up << up).view(dtype))
    lines = (
        ", ".join(re.sub("0+p", "p", x.hex()) for x in row + [0.0] * (width - columns))
        for row in values.reshape(-1, columns).tolist()
    )
    parts = np.split(values, np.sort(generator.integers(0, len(values), 3)))
    assert b"".join(hex_floats.rows(parts, columns, width)).decode() == "\t" + ",\n\t".join(lines)


@pytest.mark.slow
def test_a_compiler_reads_the_same_numbers(tmp_path, out, need_tool):
    need_tool("cc")
    streampack.build(
        save(tmp_path / "m.pkl", flipflop(partial(random, 0), 300)), out, target="flappie", id="x"
    )
    (tmp_path / "util.h").write_text(
        "typedef struct { int nr, nrq, nc, stride; union { float *f; } data; } _Mat;\n"
        "typedef _Mat *flappie_matrix;\n"
    )
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "out/model.h"\n'
        "int main(void) { flappie_matrix m = gruF4_rnnrf_flipflop_x_sW;\n"
        'return !fwrite(m->data.f, 4, m->nc * m->stride, fopen("found", "wb")); }\n'
    )
    call("cc", "-std=c99", "-Wall", "-Werror", "main.c", cwd=tmp_path)
    call("./a.out", cwd=tmp_path)
    assert (tmp_path / "found").read_bytes() == random(0, 900, 300).tobytes()


def test_the_real_pickle_packs(samples, tmp_path, out):
    streampack.build(samples / "sloika" / "pretrained.pkl", out, target="safetensors")
    arrays, raw = stored(out), (samples / "sloika" / "pretrained.pkl").read_bytes()
    assert {"0.W", "0.b", "1.0.iW", "1.0.sW2", "2.sW"} <= arrays.keys()
    assert all(content in raw for _, _, content in arrays.values())
    assert sum(len(content) for _, _, content in arrays.values()) > 0.98 * len(raw)


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_and_layout(tmp_path, out, protocol):
    arrays = {
        "large": random(0, 700, 500),
        "fortran": np.asfortranarray(random(1, 300, 500)),
        "small": np.asfortranarray(random(2, 2, 3)).astype(">f8"),
        "swapped": random(3, 500).astype(">f4"),
        "bytes": np.arange(999).astype(np.uint8),
        "empty": random(4, 0, 3),
        "scalar": np.array(1.5, np.float32),
    }
    root = Layer(layers=[Layer(layer=with_variables(**arrays), stride=np.int64(3))])
    root.layers[0].parent = root
    streampack.build(save(tmp_path / "m.pkl", root, protocol), out, target="safetensors", max_memory="1M")
    assert stored(out) == contents(
        {f"0.0.{name}": x.astype(x.dtype.newbyteorder("=")) for name, x in arrays.items()}
    )
    assert b'{"0.stride":"3"}' in (out / "model.safetensors").read_bytes()[:99]


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    root = Layer(trap=Trap(), W=variable(random(0, 3)))
    assert [tensor.name for tensor in streampack.inspect(save(tmp_path / "m.pkl", root)).tensors] == ["W"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["odd.py2_p0.pkl", "odd.py3_p2.pkl", "odd.py3_p4.pkl"])
def test_damage_gives_only_our_errors(samples, tmp_path, out, name):
    content, generator = (samples / "sloika" / name).read_bytes(), np.random.default_rng(0)
    (tmp_path / "m.pkl").write_bytes(content[:-1])
    with pytest.raises(SourceError, match="truncated or damaged"):
        streampack.inspect(tmp_path / "m.pkl")
    refused = 0
    for _ in range(100):
        damaged = bytearray(content)
        damaged[generator.integers(len(content))] = generator.integers(256)
        (tmp_path / "m.pkl").write_bytes(damaged)
        try:
            streampack.build(tmp_path / "m.pkl", out, target="flappie")
        except streampack.StreampackError:
            refused += 1
    assert refused > 10
