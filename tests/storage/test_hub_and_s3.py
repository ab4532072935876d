"""hf:// against a stand-in for the Hub, and s3:// against moto."""

import shutil
from functools import cache

import botocore.session
import pytest
import torch
from adapters import save_adapter
from language_models import load, random_model, save_model
from moto.server import ThreadedMotoServer
from servers import Server
from support import cli, contents, files, layers, random, save, stored

import streampack
from streampack.engine import resume

MODEL = "hf://owner/name"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its query and key weights, which GGUF rearranges, have several chunks and are most of it."""
    model = random_model(
        "llama", hidden_size=1152, head_dim=192, num_attention_heads=6, num_key_value_heads=6
    )
    return save_model(tmp_path_factory.mktemp("wide"), model.bfloat16(), max_shard_size="9MB")


def weights_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("server", ["plain", "mirror", "redirecting", "redirecting mirror"])
def test_a_gguf_has_the_bytes_of_a_local_build_and_each_weight_is_fetched_once(hub, wide, tmp_path, server):
    shutil.copytree(wide, hub.root / "c1")
    hub.lists_sizes, hub.tags = ("mirror" not in server), "head only"
    streampack.build(wide, tmp_path / "local.gguf", dtype="q8_0")
    with Server(hub.root) as store:
        hub.store = store if "redirecting" in server else None
        streampack.build(MODEL, tmp_path / "remote.gguf", dtype="q8_0")
        assert (hub.store or hub).fetched(".safetensors") <= 1.02 * weights_of(wide)
        assert not streampack.build(MODEL, tmp_path / "remote.gguf", dtype="q8_0", incremental=True).stale
        assert {name for name, _ in (hub.store or hub).sent} <= {"config.json"}
    assert (tmp_path / "remote.gguf").read_bytes() == (tmp_path / "local.gguf").read_bytes()
    assert streampack.build(wide, tmp_path / "remote.gguf", dtype="q8_0", incremental=True).converted == 0
    assert all(request.headers["Authorization"] == "Bearer hf_secret" for request in hub.requests)
    assert not any("Authorization" in request.headers for request in store.requests)


def test_stacked_experts_in_small_units_and_a_resumed_build_are_fetched_once(hub, tmp_path, monkeypatch):
    folder = save_model(hub.root / "c1", random_model("mixtral", intermediate_size=3001, num_local_experts=5))
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1 << 20)

    def interrupt(done, due):
        if done > 0.7 * weights_of(folder):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streampack.build(MODEL, tmp_path / "m.gguf", progress=interrupt, max_memory="1M")
    hub.fetched()
    report = streampack.build(MODEL, tmp_path / "m.gguf", max_memory="1M")
    assert report.bytes_resumed > weights_of(folder) / 2 > hub.fetched(".safetensors")
    assert streampack.verify(tmp_path / "m.gguf", folder).ok
    assert streampack.build(folder, tmp_path / "m.gguf", incremental=True).converted == 0


def test_a_build_reads_one_commit_and_the_next_fetches_only_the_changed_file(hub, wide, out):
    shutil.copytree(wide, hub.root / "c1")
    shard = max(wide.glob("*.safetensors")).name

    def push(done, due):
        if not (hub.root / "c2").exists():
            with (shutil.copytree(wide, hub.root / "c2") / shard).open("r+b") as file:
                file.seek(-2, 2)
                file.write(b"\1\1")

    streampack.build(MODEL, out, target="safetensors", progress=push, max_memory="2M")
    assert streampack.verify(out, wide).ok and load(out).dtype == torch.bfloat16
    hub.fetched()
    assert streampack.build(MODEL, out, target="safetensors", incremental=True).converted == 1
    assert {name for name, _ in hub.sent if name.endswith(".safetensors")} == {shard}
    for revision, changes in (("main", 0), ("c1", 1), ("refs/pr/1", 1)):
        assert len(streampack.diff(f"{MODEL}@{revision}", hub.root / "c2").changed) == changes


def test_an_adapter_and_a_file_in_a_repository(hub, tmp_path, out):
    base = save_model(hub.root / "c1" / "base", model := random_model("llama"))
    adapter = save_adapter(
        hub.root / "c1" / "lora", model, use_dora=True, target_modules=["embed_tokens", "q_proj"]
    )
    streampack.build(base, tmp_path / "local", target="safetensors", lora={adapter: 0.5})
    result = cli(
        "build",
        f"{MODEL}/base/model.safetensors",
        "--lora",
        f"{MODEL}/lora=0.5",
        "--target",
        "safetensors",
        "-o",
        out,
    )
    assert result.returncode == 0, result.stderr
    assert files(out) == files(tmp_path / "local")
    assert not any(b"hf_secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_link_that_expires_is_asked_for_again(hub, wide, out):
    shutil.copytree(wide, hub.root / "c1")
    with Server(hub.root) as hub.store:
        hub.store.intercept = lambda handler: len(hub.store.requests) == 12 and handler.answer(403)
        streampack.build(MODEL, out, target="pack", max_memory="2M")
        assert len(hub.requests) < len(hub.store.requests) / 2
    assert streampack.verify(out, wide).ok


@pytest.mark.parametrize(
    ("source", "status", "code", "message"),
    [
        ("hf://owner/other", None, None, "does not exist, or is private; check its name"),
        (MODEL, 401, "RepoNotFound", "is private.*token"),
        (MODEL, 403, "GatedRepo", "is gated; accept its terms.*hf auth login"),
        (f"{MODEL}@v9", None, None, "no branch, tag or commit 'v9'"),
        (f"{MODEL}/other.gguf", None, None, "other.gguf is missing"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_message(hub, out, source, status, code, message):
    (hub.root / "c1").mkdir()
    save(hub.root / "c1/model.safetensors", layers(1))
    # A gated model shows its listing, and keeps its files.
    is_closed = lambda handler: status and (code != "GatedRepo" or "resolve" in handler.path)  # noqa: E731
    hub.intercept = lambda handler: is_closed(handler) and handler.answer(status, X_Error_Code=code)
    with pytest.raises(streampack.SourceError, match=message):
        streampack.build(source, out)


@pytest.fixture(scope="module")
def moto():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def upload(moto, monkeypatch, tmp_path):
    settings = {
        "ENDPOINT_URL": moto,
        "ACCESS_KEY_ID": "id",
        "SECRET_ACCESS_KEY": "s3-secret",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = botocore.session.get_session().create_client("s3")
    client.create_bucket(Bucket="models")

    def put(folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            client.put_object(
                Bucket="models", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes()
            )
        return f"s3://models/{prefix}"

    return put


def test_a_folder_in_s3(upload, wide, tmp_path, out):
    url = upload(wide, "a b/wide")
    streampack.build(url, out, target="safetensors", dtype="f16")
    streampack.build(wide, tmp_path / "local", target="safetensors", dtype="f16")
    assert files(out) == files(tmp_path / "local")
    assert (
        streampack.build(f"{url}/", out, target="safetensors", dtype="f16", incremental=True).bytes_read == 0
    )
    for source, message in (("s3://none/m", "no bucket s3://none"), ("s3://models/none", "is missing")):
        with pytest.raises(streampack.SourceError, match=message):
            streampack.inspect(source)


def test_a_trainers_folder_in_s3_and_an_object_that_changes_midway(upload, tmp_path, out):
    for step in (9, 10, 11):
        (folder := tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        save(folder / "model.safetensors", {"w": random(step, 2000, 900)})
        (folder / "trainer_state.json").write_text("{" if step == 11 else "{}")
    url = upload(tmp_path / "run", "run")
    for source in (url, f"{url}/checkpoint-*"):
        streampack.build(source, out, target="pack")
        assert stored(out) == contents({"w": random(10, 2000, 900)})
    overwrite = cache(lambda: upload(tmp_path / "run/checkpoint-9", "run/checkpoint-10"))
    with pytest.raises(streampack.SourceError, match="changed while"):
        streampack.build(url, out, max_memory="1M", progress=lambda *_: overwrite())


def test_s3_faults_are_retried_and_a_refusal_names_the_settings(site, upload, monkeypatch, out):
    """The plain server stands in for a store that lists nothing, and breaks its replies."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url)
    (site.root / "models").mkdir()
    save(site.root / "models/m", weights := layers(2, (500, 500)))

    def fail(handler):
        handler.cut_after = 300_000
        return ("list-type" in handler.path and handler.answer(403)) or (
            len(site.requests) % 3 == 0 and handler.answer(503)
        )

    site.intercept = fail
    streampack.build("s3://models/m", out, target="pack")
    assert stored(out) == contents(weights)
    site.intercept = lambda handler: handler.answer(403)
    with pytest.raises(streampack.SourceError, match="AWS_PROFILE"):
        streampack.inspect("s3://models/m")
