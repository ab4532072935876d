"""The folders that a release wrote still work, and the same builds still give the same bytes."""

import shutil
from functools import cache

import pytest
import releases

import streampack

pytestmark = pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in releases.RELEASES
        for name in release.cases
    ],
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return cache(lambda release, archive: release.unpack(archive, tmp_path_factory.mktemp("release")))


@pytest.fixture
def case(release, name):
    return release.cases[name]


@pytest.fixture
def sources(unpacked, release):
    return unpacked(release, "sources")


@pytest.fixture
def stored(unpacked, release, name, tmp_path):
    """Each test gets a copy, which it may change."""
    return shutil.copytree(unpacked(release, "outputs") / name, tmp_path / "stored", symlinks=True)


def assert_whole(folder, case, sources):
    assert releases.values(folder) == case["values"]
    assert releases.hashes(folder) == case["hashes"]
    assert streampack.inspect(folder).source_checksum == case["source_checksum"]
    ranges = releases.options_of(case, sources).get("ranges")
    for verification in (
        streampack.verify(folder),
        streampack.verify(folder, sources / case["source"], ranges=ranges),
    ):
        assert verification.problems == []
        assert verification.ok


def assert_same_files(folder, case, recorded):
    """C text may change unless the user's templates give it. test_released_c.py compiles it instead."""
    found = releases.generated_files(folder, case)
    if case["options"].get("target", "c") == "c":
        assert {name for name in recorded if not name.startswith(("op_", "tensor_"))} <= found.keys()
        pinned = (".data", ".c", ".h") if "templates" in case["options"] else ".data"
        found, recorded = (
            {name: digest for name, digest in files.items() if name.endswith(pinned)}
            for files in (found, recorded)
        )
    assert found == recorded


def test_a_stored_folder_opens_and_verifies(stored, case, sources):
    assert_whole(stored, case, sources)
    assert releases.generated_files(stored, case) == case["files"]


def test_a_stored_folder_can_be_compacted(stored, case, sources):
    streampack.compact(stored)
    assert_whole(stored, case, sources)
    assert not streampack.inspect(stored).dead_bytes
    assert_same_files(stored, case, case.get("compacted files", case["files"]))


def test_an_incremental_build_over_a_stored_folder_converts_nothing(stored, case, sources):
    options = releases.options_of(case, sources)
    report = streampack.build(sources / case["source"], stored, incremental=True, **options)
    assert (report.converted, report.reused) == (0, len(case["values"]))
    assert_whole(stored, case, sources)
    assert_same_files(stored, case, case["files"])


def test_a_clean_build_gives_what_the_release_gave(case, sources, tmp_path):
    out = tmp_path / "out"
    releases.build(case, sources, out)
    assert_whole(out, case, sources)
    assert_same_files(out, case, case["files"])
