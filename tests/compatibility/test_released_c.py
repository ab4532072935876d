"""Programs and template folders that were written for a release's generated C.

A release's c.tar.xz has its templates and its test program.
"""

import json
import shutil
from operator import attrgetter

import pytest
import releases
from toolchain import C99, WARNINGS, call, compile_program, running

import streampack

pytestmark = pytest.mark.parametrize("release", releases.RELEASES, ids=attrgetter("name"))


@pytest.fixture
def released(release, tmp_path, need_tool):
    need_tool("cc")
    for archive in ("sources", "outputs", "c"):
        release.unpack(archive, tmp_path)
    return tmp_path


def dump(released, folder, sources=None):
    """What the release's program prints, when it is compiled with the C files in this folder."""
    program = next(released.glob("c/**/dump.c"))
    sources = folder.glob("*.c") if sources is None else sources
    call(*C99, *WARNINGS, "-I", folder, program, *sources, "-o", released / "dump")
    return json.loads(call(released / "dump", folder))


@pytest.mark.parametrize("name", ["c", "c-two-commits", "c-weights-of-mace", "c-array-int8"])
def test_a_program_sees_what_it_saw(release, released, name):
    case, out = release.cases[name], released / "outputs" / name
    before, old_program = dump(released, out), shutil.copy(released / "dump", released / "old")
    streampack.build(released / "sources" / case["source"], out, incremental=True, **case["options"])
    assert json.loads(call(old_program, out)) == before
    after = dump(released, out)
    if "embed" in case["options"]:
        # The graph names the shards, which are named after their text.
        assert len(after.pop("graph")) == len(before.pop("graph"))
    assert after == before


def test_a_new_program_opens_a_released_folder(release, released, out):
    case = release.cases["c-two-commits"]
    streampack.build(released / "sources" / case["source"], out, **case["options"])
    program = compile_program("latest.c", out)
    with running(program, out) as new, running(program, released / "outputs/c-two-commits") as old:
        assert new()[:4] == old()[:4] and new()[:2] == ["0", "0"]


def test_a_switch_over_the_statuses_stays_complete(release, released, out):
    streampack.build(released / "sources/inline.onnx", out)
    names = ["OK", *(f"ERROR_{name}" for name in ("IO", "TRUNCATED", "WRONG_FILE", "NOT_FOUND", "ARGUMENT"))]
    cases = "".join(f"case MODEL_{name}: " for name in names)
    (released / "switch.c").write_text(
        '#include "model.h"\n'
        "int main(void) { model_pack pack = {NULL};\n"
        f"switch (model_open(&pack, NULL)) {{ {cases} break; }}\n"
        "return sizeof pack != sizeof(void *); }\n"
    )
    call(compile_program(released / "switch.c", out))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "embed"),
    [
        ("*", "none"),
        ("*", "incbin"),
        ("model.c.*", "array"),
        ("model.h.*", "none"),
        ("_mapping.*", "none"),
        ("_embedded.*", "incbin"),
        ("[ot]*", "none"),
        ("model.mk.*", "none"),
    ],
)
def test_copies_of_the_released_templates(release, released, out, need_tool, names, embed):
    need_tool("make")
    (templates := released / "mine").mkdir()
    for path in released.glob(f"c/templates/c/{names}"):
        (templates / path.name).write_text("{# edited #}\n" + path.read_text())
    source = released / "sources/inline.onnx"
    streampack.build(source, out, templates=templates, embed=embed)
    call("make", "-f", "model.mk", cwd=out)
    found, expected = dump(released, out, [out / "libmodel.a"]), dump(released, released / "outputs/c")
    assert found["tensors"] == expected["tensors"]
    assert embed != "none" or found == expected
