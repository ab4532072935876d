"""URLs as users paste them, and servers that say in odd ways what they have."""

import base64
import json
import multiprocessing
import os
import shutil

import numpy as np
import pytest
from support import cli, contents, files, layers, random, save, stored
from writers import WRITERS

import streampack
from streampack.engine import resume


def constant(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    return save(path, {"w": np.full(50_000, value, np.float32)})


def test_a_weight_may_follow_a_query(site, out):
    constant(site.root / "a", 1), constant(site.root / "b", 5)
    for query, mean in (("download=true=3", 4), ("version=3", 3)):
        streampack.build(f"{site.url}/a", out, target="pack", average=f"{site.url}/b?{query}")
        assert stored(out) == contents({"w": np.full(50_000, mean, np.float32)})


def test_two_files_that_only_a_query_tells_apart_are_refused(site, out):
    constant(site.root / "m", 1)
    first, second = (f"{site.url}/m?sha={number}" for number in "ab")
    with pytest.raises(streampack.UsageError, match="apart from their queries"):
        streampack.build(first, out, average=second)
    with pytest.raises(streampack.UsageError, match="apart from their queries"):
        streampack.diff(first, second)


def test_each_folder_gets_its_own_password(site, out):
    constant(site.root / "a/model.safetensors", 1), constant(site.root / "b/model.safetensors", 3)

    def guard(handler):
        expected = "Basic " + base64.b64encode(f"{handler.path[1]}:secret".encode()).decode()
        return handler.headers.get("Authorization") != expected and handler.answer(401)

    site.intercept = guard
    first, second = (site.url.replace("://", f"://{name}:secret@") + f"/{name}/" for name in "ab")
    streampack.build(first, out, target="pack", average=second)
    assert stored(out) == contents({"w": np.full(50_000, 2, np.float32)})


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "s3://id:SECRET@bucket/key"],
        ["inspect", "hf://owner/name?token=SECRET"],
        ["inspect", " http://user:SECRET@127.0.0.1:1/m"],
        ["http://127.0.0.1:1/m?X-Amz-Signature=SECRET"],
        ["build", "m", "http://user:SECRET@127.0.0.1:1/m"],
    ],
)
def test_a_mistyped_command_repeats_no_secret(words):
    result = cli(*words)
    assert result.returncode == 2 and "error" in result.stderr and "SECRET" not in result.stderr


@pytest.mark.parametrize(
    ("name", "value"), [("ALL_PROXY", "socks://127.0.0.1:1"), ("SSL_CERT_FILE", "/missing")]
)
def test_a_setting_that_cannot_be_used_is_named(site, name, value):
    result = cli("inspect", f"{site.url}/m", env=os.environ | {name: value})
    assert result.returncode == 2 and name in result.stderr


@pytest.mark.parametrize(
    "answer", [{"status": 400}, {"status": 200, "body": b"<p>", "Content_Type": "text/html"}]
)
def test_a_web_folder_gives_the_files_of_a_local_one(site, small_llama, tmp_path, out, answer):
    folder = shutil.copytree(small_llama, site.root / "m")
    (folder / "1_Pooling").mkdir()
    for name in ("modules.json", "1_Pooling/config.json", "processor_config.json", "sentencepiece.bpe.model"):
        (folder / name).write_text("{}")
    known = {f"/m/{path.relative_to(folder)}" for path in folder.rglob("*")}
    site.intercept = lambda handler: handler.path not in known and handler.answer(**answer)
    streampack.build(folder, tmp_path / "local", target="safetensors")
    streampack.build(f"{site.url}/m/", out, target="safetensors")
    assert files(out) == files(tmp_path / "local") and (out / "1_Pooling/config.json").exists()


def test_a_link_that_expires_keeps_the_finished_work(site, out, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1 << 20)
    size = save(site.root / "m", weights := layers(8, (700, 900))).stat().st_size

    def expire(done, due):
        if done > 0.7 * size:
            site.intercept = lambda handler: "sig=old" in handler.path and handler.answer(403)

    with pytest.raises(streampack.SourceError, match="has not expired"):
        streampack.build(f"{site.url}/m?se=1&sig=old", out, target="pack", progress=expire, max_memory="1M")
    site.fetched()
    streampack.build(f"{site.url}/m?se=2&sig=new", out, target="pack", max_memory="1M")
    assert site.fetched() < size / 2 and stored(out) == contents(weights)


@pytest.mark.parametrize("kind", ["torch", "npz"])
def test_listing_an_archive_fetches_little_of_it(site, kind):
    WRITERS[kind](site.root / "m", {f"w{index}": random(index, 30_000) for index in range(100)})
    assert len(streampack.inspect(f"{site.url}/m").tensors) == 100
    assert site.fetched() < 0.04 * (site.root / "m").stat().st_size


def test_a_weak_tag_of_a_mirror_hides_no_new_commit(hub, out):
    hub.lists_sizes = False
    size = constant(hub.root / "c1/model.safetensors", 1).stat().st_size
    hub.intercept = lambda handler: (
        handler.command == "HEAD" and handler.answer(200, Content_Length=size, ETag='W/"0"')
    )
    streampack.build("hf://models/owner/name", out, target="pack")
    constant(hub.root / "c2/model.safetensors", 2)
    assert streampack.build("hf://owner/name", out, target="pack", incremental=True).converted == 1


@pytest.mark.parametrize("lists_sizes", [True, False])
@pytest.mark.parametrize("is_trainers", [True, False])
def test_an_outage_does_not_pass_for_an_unfinished_checkpoint(hub, out, is_trainers, lists_sizes):
    for step in (1, 2):
        folder = constant(hub.root / f"c1/checkpoint-{step}/model.safetensors", step).parent
        if is_trainers:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    hub.lists_sizes = lists_sizes
    hub.intercept = lambda handler: "checkpoint-2" in handler.path and handler.answer(503)
    with pytest.raises(streampack.SourceError, match="after 8 attempts"):
        streampack.build("hf://owner/name", out)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_its_own_requests(site):
    constant(site.root / "m", 1)
    streampack.inspect(url := f"{site.url}/m")
    child = multiprocessing.get_context("fork").Process(target=streampack.inspect, args=[url], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
