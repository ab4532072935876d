"""https:// sources, against a server that fails in each way."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import count

import numpy as np
import onnx
import pytest
from servers import Server
from support import (
    COMMAND,
    cli,
    contents,
    heed_ctrl_c,
    layers,
    mlp,
    random,
    save,
    save_model,
    save_shards,
    stored,
)
from watcher import Watching, wait_until
from writers import WRITERS

import streampack
from streampack.engine import resume
from streampack.storage.remote import requests
from streampack.storage.remote.hosts import Host

WEIGHTS = layers(6, (700, 900)) | {f"small{index}": random(index, 7) for index in range(30)}
SIZE = sum(array.nbytes for array in WEIGHTS.values())


@pytest.fixture
def url(site):
    save(site.root / "m 100%.safetensors", WEIGHTS)
    return f"{site.url}/m%20100%25.safetensors"


def build(source, out, **options):
    return streampack.build(source, out, **{"target": "pack", "incremental": True} | options)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if not kind.startswith("zarr")])
def test_each_format_gives_the_bytes_of_a_local_build(kind, site, tmp_path, out):
    WRITERS[kind](
        path := site.root / "m", {"a": random(0, 900, 700), "b": random(1, 5), "c": random(2, 40, 3, 50)}
    )
    url = f"{site.url}/m{'/' * path.is_dir()}"
    for dtype in ("keep", "int8"):
        build(path, tmp_path / "local", dtype=dtype, weights_only=True)
        build(url, out, dtype=dtype, weights_only=True, incremental=False)
        assert stored(out) == stored(tmp_path / "local")
    assert streampack.diff(url, path).equal and streampack.verify(out, url).ok


@pytest.mark.parametrize("kind", ["external data", "shards", "split gguf", "mace", "barracuda"])
def test_the_other_files_of_a_model_are_found_beside_it(kind, site, small_llama, tmp_path, out):
    graph, options = mlp(layers(2)), {"target": "pack", "weights_only": True}
    graph.graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [1, 40]))
    if kind == "external data":
        onnx.save(graph, site.root / (name := "m.onnx"), save_as_external_data=True, location="m.data")
        options = {"target": "onnx", "dtype": "f16"}
    elif kind == "shards":
        save_shards(site.root, [layers(2), {"last": random(5, 3)}])
        name = "model.safetensors.index.json"
    elif kind == "split gguf":
        streampack.build(small_llama, site.root, dtype="q8_0", max_shard_size="500K")
        name, options = min(site.root.glob("*.gguf")).name, {"target": "gguf"}
    else:
        streampack.build(save_model(tmp_path / "m.onnx", graph), site.root, target=kind)
        name = "model.pb" if kind == "mace" else "model.nn"
    build(site.root / name, tmp_path / "local", **options)
    build(f"{site.url}/{name}", out, **options)
    assert stored(out) == stored(tmp_path / "local")


def test_weights_are_fetched_once_and_an_unchanged_file_never_again(site, url, out):
    build(url, out, dtype="f16")
    assert SIZE <= site.fetched() < 1.02 * SIZE
    assert not build(url, out, dtype="f16").stale and site.fetched() == 0
    assert len(streampack.inspect(url).tensors) == len(WEIGHTS) and site.fetched() < 64 << 10
    save(site.root / "m 100%.safetensors", changed := WEIGHTS | {"w3": random(9, 700, 900)})
    assert build(url, out).converted and stored(out) == contents(changed)


def test_only_the_changed_shard_is_fetched_again(site, out):
    shards = [layers(2, (300, 300)), {"last": random(5, 300, 300)}]
    save_shards(site.root, shards)
    build(f"{site.url}/", out)
    save(site.root / "model-00002-of-00002.safetensors", {"last": random(6, 300, 300)})
    site.fetched()
    assert build(f"{site.url}/", out).converted == 1
    assert {name for name, _ in site.sent} == {"model-00002-of-00002.safetensors"}


def test_a_weak_validator_vouches_for_nothing(site, url, out):
    site.tags = "weak"
    build(url, out)
    times = (path := site.root / "m 100%.safetensors").stat()
    save(path, changed := WEIGHTS | {"small3": random(99, 7)})
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert build(url, out).converted == 1 and stored(out) == contents(changed)


@pytest.mark.parametrize("tags", ["strong", "weak", "head only"])
def test_a_file_that_changes_midway_is_an_error(site, url, out, tags):
    site.tags = tags
    newer = save(site.root / "newer", {name: -array for name, array in WEIGHTS.items()})

    def replace(done, due):
        if newer.exists():
            newer.replace(site.root / "m 100%.safetensors")

    with pytest.raises(streampack.SourceError, match="changed while it was being read"):
        build(url, out, progress=replace, max_memory="2M")
    assert not (out / "model.manifest").exists()


def drop_at_once(handler):
    handler.close_connection = True
    return True


def drop_midway(handler):
    handler.cut_after = 1000


def stay_silent(handler):
    time.sleep(0.4)
    return drop_at_once(handler)


FAULTS = {
    "dropped at once": drop_at_once,
    "dropped midway": drop_midway,
    "timeout": stay_silent,
    **{str(status): lambda handler, status=status: handler.answer(status) for status in (429, 500, 502, 503)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_retried(site, url, out, fault, monkeypatch):
    monkeypatch.setattr(requests, "TIMEOUT", 0.3 if fault == "timeout" else 30)
    seen = {}

    def fail_twice(handler):
        request = handler.command, handler.path, handler.headers.get("Range", "").partition("-")[2]
        return next(seen.setdefault(request, count())) < 2 - (fault == "timeout") and FAULTS[fault](handler)

    site.intercept = fail_twice
    build(url, out)
    assert stored(out) == contents(WEIGHTS)
    assert fault == "timeout" or site.fetched() < 1.02 * SIZE


def test_it_waits_as_long_as_the_server_asks(site, url):
    calls = count()
    site.intercept = lambda handler: next(calls) == 0 and handler.answer(429, Retry_After=1)
    streampack.inspect(url)
    first, again = (request for request in site.requests if request[:2] == site.requests[0][:2])
    assert again.time - first.time >= 1


def fail_after(site, size, fault):
    site.intercept = lambda handler: sum(count for _, count in site.sent) > size and fault(handler)


def test_an_outage_keeps_the_finished_work(site, url, out, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1 << 20)
    fail_after(site, 0.7 * SIZE, FAULTS["503"])
    with pytest.raises(streampack.SourceError, match="after 8 attempts: the server answers 503"):
        build(url, out, max_memory="2M")
    site.intercept, _ = lambda handler: False, site.fetched()
    assert build(url, out).bytes_resumed > 0.5 * SIZE > site.fetched()
    assert stored(out) == contents(WEIGHTS)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_resumes_without_fetching_finished_work(site, out, number, remove_large_files):
    save(site.root / "m", weights := layers(12, (2000, 1000)))
    size, release = (site.root / "m").stat().st_size, threading.Event()
    fail_after(site, 0.8 * size, lambda handler: release.wait(100) and drop_at_once(handler))
    command = [*COMMAND, "build", f"{site.url}/m", "-o", out, "--target", "safetensors", "--max-memory", "8M"]
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as process:
        journal = out / ".streampack/journal"
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 2)
        process.send_signal(number)
        # A server that says nothing must not hold up the exit.
        assert process.wait(20) in (130, -signal.SIGKILL)
    release.set()
    site.intercept, _ = lambda handler: False, site.fetched()
    report = build(f"{site.url}/m", out, target="safetensors")
    assert report.bytes_resumed > size / 2 and site.fetched() < size - report.bytes_resumed + (100 << 10)
    assert stored(out) == contents(weights)


def test_ranges_are_fetched_in_parallel_and_within_the_memory_limit(site, out, tmp_path, remove_large_files):
    save(site.root / "m", {"w": np.ones((5000, 5000), np.float32)})
    active, most = set(), [0]

    def slowly(handler):
        active.add(handler)
        most[0] = max(most[0], len(active))
        time.sleep(0.02)
        active.discard(handler)

    site.intercept = slowly
    code = (
        "import streampack, sys, tracemalloc; streampack.inspect(sys.argv[1]); tracemalloc.start();"
        "streampack.build(sys.argv[1], sys.argv[2], target='pack', max_memory='24M', jobs=2);"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", code, f"{site.url}/m", out]))
    assert most[0] >= 4 and peak < 32 << 20


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        ({"has_ranges": False}, "m", "does not send the ranges.*download the file"),
        ({}, "nothing", "is missing; end a folder's address with /"),
        ({}, "nothing/", "no model in it"),
        ({"intercept": lambda handler: handler.answer(403)}, "m", "403 Forbidden; give a signed link"),
        ({"intercept": lambda handler: handler.answer(302, Location="/m")}, "m", "redirects in a circle"),
        ({"tags": "none"}, "m", "no ETag and no date.*download the file"),
        ({"intercept": lambda handler: handler.answer(401)}, "private/", "401 Unauthorized.*USER:PASSWORD"),
        (
            {"intercept": lambda handler: handler.answer(200, b"<p>", Content_Type="text/html")},
            "a/b",
            "web page.*hf://",
        ),
        ({}, "out/model.manifest", "not read from a URL"),
    ],
)
def test_a_lasting_fault_gets_a_message_that_says_what_to_do(site, out, change, name, message):
    streampack.build(save(site.root / "m", WEIGHTS), site.root / "out", target="pack")
    vars(site).update(change)
    with pytest.raises(streampack.SourceError, match=message):
        build(f"{site.url}/{name}", out)


def test_what_is_no_source_or_no_output_is_refused(url, out):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(streampack.SourceError, match="after 3 attempts"):
            build(f"http://127.0.0.1:{unused.getsockname()[1]}/m", out)
    for source, output, options, message in (
        ("ftp://127.0.0.1/m", out, {}, "reads no ftp://"),
        ("hf://name", out, {}, "lacks a part"),
        ("http://127.0.0.1:port/m", out, {}, "invalid host or port"),
        (url, url, {}, "has to be on this machine"),
        (url, out, {"scheduler": "127.0.0.1:1"}, "not a URL"),
    ):
        with pytest.raises(streampack.UsageError, match=message):
            build(source, output, **options)


@pytest.mark.parametrize(
    "location", ["../secret", "/secret", "%2e%2e/secret", "..\\secret", "http://127.0.0.1:1/secret"]
)
def test_a_name_in_an_index_cannot_leave_the_folder(site, out, location):
    save(site.root / "secret", layers(1))
    (site.root / "model").mkdir()
    (site.root / "model/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w0": location}})
    )
    with pytest.raises(streampack.SourceError, match=r"escapes|is missing"):
        build(f"{site.url}/model/", out)
    assert all(request.path.startswith("/model/") for request in site.requests)


def test_credentials_go_only_to_their_host_and_into_nothing(site, tmp_path, out):
    save(site.root / "m.safetensors", WEIGHTS)
    with Server(site.root) as front:
        expected = "Basic " + base64.b64encode(b"user:hunter2").decode()

        def guard(handler):
            is_signed = handler.command == "GET" and handler.path.endswith("?X-Amz-Signature=topsecret")
            if handler.headers.get("Authorization") == expected and is_signed:
                return handler.answer(307, Location=f"{site.url}/m.safetensors")
            return handler.answer(403)

        front.intercept = guard
        url = front.url.replace("://", "://user:hunter2@") + "/m.safetensors?X-Amz-Signature=topsecret"
        (tmp_path / "streampack.toml").write_text(f'source = "{url}"\naverage = ["{url}"]\noutput = "out"')
        results = [
            cli("build", "--json", "--report", out / "r.html", cwd=tmp_path),
            cli("inspect", url, "--json"),
        ]
        assert [result.returncode for result in results] == [0, 0], results
        failed = cli("build", url + "x", "-o", out)
        assert failed.returncode == 2
    assert stored(out) == contents(WEIGHTS)
    said = "".join(result.stdout + result.stderr for result in (*results, failed)).encode() + everything_in(
        out
    )
    assert b"hunter2" not in said and b"topsecret" not in said
    assert not any(
        "Authorization" in request.headers or "topsecret" in request.path for request in site.requests
    )


def test_watch_mode_polls_at_its_interval(site, url, out):
    with Watching(url, "-o", out, "--target", "pack", "--poll-interval", 1) as watching:
        watching.report()
        started, site.requests, _ = time.monotonic(), [], site.fetched()
        watching.assert_no_build(2.5)
        looks = [request for request in site.requests if "100" in request.path]
        assert site.fetched() == 0 and 0 < len(looks) <= time.monotonic() - started + 1
        save(site.root / "new", changed := WEIGHTS | {"small0": random(50, 7)}).replace(
            site.root / "m 100%.safetensors"
        )
        assert watching.report()["converted"] == 1
    assert stored(out) == contents(changed)


def test_a_missing_extra_is_named(url):
    code = "import sys; sys.modules['httpx2'] = None; from streampack.cli.main import main; sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", code, "inspect", url], capture_output=True, text=True, check=False
    )
    assert result.returncode == 2 and "streampack's extra 'remote'" in result.stderr


@pytest.mark.parametrize(("waiting", "mebibytes"), [(0.001, 2), (0.1, 5), (3, 16)])
def test_a_server_that_is_slow_to_answer_gets_larger_requests(waiting, mebibytes):
    host = Host("http://host")
    for _ in range(40):
        host.note_reply(host.request_size, waiting, host.request_size / (50 << 20))
    assert host.request_size == pytest.approx(mebibytes << 20, rel=0.01)
