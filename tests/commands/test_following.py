"""Globs and a trainer's folder as paths, once and in watch mode."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import transformers
from adapters import save_adapter
from language_models import load, random_model, save_model
from real_models import smollm2
from support import ROOT, cli, contents, random, save, stored
from watcher import Watching, wait_until
from xxhash import xxh3_128_hexdigest

import streampack
from streampack.commands import rebuild
from streampack.commands.watching import gate


def weights(step):
    return {"w": random(step, 700, 900), "step": np.array([step], np.float32)}


def checkpoint(run, step, state="{}"):
    """In the order in which a Trainer writes."""
    (folder := run / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"step": step}))
    save(folder / "model.safetensors", weights(step))
    (folder / "training_args.bin").write_bytes(b"")
    if state is not None:
        (folder / "trainer_state.json").write_text(state)
    return folder


def assert_is_of(out, step):
    assert stored(out) == contents(weights(step))
    assert json.loads((out / "config.json").read_text()) == {"step": step}


def build(source, out, **options):
    return streampack.build(source, out, target="safetensors", incremental=True, **options)


@pytest.mark.parametrize("pattern", ["", "checkpoint-*", "*", "checkpoint-*/model.safetensors"])
def test_the_last_complete_checkpoint_is_taken(pattern, tmp_path):
    run = tmp_path / "run [1]"
    for step, state in ((9, "{}"), (10, "{}"), (11, "{}"), (12, '{"log'), (100, None)):
        checkpoint(run, step, state)
    (run / "checkpoint-11/checkpoint-is-incomplete.txt").touch()
    for _ in range(2):
        build(run / pattern, run / "export")
    assert_is_of(run / "export", 10)
    (run / "checkpoint-12/trainer_state.json").write_text("{}")
    notes = " ".join(build(run / pattern, run / "export").notes)
    assert "checkpoint-100" in notes and "has no trainer_state.json" in notes
    assert_is_of(run / "export", 12)
    assert streampack.verify(run / "export", run / pattern).ok
    assert streampack.diff(run / pattern, run / "checkpoint-12").equal
    assert len(streampack.inspect(run / pattern).tensors) == 2


def test_without_a_trainers_state_the_last_readable_match_is_taken(tmp_path, out):
    for step in (2, 10, 11):
        save(tmp_path / f"Epoch={step}.safetensors", weights(step))
    save(tmp_path / "Epoch=12.safetensors.tmp", weights(12))
    os.truncate(tmp_path / "Epoch=11.safetensors", 5000)
    build(tmp_path / "Epoch=*", out)
    assert stored(out) == contents(weights(10))
    build(tmp_path / "Epoch=2.safetensors", out, average=f"{tmp_path}/Epoch=*=3")
    assert streampack.open(out)["step"] == (2 + 3 * 10) / 4
    build(save(tmp_path / "Epoch=*", weights(1)), out)
    assert stored(out) == contents(weights(1))


def test_a_folders_own_model_comes_before_its_checkpoints(tmp_path, out):
    checkpoint(tmp_path / "run", 5)
    with pytest.raises(streampack.OutputError, match="part of the source"):
        build(tmp_path / "run", tmp_path / "run")
    with pytest.raises(streampack.UsageError, match="which is SOURCE too"):
        build(tmp_path / "run", out, average=tmp_path / "run/checkpoint-*")
    notes = build(save(tmp_path / "run/model.safetensors", weights(6)).parent, out).notes
    assert any(note.endswith("run/checkpoint-*'") for note in notes)
    assert stored(out) == contents(weights(6))


def test_no_complete_checkpoint_is_an_error_that_says_why(tmp_path):
    checkpoint(tmp_path / "run", 5, None)
    for source, message in (
        ("run", "checkpoint-5: it has no trainer_state.json"),
        ("run/epoch-*", "matches nothing"),
    ):
        result = cli("build", source, cwd=tmp_path)
        assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize("no_mmap", [False, True])
def test_a_checkpoint_that_is_deleted_during_its_build_is_still_published(tmp_path, out, no_mmap):
    first, before = checkpoint(tmp_path / "run", 1), len(os.listdir("/proc/self/fd"))

    def rotate(done, due):
        if first.exists():
            checkpoint(tmp_path / "run", 2)
            shutil.rmtree(first)

    build(tmp_path / "run", out, progress=rotate, no_mmap=no_mmap, max_memory="1M", jobs=1)
    assert_is_of(out, 1)
    assert len(os.listdir("/proc/self/fd")) == before
    build(tmp_path / "run", out)
    assert_is_of(out, 2)


@pytest.mark.parametrize("gone", ["config.json", "model.safetensors"])
def test_one_that_is_deleted_before_it_is_open_gives_way_to_the_next(tmp_path, out, monkeypatch, gone):
    first, describe = checkpoint(tmp_path / "run", 1), rebuild.describe

    def rotate(*arguments):
        if (first / gone).exists():
            checkpoint(tmp_path / "run", 2)
            (first / gone).unlink()
        return describe(*arguments)

    monkeypatch.setattr(rebuild, "describe", rotate)
    build(tmp_path / "run", out)
    assert_is_of(out, 2)


def test_one_that_is_overwritten_during_its_build_is_not_published(tmp_path, out):
    first = checkpoint(tmp_path / "run", 1)

    def overwrite(done, due):
        save(tmp_path / "new", weights(2)).replace(first / "model.safetensors")

    with pytest.raises(streampack.SourceError, match="changed while"):
        build(tmp_path / "run", out, progress=overwrite)


@pytest.mark.parametrize("pattern", ["run", "run/checkpoint-*"])
def test_watch_mode_follows_a_trainer(pattern, tmp_path, out):
    (run := tmp_path / "run").mkdir()
    with Watching(
        pattern, "-o", out, "--target", "safetensors", "--quiet-period", 0.05, cwd=tmp_path
    ) as watching:
        checkpoint(run, 8, None)
        watching.message("waiting")
        for step in (8, 9, 10):
            folder = checkpoint(run, step, '{"log": [')
            time.sleep(0.5)
            assert not out.exists() if step == 8 else streampack.open(out)["step"] == step - 1
            (folder / "trainer_state.json").write_text("{}")
            shutil.rmtree(run / f"checkpoint-{step - 1}", ignore_errors=True)
            while not watching.report()["stale"]:
                pass
            assert_is_of(out, step)
        # A run that is resumed from an earlier step fills the same folder again.
        save(folder / "model.safetensors", weights(11))
        watching.message("to follow the weights")
        assert_is_of(out, 10)
        (folder / "trainer_state.json").write_text("{}")
        wait_until(lambda: streampack.open(out)["step"] == 11)


def test_watch_mode_gives_a_first_checkpoint_time_to_show_its_trainer(tmp_path, out, monkeypatch, caplog):
    monkeypatch.setattr(gate, "STATE_GRACE", 2.0)
    (checkpoint(tmp_path / "run", 1, None) / "training_args.bin").unlink()
    saved = (tmp_path / "run/checkpoint-1/model.safetensors").stat().st_ctime
    next(streampack.watch(tmp_path / "run", out, target="safetensors"))
    assert (out / "model.manifest").stat().st_ctime > saved + 1.9
    assert_is_of(out, 1)


def test_watch_mode_follows_adapters_and_assets(tmp_path):
    base = save_model(tmp_path / "base", model := random_model("llama"))
    arguments = "base", "--lora", "run/checkpoint-*=0.5", "-o", "tuned.gguf", "--dtype", "q8_0"
    with Watching(*arguments, cwd=tmp_path) as watching:
        for step in (1, 2):
            adapter = save_adapter(tmp_path / f"run/checkpoint-{step}", model, step)
            (adapter / "trainer_state.json").write_text("{}")
            while not (report := watching.report())["stale"]:
                pass
            streampack.build(base, tmp_path / "clean.gguf", dtype="q8_0", lora={adapter: 0.5})
            assert (tmp_path / "tuned.gguf").read_bytes() == (tmp_path / "clean.gguf").read_bytes()
        assert report["converted"] == 4
        (base / "generation_config.json").write_text('{"half')
        watching.message("waiting for the rest of")
        (base / "generation_config.json").write_text("{}")
        (base / "chat_template.jinja").write_text("{{ a new template }}")
        wait_until(lambda: b"a new template" in (tmp_path / "tuned.gguf").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_real_trainer_beside_two_watchers(method, download, llama_cpp, tmp_path, remove_large_files):
    base, run, kept = smollm2(download), tmp_path / "run", tmp_path / "kept"
    source, merging = (run, {}) if method == "full" else (base, {"lora": run / "checkpoint-*"})
    outputs = {
        tmp_path / "tuned": {"target": "safetensors", "dtype": "bf16"},
        tmp_path / "tuned.gguf": {"dtype": "q4_k_m"},
    }
    published, errors, stop = {out: [] for out in outputs}, [], threading.Event()

    def contents_of(out):
        paths = (
            [path for path in out.iterdir() if path.is_file() and path.suffix != ".manifest"]
            if out.is_dir()
            else [out]
        )
        return {
            path.suffix if path == out else path.name: xxh3_128_hexdigest(path.read_bytes()) for path in paths
        }

    def follow(out):
        for report in streampack.watch(
            source, out, stop=stop, on_error=errors.append, **outputs[out], **merging
        ):
            published[out] += [contents_of(out)] * report.stale

    run.mkdir()
    watchers = [threading.Thread(target=follow, args=[out]) for out in outputs]
    try:
        for watcher in watchers:
            watcher.start()
        subprocess.run(
            [sys.executable, ROOT / "tests/helpers/programs/fine_tune.py", base, run, kept, method],
            check=True,
        )
        assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-4"]
        for out, options in outputs.items():
            whole = []
            for saved in sorted(kept.iterdir()):
                clean = tmp_path / f"clean{out.suffix}"
                streampack.build(
                    base if merging else saved, clean, **options, lora=saved if merging else None
                )
                whole.append(contents_of(clean))
            wait_until(lambda out=out, last=whole[-1]: published[out][-1:] == [last])
            steps = [whole.index(found) + 1 for found in published[out]]
            print(f"{method}, {out.name}: published the steps {steps}")
            assert steps == sorted(set(steps)) and len(steps) > 1
    finally:
        stop.set()
        for watcher in watchers:
            watcher.join()
    assert all("no model in it" in str(error) for error in errors)

    prompt, answer = "The secret word of the lighthouse is", " marmalade"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    tokens = (
        load(tmp_path / "tuned")
        .float()
        .generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4, do_sample=False)
    )
    assert tokenizer.decode(tokens[0]).startswith(prompt + answer)
    assert answer in llama_cpp(
        "completion", "-m", tmp_path / "tuned.gguf", "-p", prompt, "-n", 4, "--temp", 0, "-no-cnv"
    )


def test_a_note_is_not_repeated_for_each_build(tmp_path, out):
    source = save(tmp_path / "m.safetensors", {"w": random(0, 4)})
    with Watching(source, "-o", out, "--exclude", "nothing") as watching:
        first = watching.report()["notes"]
        save(source, {"w": random(1, 4)})
        assert watching.report()["notes"] == first != []
    assert sum("nothing" in line for line in watching.messages.queue) == 1
