import numpy as np
import pytest
from support import cast, cli, contents, layers, save, stored

SETTINGS = """\
# What the application ships.
source = "weights/m é.safetensors"
output = "built"
dtype = "f16"
on-overflow = "clamp"
max_memory = "32M"
exec = "exit 1"

[rule]
"w1" = "keep"
"""
EXPECTED = cast(layers(2), np.float16) | contents({"w1": layers(2)["w1"]})


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/weights").mkdir(parents=True)
    save(tmp_path / "project/weights/m é.safetensors", layers(2))
    (tmp_path / "project/streampack.toml").write_text(SETTINGS, encoding="utf-8")
    return tmp_path / "project"


@pytest.mark.parametrize(
    "text",
    [
        SETTINGS,
        "\ufeff" + SETTINGS.replace("\n", "\r\n"),
        SETTINGS.replace('dtype = "f16"', '\nDtype = "F16"'),
    ],
    ids=["plain", "from Notepad", "letter case"],
)
def test_the_file_makes_a_whole_command(project, text):
    (project / "streampack.toml").write_bytes(text.encode())
    assert cli("build", "--incremental", cwd=project).returncode == 0
    assert stored(project / "built") == EXPECTED
    assert "up to date" in cli("build", "--incremental", cwd=project).stdout


def test_paths_in_the_file_are_relative_to_it_and_flags_are_not(project, tmp_path):
    cli("build", "--config", "project/streampack.toml", cwd=tmp_path)
    assert stored(project / "built") == EXPECTED
    cli("build", "--config", "project/streampack.toml", "-o", "here", "--rule", "w0=keep", cwd=tmp_path)
    assert stored(tmp_path / "here") == cast(layers(2), np.float16) | contents(layers(1))


def test_flags_can_switch_off_what_the_file_switches_on(project):
    (project / "streampack.toml").write_text(
        "watch = true\nincremental = true\n" + SETTINGS, encoding="utf-8"
    )
    assert cli("build", "--check", cwd=project, timeout=60).returncode == 1
    for flags, stored_now in ([], 2), ([], None), (["--no-incremental"], 2):
        shown = cli("build", "--no-watch", *flags, cwd=project, timeout=60).stdout
        assert (f"stored {stored_now} of 2" if stored_now else "up to date") in shown


def test_a_single_build_says_that_it_ignores_the_marker(project):
    (project / "streampack.toml").write_text('ready = "done"\n' + SETTINGS, encoding="utf-8")
    result = cli("build", cwd=project)
    assert (result.returncode, "without waiting for done" in result.stderr) == (0, True)


def test_with_a_source_the_file_is_not_read(project):
    cli("build", "weights", cwd=project)
    assert stored(project / "streampack-out") == contents(layers(2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'source = "m"\ndtpye = "f16"', "unknown key 'dtpye'; did you mean 'dtype'?"),
        (b'[build]\nsource = "m"', "in no [table]"),
        (b'source = "m"\nmax-memory = "8M"\nmax_memory = "9M"', "is set twice"),
        (b'source = "m"\ndtype = "f17"', "streampack.toml: dtype: 'f17' is not one of"),
        (b'source = "m"\nincremental = "yes"', "true or false"),
        (b'source = "out\\new"', "with forward slashes"),
        (b'source = "m"\nexclude = {b = false}', "a list of strings"),
        (b'source = "m"\n[rule]\nenc.w = "f16"', "put quotes around"),
        (b'source = "m"\ntarget = "java"', "target: 'java' is not one of"),
        (b"source = 3", "expected a path"),
        (b'\ndtype = f16\nsource = "m"', "line 2"),
        ('source = "m"'.encode("utf-16"), "save it as UTF-8"),
        (b"", "does not set 'source'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    (tmp_path / "streampack.toml").write_bytes(content)
    result = cli("build", cwd=tmp_path)
    assert result.returncode == 2
    assert "streampack.toml" in result.stderr
    assert cause in result.stderr
