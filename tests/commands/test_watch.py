import os
import shutil
import signal
import subprocess
import time
from contextlib import closing
from threading import Event, Timer

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save as serialized
from support import COMMAND, ROOT, cast, cli, contents, layers, mlp, random, save, save_shards, stored
from watcher import PATIENCE, Watching, wait_until

import streampack
from streampack.commands.watching import gate, loop
from streampack.pack.folder import locked
from streampack.storage import sources as source_files

QUICK = ("--quiet-period", "0.1")


def version(number):
    return layers(3) | {"w1": random(100 + number, 40, 40)}


def rewrite(path, tensors):
    path.write_bytes(serialized(tensors))


def recreate(path, tensors):
    path.unlink()
    rewrite(path, tensors)


def replace_folder(path, tensors):
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    rewrite(path, tensors)


def repoint_link(path, tensors):
    (path.parent.parent / "blobs").mkdir(exist_ok=True)
    path.with_name("link").symlink_to(save(path.parent.parent / "blobs/blob", tensors))
    os.replace(path.with_name("link"), path)


def write_through_mapping(path, tensors):
    np.memmap(path, np.uint8, "r+")[:] = np.frombuffer(serialized(tensors), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("poll", [[], ["--poll"]], ids=["events", "poll"])
def test_every_way_of_saving_is_followed(tmp_path, out, poll):
    (tmp_path / "run").mkdir()
    source = save(tmp_path / "run/m", version(0))
    (tmp_path / "run" / os.fsdecode(b"log\xff")).touch()
    with Watching(source, "-o", out, *QUICK, *poll) as watcher:
        assert watcher.report()["converted"] == 3
        writers = [save, rewrite, recreate, replace_folder, write_through_mapping, repoint_link, rewrite]
        for number, write in enumerate(writers, 1):
            write(source, version(number))
            assert watcher.report()["converted"] == 1
            assert stored(out) == contents(version(number))
        watcher.assert_no_build()


def test_one_line_says_what_changed_and_ctrl_c_ends_it(tmp_path):
    source = save(tmp_path / "m", version(0))
    with Watching("m", "-o", ".", *QUICK, cwd=tmp_path, as_json=False) as watcher:
        assert watcher.line().startswith(".: stored 3 of 3 tensors")
        save(source, version(1))
        line = watcher.line()
        assert line.startswith(".: changed 'w1'; stored 1 of 3 tensors, appended 6.3 KiB")
        assert line.endswith(" s)\n")
        watcher.assert_no_build(0.5)
        watcher.process.send_signal(signal.SIGTERM)
        assert watcher.process.wait(PATIENCE) == 130


def test_a_source_that_does_not_exist_yet_and_failures_do_not_end_it(tmp_path, out):
    source = tmp_path / "not/yet/m"
    with Watching(source, "-o", out, "--dtype", "f16", *QUICK) as watcher:
        watcher.message("is missing")
        source.parent.mkdir(parents=True)
        save(source, {"w": np.full(3, 1e9, np.float32)})
        watcher.message("overflows")
        save(source, version(0))
        watcher.report()
        assert stored(out) == cast(version(0), np.float16)


def test_a_writer_that_stalls_halfway(tmp_path, out):
    source, content = save(tmp_path / "m", version(0)), serialized(version(1))
    with Watching(source, "-o", out, *QUICK) as watcher:
        watcher.report()
        with source.open("wb", buffering=0) as file:
            file.write(content[:10_000])
            watcher.message("is truncated")
            assert stored(out) == contents(version(0))
            file.write(content[10_000:])
        watcher.report()
        assert stored(out) == contents(version(1))


def test_a_slow_save_in_place_is_waited_out(tmp_path, out):
    source, content = save(tmp_path / "m", layers(3)), serialized({n: -w for n, w in layers(3).items()})
    with Watching(source, "-o", out, "--quiet-period", "1.5") as watcher:
        watcher.report()
        with source.open("r+b", buffering=0) as file:
            for start in range(0, len(content), 1000):
                file.write(content[start : start + 1000])
                time.sleep(0.1)
        assert watcher.report()["converted"] == 3


def test_external_data_is_watched(tmp_path, out):
    (tmp_path / "data").mkdir()
    onnx.save(mlp(version(0)), tmp_path / "m.onnx", save_as_external_data=True, location="data/w.bin")
    data = (tmp_path / "data/w.bin").rename(tmp_path / "elsewhere")
    with Watching(tmp_path / "m.onnx", "-o", out, *QUICK) as watcher:
        watcher.message("w.bin is missing")
        data.rename(tmp_path / "data/w.bin")
        watcher.report()
    # Now the first build has nothing to do, and learns of the data file from its stamps.
    with Watching(tmp_path / "m.onnx", "-o", out, *QUICK) as watcher:
        assert not watcher.report()["stale"]
        (tmp_path / "data/w.bin").write_bytes(b"".join(array.tobytes() for array in version(1).values()))
        watcher.report()
        assert stored(out) == contents(version(1))


def shards(number):
    return [{"a": random(number, 8)}, {"b": random(number, 9)}]


def test_shards_are_not_mixed_while_the_next_one_is_written(tmp_path, out):
    source = save_shards(tmp_path / "m", shards(0))
    first, second = sorted(source.glob("*.safetensors"))
    with Watching(source, "-o", out, "--quiet-period", "1") as watcher:
        watcher.report()
        save(first, shards(1)[0])
        rewrite(source / ".tmpAb12Cd", shards(1)[1])
        watcher.message("waiting for the writer of")
        os.replace(source / ".tmpAb12Cd", second)
        assert watcher.report()["converted"] == 2


def test_the_first_of_two_shards_is_not_a_model(tmp_path, out):
    (tmp_path / "m").mkdir()
    save(tmp_path / "m/a.safetensors", shards(0)[0])
    rewrite(tmp_path / "m/b.safetensors.tmp", shards(0)[1])
    with Watching(tmp_path / "m", "-o", out, *QUICK) as watcher:
        watcher.message("waiting for the writer of")
        os.replace(tmp_path / "m/b.safetensors.tmp", tmp_path / "m/b.safetensors")
        assert watcher.report()["tensors"] == 2


@pytest.mark.parametrize(
    "order", [["new", "w0", "w1", "w2"], ["w2", "w1", "w0"]], ids=["longer", "same size"]
)
def test_an_old_graph_is_not_read_with_new_data(tmp_path, out, order):
    tensors = {name: random(50 + index, 40, 40) for index, name in enumerate(order)}
    for folder, weights in (("live", layers(3)), ("next", tensors)):
        (tmp_path / folder).mkdir()
        onnx.save(mlp(weights), tmp_path / folder / "m.onnx", save_as_external_data=True, location="data")
    with Watching(tmp_path / "live/m.onnx", "-o", out, *QUICK) as watcher:
        watcher.report()
        os.replace(tmp_path / "next/data", tmp_path / "live/data")
        watcher.message("to follow its data file")
        shutil.copy(tmp_path / "next/m.onnx", tmp_path / "live")
        watcher.report()
        assert stored(out) == contents(tensors)


def test_ready_does_not_vouch_for_a_deleted_shard(tmp_path, out):
    (tmp_path / "m").mkdir()
    paths = [
        save(tmp_path / f"m/{name}.safetensors", part) for name, part in zip("ab", shards(0), strict=True)
    ]
    (tmp_path / "done").touch()
    with Watching(tmp_path / "m", "-o", out, "--ready", tmp_path / "done", *QUICK) as watcher:
        watcher.report()
        paths[1].unlink()
        watcher.message("waiting for")
        (tmp_path / "done").touch()
        assert watcher.report()["difference"]["removed"] == ["b"]


def test_deleted_working_and_output_folders(tmp_path, out):
    (tmp_path / "run").mkdir()
    source = save(tmp_path / "run/m", version(0))
    with Watching("m", "-o", out, *QUICK, cwd=source.parent) as watcher:
        watcher.report()
        replace_folder(source, version(1))
        assert watcher.report()["converted"] == 1
        out.rename(tmp_path / "taken")
        assert watcher.report()["converted"] == 3


def test_a_full_log_does_not_end_it(tmp_path, out):
    source = save(tmp_path / "m", version(0))
    command = [*COMMAND, "build", source, "-o", out, "--watch", "--exec", "touch ran; false", *QUICK]
    with (
        open("/dev/full", "w") as full,
        subprocess.Popen(command, stdout=full, stderr=full, cwd=tmp_path) as process,
    ):
        try:
            for number in range(2):
                save(source, version(number))
                wait_until((tmp_path / "ran").exists)
                (tmp_path / "ran").unlink()
            wait_until(lambda: stored(out) == contents(version(1)))
        finally:
            process.kill()


def test_ready_waits_for_a_marker_that_is_newer_than_every_shard(tmp_path, out):
    source, marker = save_shards(tmp_path / "m", shards(0)), tmp_path / "done"
    with Watching(source, "-o", out, "--ready", marker, *QUICK) as watcher:
        watcher.message("waiting for")
        marker.touch()
        watcher.report()
        for path, tensors in zip(sorted(source.glob("*.safetensors")), shards(1), strict=True):
            save(path, tensors)
            watcher.assert_no_build(0.6)
        marker.touch()
        assert watcher.report()["converted"] == 2
        assert stored(out) == contents(shards(1)[0] | shards(1)[1])


def test_exec_runs_after_each_commit_and_before_the_next_build(tmp_path):
    source, out = save(tmp_path / "m", version(0)), tmp_path / "out $(touch oops) 'x"
    command = """
        printf '%s\\n' "$STREAMPACK_SOURCE" "$STREAMPACK_OUTPUT" >paths
        printf '%s\\n' "$STREAMPACK_MANIFEST" "$STREAMPACK_DATA_FILE" >>paths
        echo started; for _ in $(seq 3000); do rm go 2>/dev/null && break; sleep 0.02; done; exit 3
    """
    with Watching("m", "-o", out.name, "--exec", command, *QUICK, cwd=tmp_path) as watcher:
        data = watcher.report()["data_file"]
        watcher.message("started")
        paths = [source, out, out / "model.manifest", out / data]
        assert (tmp_path / "paths").read_text().splitlines() == list(map(str, paths))
        assert streampack.verify(out).ok
        save(source, version(1))
        watcher.assert_no_build(0.6)
        (tmp_path / "go").touch()
        watcher.message("exited with 3")
        assert watcher.report()["converted"] == 1
        watcher.message("started")
        watcher.process.terminate()
        assert watcher.process.wait(PATIENCE) == 130
    (tmp_path / "go").touch()
    time.sleep(0.2)
    assert {path.name for path in tmp_path.iterdir()} == {"m", out.name, "paths", "go"}


def test_the_config_file_is_watched(tmp_path):
    save(tmp_path / "a", version(0))
    save(tmp_path / "b", version(1))
    config = tmp_path / "streampack.toml"
    config.write_text('source = "a"\nquiet-period = 0.1')
    with Watching(cwd=tmp_path) as watcher:
        watcher.report()
        config.write_text('source = "b"\ndtyp = "bf16"')
        watcher.message("did you mean 'dtype'")
        config.write_text('source = "b"\ndtype = "bf16"\noutput = "other"')
        watcher.report()
        save(tmp_path / "b", version(2))
        watcher.report()
    assert stored(tmp_path / "streampack-out") == contents(version(0))
    assert stored(tmp_path / "other") == cast(version(2), ml_dtypes.bfloat16)


def test_a_command_in_the_config_file_runs_beside_it(tmp_path):
    (tmp_path / "project").mkdir()
    save(tmp_path / "project/m", version(0))
    (tmp_path / "project/settings").write_text('source = "m"\nexec = "ls streampack-out"')
    with Watching("--config", "project/settings", cwd=tmp_path) as watcher:
        assert watcher.message("model.manifest") == "model.manifest\n"


def test_templates_are_watched(tmp_path, out):
    copy = shutil.copytree(ROOT / "streampack", tmp_path / "site/streampack")
    template = copy / "formats/c/templates/model.h.j2"
    text = template.read_text()
    with Watching(save(tmp_path / "m", version(0)), "-o", out, *QUICK, cwd=copy.parent) as watcher:
        watcher.report()
        template.write_text("\n{{ unknown }}" + text)
        watcher.message("model.h.j2, line 2")
        template.write_text(text + "/* edited */\n")
        assert watcher.report()["files_written"] == ["model.h", "model.manifest"]
        assert (out / "model.h").read_text().endswith("/* edited */\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--watch", "--check"], "cannot be combined"),
        (["--watch", "--tag", "int"], "keyword"),
        (["--watch", "--quiet-period", "soon"], "number of seconds"),
        (["--exec", "true"], "--exec needs --watch"),
    ],
)
def test_what_no_save_can_mend_ends_it_at_once(tmp_path, arguments, cause):
    result = cli("build", "m", *arguments, cwd=tmp_path, timeout=PATIENCE)
    assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.fixture
