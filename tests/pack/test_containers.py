"""Targets whose own files hold the weights: written once, resumed, and never a mixture of two builds."""

import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from exports import CONTAINERS, assert_exported_and_tidy, assert_one_build, at_one_moment
from faults import FAULTS, FaultyDisk, Killed
from support import cast, cli, contents, flip_byte, layers, random, save, stored
from xxhash import xxh3_128_digest

import streampack
from streampack.engine import resume
from streampack.pack import reader
from streampack.pack.manifest_pb2 import Manifest

FIRST = layers(2)
# The model that was built before, and the one that is due.
SCENARIOS = {
    "first build": (None, FIRST),
    "one tensor": (FIRST, FIRST | {"w1": random(10, 40, 40)}),
    "all tensors": (FIRST, {"w0": random(11, 40, 40), "w1": random(12, 40, 40)}),
    "other files": (FIRST, {"w0": random(13, 20, 80)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_fault_at_any_operation(tmp_path, out, monkeypatch, no_waiting, scenario, kind, fault):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    # For speed. FaultyDisk keeps its own account of syncs.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    earlier, due = SCENARIOS[scenario]
    old, new = earlier and cast(earlier, np.float16), cast(due, np.float16)
    sources = earlier and save(tmp_path / "earlier", earlier), save(tmp_path / "due", due)
    error, lost = FAULTS[fault]

    def build(source):
        return streampack.build(source, out, dtype="f16", incremental=True, jobs=1, **CONTAINERS[kind])

    for point in count():
        shutil.rmtree(out, ignore_errors=True)
        if earlier:
            build(sources[0])
        with closing(FaultyDisk(out, point, error, renames_are_atomic=True)) as disk:
            try:
                with disk.installed():
                    build(sources[1])
            except Killed:
                pass
            except streampack.StreampackError as failure:
                assert "No space left on device" in str(failure), disk.operations
            else:
                assert at_one_moment(out) == new
            if lost:
                disk.lose(lost)
        assert_one_build(out, old, new)
        if not disk.has_struck:
            break
        # Files that `lose` has put back are newer than the manifest, and so are taken for the user's.
        is_committed = (out / "model.manifest").exists() and stored(out) == new
        assert build(sources[1]).converted == 0 or not is_committed or lost
        assert_exported_and_tidy(out, new)

    assert {"pwrite", "fsync", "replace"} <= set(disk.operations)
    # What a finished build reports as done must be on the disk.
    assert stored(out) == at_one_moment(out) == new


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shards", "zarr"])
def test_readers_get_one_build_or_an_error_during_200_rebuilds(tmp_path, out, no_waiting, kind):
    def build(number):
        tensors = {f"w{index}": np.full((40, 40), number, np.float32) for index in range(4)}
        streampack.build(save(tmp_path / "m", tensors), out, incremental=True, **CONTAINERS[kind])

    def through_a_build(folder):
        try:
            streampack.build(
                folder / "model.zarr" if kind == "zarr" else folder, tmp_path / "copy", target="pack"
            )
        except streampack.SourceError:
            return None
        return stored(tmp_path / "copy")

    build(0)
    seen, is_done = Counter(), threading.Event()

    def keep_reading():
        while not is_done.is_set():
            for read in (at_one_moment, stored, through_a_build):
                found = read(out)
                builds = found and (len(found), len({content for _, _, content in found.values()}))
                seen[read.__name__, builds] += 1

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(keep_reading)
        try:
            for number in range(1, 201):
                build(number)
        finally:
            is_done.set()
        reading.result()
    print(f"\n{kind}: {dict(seen)}")
    assert {builds for _, builds in seen} <= {(4, 1), None}
    assert seen["stored", None] == 0
    assert seen["stored", (4, 1)] > 20
    assert seen["at_one_moment", (4, 1)] > 0


def test_the_weights_are_on_the_disk_once(tmp_path, out):
    tensors = layers(20, (512, 512))
    report = streampack.build(save(tmp_path / "m", tensors), out, target="safetensors")
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    assert size <= 1.01 * sum(array.nbytes for array in tensors.values())
    assert report.data_file == "model.safetensors"
    assert (out / "model.manifest").read_bytes()[8:12] == (2).to_bytes(4, "little")


@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_interrupted_export_goes_on(tmp_path, out, monkeypatch, kind):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    source, options = (
        save(tmp_path / "m", tensors := layers(20, (512, 512))),
        CONTAINERS[kind] | {"dtype": "f16"},
    )

    def interrupt(done, due):
        if done >= 0.8 * due:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, out, max_memory="1M", progress=interrupt, **options)
    # Whatever happens to the unfinished files in between, the values are right.
    damaged = max(
        out.glob(".streampack-tmp-*"), key=lambda path: (path.stat().st_blocks, -path.stat().st_mtime_ns)
    )
    time.sleep(0.05)
    flip_byte(damaged, 100_000)
    assert streampack.build(source, out, **options).bytes_resumed >= 0.7 * (20 << 20)
    assert_exported_and_tidy(out, cast(tensors, np.float16))


def test_a_change_of_target_converts_nothing(tmp_path, out):
    source = save(
        tmp_path / "m", tensors := layers(3) | {"twin": random(0, 40, 40), "empty": random(0, 0, 2)}
    )
    steps = [{"target": "pack"}, *CONTAINERS.values(), {"target": "c"}]
    reports = [streampack.build(source, out, dtype="f16", incremental=True, **options) for options in steps]
    assert [report.converted for report in reports] == [4, 0, 0, 0, 0]
    assert stored(out) == cast(tensors, np.float16)
    assert streampack.verify(out, source).ok
    assert not [*out.glob("*.safetensors*"), *out.glob("*.zarr")]


def test_only_the_tensors_of_a_damaged_shard_are_converted_again(tmp_path, out):
    source, options = save(tmp_path / "m", layers(3)), CONTAINERS["shards"] | {"incremental": True}
    streampack.build(source, out, **options)
    flip_byte(out / "model-00002-of-00003.safetensors", 1000)
    with pytest.raises(streampack.PackError, match=r"00002-of-00003\.safetensors is damaged"):
        streampack.compact(out)
    report = streampack.build(source, out, **options)
    assert (report.converted, report.files_written) == (1, ["model-00002-of-00003.safetensors"])
    assert_exported_and_tidy(out, contents(layers(3)))


def test_a_short_or_foreign_file_is_an_error_in_python(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out, target="safetensors")
    save(out / "model.safetensors", {"w0": random(0, 40, 40), "x1": random(1, 40, 40)})
    with pytest.raises(streampack.PackError, match="edited or is out of date"):
        streampack.open(out)
    os.truncate(out / "model.safetensors", 5000)
    with pytest.raises(streampack.PackError, match="truncated"):
        streampack.open(out)


def killed_at(call, suffix, *arguments):
    program = f"""
import os, sys
from streampack.cli.main import main
real = os.{call}
os.{call} = lambda *given: os._exit(9) if str(given[-1]).endswith({suffix!r}) else real(*given)
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", program, "build", *map(str, arguments)]).returncode == 9


def test_a_file_that_a_killed_build_did_not_replace_is_still_ours(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, target="safetensors")
    save(source, {"w0": random(5, 40, 40), "w1": random(6, 40, 40)})
    killed_at("replace", "out/model.safetensors", source, "-o", out, "--target", "safetensors")
    assert not streampack.verify(out).ok
    assert streampack.build(save(source, layers(3)), out, **CONTAINERS["shards"]).notes == []
    assert_exported_and_tidy(out, contents(layers(3)))


def test_a_file_that_the_user_saved_after_a_kill_is_not_lost(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    killed_at("replace", "out/model.safetensors", source, "-o", out, "--target", "safetensors")
    time.sleep(0.02)
    mine = save(out / "model.safetensors", {"w0": random(5, 40, 40), "w1": random(6, 40, 40)})
    before = mine.read_bytes()
    with pytest.raises(streampack.OutputError, match="would overwrite or delete the source"):
        streampack.build(mine, out, target="pack")
    assert streampack.build(source, out, target="pack").notes[0].startswith("left 'model.safetensors'")
    assert mine.read_bytes() == before


@pytest.mark.parametrize("incremental", [False, True])
def test_another_save_with_the_same_header_is_noticed(tmp_path, out, incremental):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, target="safetensors")
    save(out / "model.safetensors", layers(2) | {"w1": random(6, 40, 40)})
    with streampack.open(out) as pack:
        assert np.array_equal(pack["w0"], layers(2)["w0"])
        with pytest.raises(streampack.PackError, match="'w1' is not as it was built"):
            pack["w1"]
    with pytest.raises(streampack.PackError, match="edited or is out of date"):
        streampack.diff(out, source)
    save(source, layers(2) | {"w0": random(7, 40, 40)})
    report = streampack.build(source, out, target="safetensors", incremental=incremental)
    assert report.notes == ["restored 'model.safetensors': missing, edited or out of date"]


def test_whose_a_damaged_manifest_is(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, tmp_path / "first", target="zarr")
    shutil.copytree(tmp_path / "first", out)
    (out / "model.manifest").write_text("junk")
    streampack.build(save(source, new := {"w0": random(5, 3)}), out, target="zarr", incremental=True)
    assert_exported_and_tidy(out, contents(new))

    shutil.rmtree(out / ".streampack")
    (out / "model.manifest").write_text("my notes")
    with pytest.raises(
        streampack.OutputError, match=r"model\.manifest exists and streampack did not write it"
    ):
        streampack.build(source, out, target="zarr")
    assert (out / "model.manifest").read_text() == "my notes"


def test_verify_names_a_file_that_a_killed_build_did_not_remove(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, target="safetensors")
    killed_at("unlink", "out/model.safetensors", source, "-o", out, "--target", "pack")
    (problem,) = streampack.verify(out).problems
    assert problem.startswith(f"{out / 'model.safetensors'} is left from an earlier build")
    streampack.build(source, out, target="pack", incremental=True)
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize("has_stamps", [True, False])
@pytest.mark.parametrize("mishap", [os.unlink, lambda path: path.write_bytes(b"")], ids=["lost", "emptied"])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_lost_manifest_is_mended(tmp_path, out, kind, mishap, has_stamps):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, **CONTAINERS[kind])
    mishap(out / "model.manifest")
    if has_stamps:
        assert not streampack.verify(out).ok
        save(source, layers(3))
    else:
        shutil.rmtree(out / ".streampack")
    streampack.build(source, out, incremental=True, **CONTAINERS[kind])
    assert_exported_and_tidy(out, contents(layers(3 if has_stamps else 2)))


def test_a_file_of_the_users_with_the_right_size_is_not_overwritten(tmp_path, out):
    out.mkdir()
    before = save(out / "model.safetensors", {"w0": random(9, 40, 40)}).read_bytes()
    with pytest.raises(streampack.OutputError, match="did not write it"):
        streampack.build(save(tmp_path / "m", layers(1)), out, target="safetensors")
    assert (os.listdir(out), (out / "model.safetensors").read_bytes()) == (["model.safetensors"], before)


@pytest.mark.parametrize("target", ["pack", "safetensors"])
def test_an_unknown_dtype_is_from_a_newer_release_and_is_left_alone(tmp_path, out, target):
    streampack.build(source := save(tmp_path / "m", layers(1)), out, target=target)
    content = (path := out / "model.manifest").read_bytes()
    manifest = Manifest.FromString(content[28:])
    manifest.extents[0].dtype = "q7_z"
    path.write_bytes(newer := content[:12] + xxh3_128_digest(body := manifest.SerializeToString()) + body)
    for action in (
        streampack.open,
        streampack.verify,
        lambda out: streampack.build(source, out, target=target),
    ):
        with pytest.raises(streampack.PackError, match="from a newer release: it has the dtype 'q7_z'"):
            action(out)
    assert path.read_bytes() == newer


def test_a_store_of_more_files_than_descriptors_or_mappings(tmp_path, out, monkeypatch):
    streampack.build(save(tmp_path / "m", tensors := layers(300, (2,))), out, target="zarr")
    monkeypatch.setattr(reader, "_MOST_MAPPED", 200)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        pack = streampack.open(out)
        arrays = dict(pack)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    streampack.build(
        save(tmp_path / "m", {name: -array for name, array in tensors.items()}), out, target="zarr"
    )
    assert contents(arrays) == contents(tensors)
    assert not arrays["w0"].flags.writeable
    with pytest.raises(streampack.PackError, match="built again since it was opened"):
        dict(pack)


def test_the_report_and_inspect_describe_shards(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    options = CONTAINERS["shards"] | {"dtype": "f16", "report": tmp_path / "report.html"}
    statistics = streampack.build(source, out, **options).statistics
    assert (statistics.live_bytes, statistics.dead_bytes) == (6400, 0)
    assert statistics.extents[0].offset + 3200 <= statistics.extents[1].offset
    for info in streampack.inspect(out).tensors:
        found = (out / info.file).read_bytes()[info.offset :][: info.nbytes]
        assert found == layers(2)[info.name].astype(np.float16).tobytes()


def test_a_name_that_the_locale_cannot_spell_is_an_error_of_one_line(tmp_path, out):
    source = save(tmp_path / "m", {"é": random(0, 2)})
    streampack.build(source, out, target="zarr")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in (["verify", out], ["build", source, "-o", tmp_path / "new", "--target", "zarr"]):
        result = cli(*command, env=ascii_only)
        assert (result.returncode, result.stderr.count("\n"), "PYTHONUTF8=1" in result.stderr) == (2, 1, True)
