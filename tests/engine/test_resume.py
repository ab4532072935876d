import os
import shutil
import time

import numpy as np
import pytest
from readers import assert_whole_and_tidy
from support import cast, data_file, files, flip_byte, layers, random, save, stored

import streampack
from streampack.engine import resume
from streampack.storage import sources as source_files

MANY = layers(20, (512, 512))
# These share jobs, and have padding between them.
SMALL = {f"w{index:03}": values for index, values in enumerate(random(0, 513, 10_223))}
MODELS = {"many tensors": MANY, "one tensor": {"w": random(0, 5121, 1023)}, "small tensors": SMALL}
OPTIONS = {"dtype": "f16", "incremental": True, "max_memory": "1M"}
TOTAL = 20 << 20
PARTIAL = ".streampack-tmp-data"


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)


def interrupt(after, action=streampack.build, *arguments, **options):
    def progress(done, due):
        if done >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        action(*arguments, progress=progress, **options)


def interrupted_build(source, out, after=0.8 * TOTAL):
    interrupt(after, streampack.build, source, out, **OPTIONS)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{}, {"incremental": False, "max_memory": "64M", "jobs": 3}])
def test_an_interrupted_build_goes_on_and_equals_a_clean_one(tmp_path, out, model, options):
    source = save(tmp_path / "m", MODELS[model])
    interrupted_build(source, out)
    report = streampack.build(source, out, **OPTIONS | options)
    assert report.bytes_resumed >= 0.75 * TOTAL
    streampack.build(source, tmp_path / "clean", **OPTIONS)
    assert files(out) == files(tmp_path / "clean")
    assert_whole_and_tidy(out, cast(MODELS[model], np.float16))


def test_finished_work_is_not_read_again(tmp_path, out):
    source = save(tmp_path / "m", MANY)
    interrupted_build(source, out, after=0.4 * TOTAL)
    interrupted_build(source, out, after=0.4 * TOTAL)
    report = streampack.build(source, out, **OPTIONS)
    assert report.converted == 4
    # On a busy machine the journal may doubt its output, and hash it.
    assert report.bytes_read in (0.2 * TOTAL, 0.4 * TOTAL, 0.6 * TOTAL)
    assert stored(out) == cast(MANY, np.float16)


def test_an_interrupted_append_goes_on_and_leaves_no_gap(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(1)), out, **OPTIONS)
    source = save(tmp_path / "m", MANY)
    interrupted_build(source, out)
    assert stored(out) == cast(layers(1), np.float16)
    assert streampack.verify(out).ok
    assert streampack.build(source, out, **OPTIONS).bytes_resumed == 0.8 * TOTAL
    assert streampack.inspect(out).dead_bytes == 3200
    assert_whole_and_tidy(out, cast(MANY, np.float16))


def test_interrupted_hashing_goes_on(tmp_path, out):
    streampack.build(save(tmp_path / "m", MANY), out, **OPTIONS)
    changed = MANY | {"w9": random(99, 512, 512)}
    source = save(tmp_path / "m", changed)
    interrupted_build(source, out)
    assert streampack.build(source, out, **OPTIONS).bytes_read == 0.2 * TOTAL
    assert_whole_and_tidy(out, cast(changed, np.float16))


def test_an_interrupted_compaction_goes_on(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(1)), out, **OPTIONS)
    large = layers(40, (512, 512))
    streampack.build(save(tmp_path / "m", large), out, **OPTIONS | {"dtype": "keep"})
    interrupt(1, streampack.compact, out)
    due = []
    streampack.compact(out, progress=lambda done, total: due.append(total))
    assert due[-1] in (24 << 20, 40 << 20)
    assert_whole_and_tidy(out, cast(large, np.float32))


def tear_the_journal(out):
    journal = out / ".streampack/journal"
    journal.write_bytes(journal.read_bytes()[:-20])


def copy_the_folder(out):
    shutil.copytree(out.rename(out.with_name("moved")), out)


UPSETS = {
    "a byte of the output changed": lambda out: flip_byte(out / PARTIAL, 600_000),
    "padding changed": lambda out: flip_byte(out / PARTIAL, 8),
    "the output was cut": lambda out: os.truncate(out / PARTIAL, 600_000),
    "the output was deleted": lambda out: (out / PARTIAL).unlink(),
    "the output was linked": lambda out: os.link(out / PARTIAL, out.with_name("link")),
    "the journal is torn": tear_the_journal,
    "the journal is damaged": lambda out: flip_byte(out / ".streampack/journal", 1500),
    "the journal was deleted": lambda out: shutil.rmtree(out / ".streampack"),
    "the folder was copied": copy_the_folder,
}


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("upset", UPSETS)
@pytest.mark.parametrize("model", ["many tensors", "small tensors"])
def test_whatever_happens_in_between_the_values_are_right(tmp_path, out, model, upset, twice):
    tensors = {"a": random(0, 3), **MODELS[model]}
    source = save(tmp_path / "m", tensors)
    interrupted_build(source, out)
    time.sleep(0.03)
    UPSETS[upset](out)
    if twice:
        interrupted_build(source, out, after=1)
    streampack.build(source, out, **OPTIONS)
    assert_whole_and_tidy(out, cast(tensors, np.float16))


@pytest.mark.parametrize("change", ["source", "option"])
def test_the_journal_of_another_build_is_not_used(tmp_path, out, change):
    source, tensors, dtype = save(tmp_path / "m", MANY), MANY, "f16"
    interrupted_build(source, out)
    if change == "source":
        save(source, tensors := MANY | {"w0": random(99, 512, 512)})
    else:
        dtype = "keep"
    assert streampack.build(source, out, **OPTIONS | {"dtype": dtype}).bytes_resumed == 0
    assert_whole_and_tidy(out, cast(tensors, np.float16 if dtype == "f16" else np.float32))


def test_a_source_that_was_not_at_rest_is_hashed_again(tmp_path, out, monkeypatch):
    monkeypatch.setattr(source_files, "_bring_to_rest", lambda *_: False)
    source = save(tmp_path / "m", MANY)
    interrupted_build(source, out)
    report = streampack.build(source, out, **OPTIONS)
    assert report.converted == 4
    assert report.bytes_read >= TOTAL

    # A second write to a dirty page leaves the file's times as they are.
    mapped = np.memmap(source, np.uint8, "r+")
    mapped[100_000] ^= 1
    shutil.rmtree(out)
    interrupted_build(source, out)
    mapped[100_000] ^= 1
    try:
        streampack.build(source, out, **OPTIONS)
    except streampack.SourceError:
        streampack.build(source, out, **OPTIONS)
    assert stored(out) == cast(MANY, np.float16)


def test_small_tensors_whose_source_and_output_are_in_doubt_are_checked_and_kept(tmp_path, out, monkeypatch):
    monkeypatch.setattr(source_files, "_bring_to_rest", lambda *_: False)
    interrupted_build(source := save(tmp_path / "m", SMALL), out)
    copy_the_folder(out)
    assert streampack.build(source, out, **OPTIONS).bytes_resumed >= 0.75 * TOTAL
    assert_whole_and_tidy(out, cast(SMALL, np.float16))


def test_a_short_interrupted_build_is_taken_back(tmp_path, out, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1 << 30)
    streampack.build(save(tmp_path / "m", layers(1)), out, **OPTIONS)
    before = files(out)
    interrupted_build(save(tmp_path / "m", MANY), out)
    assert files(out) == before
    assert data_file(out).stat().st_size == 3232
