"""Several models in one streampack.toml."""

import json

import numpy as np
import pytest
from support import cast, cli, contents, layers, random, save, stored
from watcher import Watching

SETTINGS = """\
dtype = "f16"
target = "pack"
Max-Memory = "32M"
incremental = true

[models.small]
source = "small.safetensors"
max_memory = "8M"

[models."large-1.5"]
source = "large.safetensors"
output = "built"
dtype = "keep"
"""


@pytest.fixture
def project(tmp_path):
    save(tmp_path / "small.safetensors", layers(1))
    save(tmp_path / "large.safetensors", layers(3))
    (tmp_path / "streampack.toml").write_bytes(("\ufeff" + SETTINGS.replace("\n", "\r\n")).encode())
    return tmp_path


def results(finished):
    return [json.loads(line) for line in finished.stdout.splitlines()]


def test_each_model_has_the_defaults_under_its_own_keys_and_the_flags(project):
    finished = cli("build", "--json", "--config", project / "streampack.toml")
    assert [(line["model"], line["tensors"]) for line in results(finished)] == [
        ("small", 1),
        ("large-1.5", 3),
    ]
    assert stored(project / "streampack-out/small") == cast(layers(1), np.float16)
    assert stored(project / "built") == contents(layers(3))
    assert cli("build", cwd=project).stdout.count("is up to date") == 2
    assert cli("build", "--model", "large-1.5", "--dtype", "f16", "-o", "other", cwd=project).returncode == 0
    assert stored(project / "other") == cast(layers(3), np.float16)


def test_check_finds_one_stale_model(project):
    cli("build", "--model", "small", cwd=project)
    finished = cli("build", "--check", "--json", cwd=project)
    assert (finished.returncode, [line["stale"] for line in results(finished)]) == (1, [False, True])
    assert cli("build", "--check", "--model", "small", cwd=project).returncode == 0


def test_a_failure_hides_no_other_model(project):
    (project / "small.safetensors").unlink()
    finished = cli("build", "--json", "--quiet", cwd=project)
    failed, built = results(finished)
    assert (finished.returncode, list(failed), built["tensors"]) == (2, ["model", "error"], 3)
    assert finished.stderr == f"streampack: error: small: {failed['error']}\n"
    assert stored(project / "built") == contents(layers(3))


TWO = '[models.a]\nsource = "m"\n{}\n[models.b]\nsource = "m"\n{}\n'


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ('output = "o"\n' + TWO.format("", ""), [], "'a' and 'b' have the same output"),
        (
            TWO.format('output = "o"', 'output = "link/"'),
            ["--model", "a"],
            "'a' and 'b' have the same output",
        ),
        (TWO.format("", ""), ["-o", "o"], "have the same output"),
        (TWO.format("", ""), ["--report", "r.html"], "have the same report"),
        (TWO.format("", ""), ["--depfile", "d"], "have the same depfile"),
        (TWO.format("", 'dtpye = "f16"'), [], "[models.b]: unknown key 'dtpye'; did you mean 'dtype'?"),
        (TWO.format("", 'dtype = "f17"'), [], "[models.b]: dtype: 'f17' is not one of"),
        (TWO.format("watch = true", ""), [], "stands at the top"),
        (TWO.format("", "[models.c]"), [], "[models.c] does not set 'source'"),
        (TWO.format("", ""), ["--model", "c"], "has no such model; it has 'a', 'b'"),
        ('source = "m"', ["--model", "a"], "has no [models.NAME] tables"),
        ('[[models]]\nsource = "m"', [], "expected a table [models.NAME]"),
        ('[models.v1.5]\nsource = "m"', [], "put quotes around"),
        ('[models."../up"]\nsource = "m"', [], "cannot name a model"),
    ],
)
def test_a_bad_file_builds_nothing(tmp_path, text, flags, cause):
    save(tmp_path / "m", layers(1))
    (tmp_path / "link").symlink_to("o")
    (tmp_path / "streampack.toml").write_text(text)
    finished = cli("build", *flags, cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert cause in finished.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "m", "streampack.toml"]


def next_build(watching, model):
    while not ((report := watching.report())["model"] == model and report.get("stale")):
        pass
    return report


def test_watching_follows_each_source_and_the_list_of_models(project):
    (project / "small.safetensors").write_bytes(b"no model")
    with Watching("--quiet-period", 0.05, cwd=project) as watching:
        next_build(watching, "large-1.5")
        watching.message("error: small: ")
        save(project / "small.safetensors", layers(2))
        assert next_build(watching, "small")["converted"] == 2
        save(project / "large.safetensors", layers(3) | {"w1": random(9, 40, 40)})
        assert next_build(watching, "large-1.5")["converted"] == 1

        (project / "streampack.toml").write_text("[models")
        watching.message("not valid TOML")
        (project / "streampack.toml").write_text(SETTINGS.replace("models.small", "models.tiny"))
        next_build(watching, "tiny")
        save(project / "small.safetensors", layers(4))
        next_build(watching, "tiny")
    assert stored(project / "streampack-out/tiny") == cast(layers(4), np.float16)
    assert stored(project / "streampack-out/small") == cast(layers(2), np.float16)


def test_a_source_that_never_rests_holds_up_no_other(project):
    text = SETTINGS.replace('max_memory = "8M"', "quiet-period = 3600")
    (project / "streampack.toml").write_text(text + 'exec = "echo ran >&2"\n')
    with Watching(cwd=project) as watching:
        assert watching.report()["model"] == "large-1.5"
        watching.message("ran")
    assert not (project / "streampack-out").exists()
