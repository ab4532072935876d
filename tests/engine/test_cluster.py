"""--scheduler: the same bytes as a local build, whatever happens to the workers."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from cluster import Cluster, wait_until
from support import (
    COMMAND,
    cast,
    cli,
    data_file,
    files,
    heed_ctrl_c,
    layers,
    mlp,
    random,
    save,
    save_model,
    stored,
)
from writers import WRITERS

import streampack
from streampack import ClusterError
from streampack.engine.cluster import client, leases, transport

# Small windows make many units.
OPTIONS = {"dtype": "f16", "incremental": True, "max_memory": "1M"}


def model(seed=0):
    """No size is a multiple of a page or of the alignment."""
    shapes = [(1501, 1001), (7,), (0, 3), (), (301, 299), *[(33, 31)] * 40, (2003, 997), (999, 1003)] * 2
    return {f"w{index:03}": np.asarray(random([seed, index], *shape)) for index, shape in enumerate(shapes)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.workers = [started.add_worker(), started.add_worker()]
        yield started


@pytest.fixture
def own_cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as started:
        yield started


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "m.safetensors", model())


def build_both(cluster, source, out, **options):
    there = streampack.build(source, out, scheduler=cluster.address, **OPTIONS | options)
    here = streampack.build(source, out.with_name("local"), **OPTIONS | options)
    assert files(out) == files(out.with_name("local"))
    assert (there.converted, there.bytes_read) == (here.converted, here.bytes_read)
    return there


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "int8"},
        {"dtype": "keep", "align": 1},
        {"align": "256k"},
        {"target": "safetensors", "dtype": "int8", "max_shard_size": "3M"},
        {"target": "zarr"},
    ],
    ids=["f16", "int8", "copy", "aligned", "shards", "zarr"],
)
def test_full_and_incremental_builds_equal_local_ones(cluster, source, out, options):
    build_both(cluster, source, out, **options)
    tensors = model()
    tensors["w000"][-1, -1] += 1
    save(source, tensors | {"w045": random(1, 2003, 997), "w001": random(2, 7), "twin": tensors["w004"]})
    assert 3 <= build_both(cluster, source, out, **options).converted <= 5
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize("kind", WRITERS)
def test_every_source(cluster, tmp_path, out, kind):
    WRITERS[kind](tmp_path / "m", arrays := layers(3, (700, 501)))
    build_both(cluster, tmp_path / "m", out, weights_only=True, target="pack")
    assert stored(out) == cast(arrays, np.float16)


@pytest.mark.slow
def test_stacked_experts_in_blocks_with_an_importance_matrix(cluster, tmp_path, out):
    from gguf_files import write_imatrix
    from language_models import random_model
    from language_models import save_model as save_folder

    model = random_model("mixtral", hidden_size=256, intermediate_size=768, num_local_experts=4)
    imatrix = write_imatrix(tmp_path / "imatrix", {"blk.0.ffn_up_exps.weight": np.abs(random(0, 4, 256))})
    build_both(cluster, save_folder(tmp_path / "model", model), out, dtype="q4_k_m", imatrix=imatrix)
    assert (out / "model.gguf").is_file()


def test_a_tensor_that_goes_through_scratch_files(cluster, tmp_path, out):
    np.save(tmp_path / "w.npy", transposed := random(0, 600, 5000).T)
    build_both(cluster, tmp_path / "w.npy", out)
    assert stored(out) == cast({"w": np.ascontiguousarray(transposed)}, np.float16)


def test_a_graph_with_a_report_from_the_command_line(cluster, tmp_path):
    save_model(tmp_path / "m.onnx", mlp(layers(4, (600, 600))))
    flags = ["m.onnx", "--target", "onnx", "--dtype", "int8"]
    there = cli(
        "build", *flags, "-o", "a", "--report", "a.html", "--scheduler", cluster.address, cwd=tmp_path
    )
    assert (there.returncode, there.stderr) == (0, "")
    assert cli("build", *flags, "-o", "b", "--report", "b.html", cwd=tmp_path).returncode == 0
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_a_dry_run_writes_nothing(cluster, source, out):
    report = streampack.build(
        source, out, dry_run=True, scheduler=cluster.address, **OPTIONS | {"dtype": "int8"}
    )
    assert report.converted > 90
    assert not out.exists()


def test_workers_write_whole_pages_of_their_own_and_no_weight_is_sent(cluster, source, out, monkeypatch):
    sent, real = [], client.Cluster._send

    def send(self, request, **placing):
        future = real(self, request, **placing)
        sent.append(len(request) + len(future.result()[1]))
        return future

    with monkeypatch.context() as patch:
        patch.setattr(client.Cluster, "_send", send)
        streampack.build(source, out.with_name("counted"), scheduler=cluster.address, **OPTIONS)
    assert sum(sent) < source.stat().st_size / 500

    earlier = [len(worker.writes()) for worker in cluster.workers]
    streampack.build(source, out, scheduler=cluster.address, **OPTIONS)
    first, second = (
        {page for start, stop in worker.writes()[count:] for page in range(start >> 16, (stop - 1 >> 16) + 1)}
        for worker, count in zip(cluster.workers, earlier, strict=True)
    )
    assert first and second and not first & second
    assert len(first | second) * leases.PAGE > 0.9 * data_file(out).stat().st_size


@pytest.mark.parametrize("incremental", [False, True])
def test_a_killed_workers_units_are_redone(cluster, source, out, incremental):
    if incremental:
        build_both(cluster, source, out)
        save(source, model(1))
    victim = cluster.add_worker(signal.SIGKILL, at=2)
    try:
        build_both(cluster, source, out)
        assert victim.wait(10) == -signal.SIGKILL
    finally:
        cluster.remove(victim)


def wake(worker):
    """Lets it finish the write that it was stopped in."""
    before = len(worker.writes())
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: len(worker.writes()) > before)
    time.sleep(0.5)
    assert len(worker.writes()) == before + 1


@pytest.mark.slow
def test_a_late_worker_cannot_alter_a_commit(cluster, source, out):
    late = cluster.add_worker(signal.SIGSTOP, at=1)
    try:
        build_both(cluster, source, out)
        assert late.is_stopped()
        with source.open("r+b") as file:  # which the worker has open
            file.seek(20_000)
            file.write(bytes(source.stat().st_size - 20_000))
        wake(late)
    finally:
        cluster.remove(late)
    assert files(out) == files(out.with_name("local"))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
@pytest.mark.parametrize("appends", [False, True])
def test_a_late_worker_of_an_abandoned_build_cannot_alter_the_next(cluster, source, out, appends, ending):
    if appends:
        streampack.build(source, out, **OPTIONS)
    save(source, model(1))
    late = cluster.add_worker(signal.SIGSTOP, at=1)
    try:
        flags = ["--dtype", "f16", "--incremental", "--max-memory", "1M", "--scheduler", cluster.address]
        command = [*COMMAND, "build", source, "-o", out, *flags]
        with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as build:
            wait_until(late.is_stopped)
            build.send_signal(ending)
        assert build.returncode == (130 if ending == signal.SIGINT else -ending)
        save(source, model(2))
        streampack.build(source, out, **OPTIONS)
        wake(late)
    finally:
        cluster.remove(late)
    assert stored(out) == cast(model(2), np.float16)
    assert streampack.verify(out).ok
    assert not list(out.glob(".streampack-tmp-*"))


def test_an_interrupted_build_resumes(cluster, source, out, monkeypatch):
    def interrupt(done, due):
        if done > 0.6 * due:
            raise KeyboardInterrupt

    monkeypatch.setattr("streampack.engine.resume.CHECKPOINT_BYTES", 1)
    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, out, scheduler=cluster.address, progress=interrupt, **OPTIONS)
    assert streampack.build(source, out, scheduler=cluster.address, **OPTIONS).bytes_resumed
    streampack.build(source, out.with_name("local"), **OPTIONS)
    assert files(out) == files(out.with_name("local"))


def test_a_workers_error_is_the_local_one(cluster, source, out):
    streampack.build(source, out, **OPTIONS)
    tensors = model(1)
    tensors["w020"][5, 5] = 1e9
    with pytest.raises(streampack.ConversionError, match=r"^tensor 'w020' holds 1e\+09"):
        streampack.build(save(source, tensors), out, scheduler=cluster.address, **OPTIONS)
    assert stored(out) == cast(model(), np.float16)
    assert streampack.verify(out).ok
    streampack.build(save(source, model(1)), out, scheduler=cluster.address, **OPTIONS)
    assert streampack.verify(out, source).ok


def test_a_source_that_changes_midway_is_named(cluster, source, out):
    with pytest.raises(streampack.SourceError, match="changed while it was being read"):
        streampack.build(
            source, out, scheduler=cluster.address, progress=lambda *_: source.touch(), **OPTIONS
        )


def test_seams_that_do_not_arrive_are_an_error(cluster, source, out, monkeypatch):
    blind = vars(os) | {"pread": lambda descriptor, size, offset: bytes(size)}
    monkeypatch.setattr(leases, "os", SimpleNamespace(**blind))
    with pytest.raises(ClusterError, match="does not show here"):
        streampack.build(source, out, scheduler=cluster.address, **OPTIONS)


@pytest.fixture
def refused(source, out):
    streampack.build(source, out, **OPTIONS)
    before = files(out)
    save(source, model(1))

    def check(address, message, source=source, out=out):
        with pytest.raises(ClusterError, match=message) as caught:
            streampack.build(source, out, scheduler=address, **OPTIONS)
        assert "\n" not in str(caught.value)
        assert files(out) == before

    return check


def test_an_unreachable_scheduler(refused, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_TIMEOUT", 1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        refused(address, f"cannot reach a scheduler at {address}; .*dask scheduler")
        held.listen()  # and never answers
        refused(address, "cannot reach a scheduler")
    refused("pigeon://127.0.0.1:1", "cannot reach a scheduler")


def test_a_missing_extra(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    refused("127.0.0.1:1", "extra 'dask'")


@pytest.mark.parametrize("address", ["head", 8786, "two words:1"])
def test_what_is_no_address(source, out, address):
    with pytest.raises(streampack.UsageError, match="is not an address"):
        streampack.build(source, out, scheduler=address)


def test_workers_that_see_other_files(cluster, refused, source, out, monkeypatch):
    monkeypatch.chdir(source.parent)
    # It leads each process to another folder.
    own = Path("/proc/self/cwd")
    refused(
        cluster.address, r"the worker tcp://\S+ cannot see /proc/self/cwd/m.safetensors", own / source.name
    )
    refused(cluster.address, "cannot see or write the output folder", out=own / out.name)
    copy = shutil.copy2(source, cluster.folder)
    refused(cluster.address, "sees another file", own / source.name)
    Path(copy).unlink()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("__version__ = '0.0.1'", "has streampack 0.0.1, and this is"),
        ("raise ImportError", "lacks streampack"),
    ],
)
def test_one_worker_with_another_streampack(cluster, refused, tmp_path, code, message):
    (tmp_path / "streampack.py").write_text(code)
    other = cluster.add_worker(PYTHONPATH=str(tmp_path))
    try:
        refused(cluster.address, f"the worker {other.address} {message}")
    finally:
        cluster.remove(other)


def test_a_worker_that_missed_the_first_check_does_not_read_its_own_copy(cluster, tmp_path, out, monkeypatch):
    monkeypatch.setattr(client.Cluster, "_check_workers", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    for seed, folder in enumerate([tmp_path, cluster.folder]):
        zarr.create_array(folder / "m.zarr", data=random(seed, 40, 40), compressors=None)
    with pytest.raises(ClusterError, match="sees other files in"):
        streampack.build("/proc/self/cwd/m.zarr", out, scheduler=cluster.address)


def test_units_that_stay_on_the_client_hold_few_files(cluster, tmp_path, out, monkeypatch):
    monkeypatch.setattr(client, "_UNITS_PER_THREAD", 1000)
    arrays = {name: np.asfortranarray(array) for name, array in layers(600, (4, 3)).items()}
    np.savez_compressed(tmp_path / "m.npz", **arrays)
    held = [len(os.listdir("/proc/self/fd"))]
    streampack.build(
        tmp_path / "m.npz",
        out,
        scheduler=cluster.address,
        jobs=2,
        progress=lambda *_: held.append(len(os.listdir("/proc/self/fd"))),
    )
    assert max(held) < held[0] + 100
    assert stored(out) == cast(arrays, np.float32)


def test_other_code_under_the_same_version(cluster, refused, monkeypatch):
    monkeypatch.setattr(transport, "code_digest", lambda: "0")
    refused(cluster.address, "has other code")


def test_losing_every_worker_and_then_the_scheduler(own_cluster, refused, source, out, monkeypatch):
    monkeypatch.setattr(client, "WORKER_TIMEOUT", 1)
    refused(own_cluster.address, "has had no worker .* 'dask worker tcp://")
    own_cluster.add_worker(signal.SIGKILL, at=1)
    with pytest.raises(ClusterError, match="has had no worker"):
        streampack.build(source, out, scheduler=own_cluster.address, **OPTIONS)

    stuck = own_cluster.add_worker(signal.SIGSTOP, at=1)
    flags = ["--dtype", "f16", "--incremental", "--scheduler", own_cluster.address]
    with subprocess.Popen(
        [*COMMAND, "build", source, "-o", out, *flags], stderr=subprocess.PIPE, text=True
    ) as build:
        wait_until(stuck.is_stopped)
        own_cluster.client.close()
        own_cluster.scheduler.kill()
        (message,) = build.communicate(timeout=60)[1].splitlines()
    assert (build.returncode, "lost the scheduler" in message) == (2, True)
    assert stored(out) == cast(model(), np.float16)


def test_a_scheduler_that_falls_silent(own_cluster, source, out, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_TIMEOUT", 1)
    own_cluster.add_worker()
    own_cluster.client.close()
    with pytest.raises(ClusterError, match="lost the scheduler"):
        streampack.build(
            source,
            out,
            scheduler=own_cluster.address,
            progress=lambda *_: own_cluster.scheduler.send_signal(signal.SIGSTOP),
            **OPTIONS,
        )
