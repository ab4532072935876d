import re
import shutil

import pytest
from support import ROOT, cli, contents, files, layers, mlp, save_model
from toolchain import read_from_c, tensors_in
from watcher import Watching

import streampack
from streampack.formats.c import TEMPLATE_FOLDER, template_files

HEADER = '/* ours */\n{% include "default/model.h.j2" %}\n{% include "_extra.j2" %}\n'


@pytest.fixture
def templates(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.h.j2").write_text(HEADER)
    (tmp_path / "mine/_extra.j2").write_text("#define {{ TAG }}_COUNT {{ tensors | length }}\n")
    return tmp_path / "mine"


def build(tmp_path, out, count=2, **options):
    return streampack.build(
        save_model(tmp_path / "m.onnx", mlp(layers(count))), out, incremental=True, **options
    )


def test_an_override_replaces_one_file_and_survives_compact(tmp_path, out, templates):
    build(tmp_path, out, 3)
    default = (out / "model.h").read_text()
    assert build(tmp_path, out, 3, templates=templates).files_written == ["model.h", "model.manifest"]
    build(tmp_path, out, 2, templates=templates)
    shutil.rmtree(templates)
    assert streampack.compact(out).bytes_freed > 0
    assert (out / "model.h").read_text() == f"/* ours */\n{default}#define MODEL_COUNT 2\n"


def test_a_template_from_a_windows_editor(tmp_path, out, templates):
    build(tmp_path, out, templates=templates)
    before = files(out)
    (templates / "model.h.j2").write_bytes(HEADER.replace("\n", "\r\n").encode("utf-8-sig"))
    (templates / ".#model.h.j2").symlink_to("an editor's lock")
    (templates / "README").touch()
    build(tmp_path, out, templates=templates)
    assert files(out) == before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.c.j2", b"\n\n{% for %}", "model.c.j2, line 3"),
        ("_extra.j2", b"\n{{ tensrs }}", "_extra.j2, line 2: 'tensrs' is undefined"),
        ("op.c.j2", b"{{ 1 // 0 }}", "op.c.j2, line 1"),
        ("model.mk.j2", b"{{ tag.__class__.__mro__ }}", "model.mk.j2, line 1: .*unsafe"),
        ("modle.c.j2", b"", "did you mean 'model.c.j2'"),
        ("Model.c.J2", b"", "did you mean 'model.c.j2'"),
        ("model.c.j2", "x".encode("utf-16"), "save it as UTF-8"),
        ("tensor.c.j2", b"no bytes", "must print {{ rows }} once"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_fault_names_its_file_and_leaves_the_output(tmp_path, out, templates, name, content, cause):
    build(tmp_path, out)
    before = files(out)
    (templates / name).write_bytes(content)
    with pytest.raises(streampack.UsageError, match=cause):
        build(tmp_path, out, 3, templates=templates, embed="array")
    assert files(out) == before


def test_a_missing_or_empty_folder_is_an_error(tmp_path, out):
    for folder, cause in ((tmp_path / "none", "is not a folder"), (tmp_path, "holds none of")):
        with pytest.raises(streampack.UsageError, match=cause):
            build(tmp_path, out, templates=folder)


def test_the_documented_variables_exist(tmp_path, out, templates):
    table = re.findall(
        r"^\| (all|`\S+\.j2`.*?) \| (`.*?) \|", (ROOT / "docs/templates.md").read_text(), re.MULTILINE
    )
    assert len(table) > 10
    tests = {"model.c.j2": "", "tensor.c.j2": "", "op.c.j2": ""}
    for where, variables in table:
        for name in tests if where == "all" else [re.search("`(.*?)`", where)[1]]:
            tests[name] += "".join(
                f"{{% set _ = {variable} | string %}}" for variable in re.findall("`(.*?)`", variables)
            )
    for name, test in tests.items():
        (templates / name).write_text(f'{test}{{% include "default/{name}" %}}')
    (templates / "tensor.c.j2").write_text(
        (templates / "tensor.c.j2")
        .read_text()
        .replace("data_file |", "size |")
        .replace("mark_offset |", "size |")
    )
    assert build(tmp_path, out, templates=templates, embed="array").stale


def test_the_folder_is_relative_to_the_config_file_and_watched(tmp_path, templates):
    save_model(tmp_path / "m.onnx", mlp(layers(2)))
    (tmp_path / "streampack.toml").write_text('source = "m.onnx"\ntemplates = "mine"')
    assert cli("build", "--config", tmp_path / "streampack.toml", cwd="/").returncode == 0
    with Watching(cwd=tmp_path) as watcher:
        assert not watcher.report()["stale"]
        (templates / "_extra.j2").write_text("/* edited */\n")
        watcher.report()
    assert (tmp_path / "streampack-out/model.h").read_text().endswith("/* edited */\n")


def test_copies_of_the_built_in_templates_change_no_answer(tmp_path, out, need_tool):
    need_tool("cc")
    build(tmp_path, out)
    expected = read_from_c(out)
    for path in template_files():
        shutil.copy(path, tmp_path)
    for stable_names in (False, True):
        build(tmp_path, out, templates=tmp_path, stable_names=stable_names)
        assert (out / "model_index.c").exists()
        assert read_from_c(out) == expected


def test_an_override_of_the_first_layout_cannot_have_stable_names(tmp_path, out, templates):
    (templates / "model.c.j2").write_text('{% include "default/model.c.j2" %}')
    build(tmp_path, out, templates=templates)
    assert not (out / "model_index.c").exists()
    with pytest.raises(streampack.UsageError, match=r"model\.c\.j2 in .* lacks \{# layout 2 #\}"):
        build(tmp_path, out, templates=templates, stable_names=True)


@pytest.mark.parametrize("name", ["model.c.j2", "model_ort.h.j2", "names.c.j2"])
def test_templates_of_both_layouts_are_refused(tmp_path, out, templates, name):
    shutil.copy(TEMPLATE_FOLDER / name, templates)
    (templates / "model.mk.j2").write_text("SOURCES = {{ sources | join(' ') }}\n")
    with pytest.raises(streampack.UsageError, match=rf"{name} in .* layout 2, but model\.mk\.j2 lacks"):
        build(tmp_path, out, templates=templates)


def test_an_include_of_the_users_may_have_the_name_of_a_later_built_in_one(
    tmp_path, out, templates, need_tool
):
    need_tool("cc")
    (templates / "_extra.j2").rename(templates / "_binding.j2")
    (templates / "model.h.j2").write_text(HEADER.replace("_extra", "_binding"))
    build(tmp_path, out, templates=templates)
    assert (out / "model.h").read_text().endswith("#define MODEL_COUNT 2\n")
    assert tensors_in(read_from_c(out)) == contents(layers(2))
