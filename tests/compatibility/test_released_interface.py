"""What a release offered to programs, scripts and templates is still there. Additions are allowed."""

from collections.abc import Mapping
from operator import attrgetter

import pytest
import releases

import streampack

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def each(section):
    return pytest.mark.parametrize(
        ("release", "name", "recorded"),
        [
            pytest.param(release, name, recorded, id=f"{release.name}-{name}")
            for release in releases.RELEASES
            for name, recorded in release.interface[section].items()
        ],
    )


each_release = pytest.mark.parametrize("release", releases.RELEASES, ids=attrgetter("name"))


def test_a_release_is_recorded():
    # Without one, all other tests in this folder would only be skipped.
    assert releases.RELEASES


@each_release
def test_public_names(release):
    names = release.interface["names"]
    assert [name for name in names if name not in streampack.__all__ or not hasattr(streampack, name)] == []
    assert [
        name for name in release.interface["protocols of Pack"] if not hasattr(streampack.Pack, name)
    ] == []


@each("signatures")
def test_signatures(release, name, recorded):
    found = releases.parameters(attrgetter(name)(streampack))
    positional = [entry for entry in recorded if entry["kind"] in POSITIONAL]
    assert [entry["name"] for entry in found[: len(positional)]] == [entry["name"] for entry in positional]
    by_name = {entry["name"]: entry for entry in found}
    for entry in recorded:
        # A parameter may gain a default.
        assert entry.items() <= by_name.pop(entry["name"], {}).items()
    required = [entry for entry in by_name.values() if "default" not in entry and "VAR" not in entry["kind"]]
    assert required == []


@each("bases")
def test_bases(release, name, recorded):
    assert set(recorded) <= set(releases.public_bases(getattr(streampack, name)))


@each("keywords")
def test_keywords(release, name, recorded, tmp_path):
    assert not releases.accepts(name, "no_such_option", tmp_path)
    assert [keyword for keyword in recorded if not releases.accepts(name, keyword, tmp_path)] == []


@each("flags")
def test_flags(release, name, recorded):
    found = releases.flags(name)
    assert {flag: found.get(flag) for flag in recorded} == recorded


@each_release
def test_json_fields_and_exit_codes(release, tmp_path):
    release.unpack("sources", tmp_path)
    recorded = release.interface["json"]
    for command, found in releases.json_results(recorded, tmp_path).items():
        assert found["exit code"] == recorded[command]["exit code"], command
        assert sorted(set(recorded[command]["fields"]) - set(found["fields"])) == [], command


def has_field(value, steps):
    if not steps:
        return True
    if steps[0] == "[]":
        return any(has_field(item, steps[1:]) for item in value)
    if isinstance(value, Mapping):
        return any(has_field(item, steps[1:]) for name, item in value.items() if steps[0] in (name, "*"))
    return hasattr(value, steps[0]) and has_field(getattr(value, steps[0]), steps[1:])


@each_release
def test_python_results_have_the_json_fields(release, tmp_path):
    sources, out = release.unpack("sources", tmp_path), tmp_path / "out"
    before, after = sources / "inline.onnx", sources / "retrained.onnx"
    more = {"incremental": True, "explain": True, "report": tmp_path / "report.html"}
    builds = [streampack.build(before, out, dtype="int8"), streampack.build(after, out, dtype="int8", **more)]
    results = {
        "build": (streampack.BuildReport, builds),
        "inspect": (streampack.Inspection, [streampack.inspect(out), streampack.inspect(sources / "zip.pt")]),
        "verify": (streampack.Verification, [streampack.verify(out, before)]),
        "diff": (streampack.Difference, [streampack.diff(before, after)]),
        "compact": (streampack.Compaction, [streampack.compact(out)]),
    }
    for command, recorded in release.interface["json"].items():
        kind, found = results[command.split()[0]]
        assert all(isinstance(result, kind) for result in found)
        # What a list holds is of no interest here, unless it has fields.
        paths = {field.partition(":")[0].removesuffix("[]") for field in recorded["fields"]}
        for path in sorted(paths):
            steps = path.replace("[]", ".[]").split(".")
            assert any(has_field(result, steps) for result in found), f"{kind.__name__} lacks {path}"


@each("template variables")
def test_template_variables(release, name, recorded, tmp_path):
    releases.build(release.cases[name], release.unpack("sources", tmp_path), tmp_path / "out")
    assert releases.printed_variables(tmp_path / "out") == recorded