def watch(out):
    stop = Event()
    timer = Timer(PATIENCE, stop.set)
    timer.start()
    yield lambda source, **options: closing(
        streampack.watch(source, out, stop=stop, quiet_period=0.05, **options)
    )
    timer.cancel()


@pytest.mark.parametrize("write", [save, rewrite])
def test_a_save_during_a_build_gives_the_new_model_and_no_mixture(tmp_path, out, watch, write):
    old, new = ({f"w{n}": random(seed + n, 512, 512) for n in range(12)} for seed in (0, 100))
    source, errors, pending = save(tmp_path / "m", old), [], [new]

    def progress(done, due):
        if pending:
            write(source, pending.pop())

    with watch(source, progress=progress, on_error=errors.append, max_memory="1M") as reports:
        assert next(reports).converted == 12
    assert stored(out) == contents(new)
    assert ["changed while it was being read" in str(error) for error in errors] == [True]


def test_replaced_data_whose_graph_never_follows_is_built_in_the_end(tmp_path, out, watch, monkeypatch):
    monkeypatch.setattr(gate, "GRAPH_GRACE", 0.5)
    onnx.save(mlp(version(0)), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    with watch(tmp_path / "m.onnx") as reports:
        next(reports)
        (tmp_path / "next").write_bytes(b"".join(array.tobytes() for array in version(1).values()))
        os.replace(tmp_path / "next", tmp_path / "data")
        next(reports)
    assert stored(out) == contents(version(1))


def test_no_commit_goes_without_its_exec(tmp_path, out, watch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, stop, runs = save(tmp_path / "m", version(0)), Event(), tmp_path / "runs"
    Timer(0, lambda: (wait_until(runs.exists), stop.set())).start()
    assert len(list(streampack.watch(source, out, stop=stop, exec="echo >>runs; sleep 600"))) == 1
    with watch(source, exec="echo >>runs") as reports:
        assert (next(reports).stale, runs.read_text()) == (False, "\n" * 2)
        source.touch()
        assert (next(reports).stale, runs.read_text()) == (False, "\n" * 2)
        streampack.build(save(source, version(1)), out, incremental=True)
        assert (next(reports).stale, runs.read_text()) == (False, "\n" * 3)


def test_a_busy_folder_is_tried_again(tmp_path, out, watch):
    lock, errors = locked(out, write=True), []
    lock.__enter__()

    def release(error):
        errors.append(type(error))
        lock.__exit__(None, None, None)

    with watch(save(tmp_path / "m", version(0)), on_error=release) as reports:
        assert next(reports).converted == 3
    assert errors == [streampack.FolderBusyError]


def test_a_mapped_write_that_leaves_no_trace_is_found_by_a_second_look(tmp_path, out, watch, monkeypatch):
    monkeypatch.setattr(source_files, "_QUICK_TO_SYNC", 0)
    monkeypatch.setattr(loop, "RESTED_AFTER", 0.2)
    source = save(tmp_path / "m", version(0))
    mapped = np.memmap(source, np.uint8, "r+")
    mapped[:] = np.frombuffer(serialized(version(1)), np.uint8)
    with watch(source) as reports:
        next(reports)
        mapped[:] = np.frombuffer(serialized(version(2)), np.uint8)
        next(reports)
    assert stored(out) == contents(version(2))


def test_stop_ends_the_iteration_and_errors_are_logged(tmp_path, out, caplog):
    stop = Event()
    Timer(0, lambda: (wait_until(lambda: caplog.messages), stop.set())).start()
    assert list(streampack.watch(tmp_path / "m", out, stop=stop)) == []
    assert caplog.messages == [f"{tmp_path / 'm'} is missing"]
