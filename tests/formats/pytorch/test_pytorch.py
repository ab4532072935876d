import argparse
import collections
import enum
import os
import pathlib
import pickle
import resource
import tarfile
import time
import warnings
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from support import cli, contents, stored
from writers import from_torch, rezip, write_torch_shards

import streampack
from streampack.engine import executors, reading, scratch, staging, units
from streampack.formats.pytorch import containers
from streampack.storage import inert_pickle


def tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=["zip", "legacy", "deflated"])
def save(request, tmp_path):
    def write(value, **options):
        path = tmp_path / "model.pt"
        torch.save(value, path, _use_new_zipfile_serialization=request.param != "legacy", **options)
        if request.param == "deflated":
            rezip(path)
        return path

    return write


def expect(path, out, tensors, **options):
    report = streampack.build(path, out, target="pack", **options)
    assert stored(out) == contents({name: from_torch(value) for name, value in tensors.items()})
    return report


def with_pickle(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", content)
    return path


def random_view(generator, base):
    view = base.permute(*generator.permutation(base.ndim).tolist())
    for axis, size in enumerate(view.shape):
        start = int(generator.integers(size // 2 + 1))
        view = view[(*[slice(None)] * axis, slice(start, None, int(generator.choice([1, 1, 2, 7]))))]
    if generator.random() < 0.3:
        axis = int(generator.integers(view.ndim + 1))
        view = view.unsqueeze(axis).expand(*view.shape[:axis], 3, *view.shape[axis:])
    return view.unfold(0, 2, 1) if generator.random() < 0.2 and len(view) > 1 else view


@pytest.mark.parametrize("shape", [(5, 6, 7), (1200, 1100), (9, 300, 2, 250), (1_000_003,)], ids=str)
def test_random_views_of_one_storage(save, out, shape, monkeypatch):
    monkeypatch.setattr(staging, "_BAND", 1)
    generator, base = np.random.default_rng(len(shape)), tensor(*shape)
    views = {f"v{index}": random_view(generator, base) for index in range(12)}
    expect(save(views), out, views, max_memory="1M")


@pytest.mark.parametrize("order", [(2, 1, 0), (2, 0, 1)])
def test_a_wide_transposed_tensor_is_read_by_all_threads_without_a_scratch_file(
    tmp_path, out, monkeypatch, order
):
    monkeypatch.setattr(scratch, "new_scratch", None)
    views = {"w": tensor(7, 401, 1301).permute(order)}
    torch.save(views, tmp_path / "m.pt")
    expect(tmp_path / "m.pt", out, views, max_memory="24M", jobs=3)


def test_a_band_keeps_its_scratch_file_until_it_is_read(tmp_path, out, monkeypatch):
    created, create = [], scratch.new_scratch

    def late(*arguments, **options):
        time.sleep(0.02)
        return reading.chunks(*arguments, **options)

    monkeypatch.setattr(staging, "_BAND", 1)
    monkeypatch.setattr(units, "chunks", late)
    monkeypatch.setattr(executors, "_LARGEST_ROOM", 0)
    monkeypatch.setattr(scratch, "new_scratch", lambda *given: created.append(given) or create(*given))
    # Eight bands, and two threads: one can fill a band while the other still reads.
    views = {"w": tensor(2100, 16_000).T}
    torch.save(views, tmp_path / "m.pt")
    expect(tmp_path / "m.pt", out, views, max_memory="16M", jobs=2)
    assert 2 <= len(created) < 8


def test_tied_weights_share_an_extent(save, out):
    weight = tensor(50, 60)
    report = expect(save({"a": weight, "b": weight.view(50, 60)}), out, {"a": weight, "b": weight})
    assert report.bytes_read == weight.nbytes


def test_lazy_conjugates_and_negations(save, out):
    values = torch.complex(tensor(3, 4), tensor(3, 4, seed=1))
    views = {
        "conj": values.conj(),
        "neg": values.clone().conj().imag,
        "both": values.conj().T,
        "wide": values.cdouble().T,
    }
    assert views["conj"].is_conj() and views["neg"].is_neg()
    expect(save(views), out, views)


class Marked(torch.Tensor):
    pass


class Phase(enum.Enum):
    TRAIN = "train"


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_wrappers_and_containers(save, out, protocol):
    t = [tensor(2, 3, seed=seed) for seed in range(10)]
    noted = torch.nn.Parameter(t[1])
    noted.scale = t[9]
    checkpoint = {
        "parameter": torch.nn.Parameter(t[0]),
        "noted": noted,
        "subclass": t[2].as_subclass(Marked),
        "list": [None, (t[3],)],
        7: collections.defaultdict(list, {Phase.TRAIN: t[4]}),
        ("flat", "key"): t[5],
        "namespace": argparse.Namespace(mean=t[6], rate=0.1),
        "pair": Pair(1, t[7]),
        "queue": collections.deque([t[8]]),
        "path": pathlib.PurePosixPath("/data"),
        "array": {"inner": np.arange(3.0), "set": {1, 2}},
    }
    checkpoint["itself"] = checkpoint
    names = "parameter noted subclass list.1.0 7.train flat.key namespace.mean pair.1 queue.0 noted.scale"
    report = expect(save(checkpoint, pickle_protocol=protocol), out, dict(zip(names.split(), t, strict=True)))
    assert list(report.skipped) == ["namespace.rate", "pair.0", "path", "array.inner", "array.set", "itself"]
    assert report.skipped["array.inner"] == "numpy array"
    assert all(repr(name) in report.notes[0] for name in report.skipped)


def test_a_whole_module_has_the_names_of_its_state_dict(save, out):
    shared = torch.nn.Linear(3, 3)
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), shared, shared)
    module.to(memory_format=torch.channels_last)
    expect(save(module), out, module.state_dict())
    assert expect(save(module.state_dict()), out, module.state_dict()).notes == []


def test_torchscript(tmp_path, out):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()).eval()
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(module, tensor(3))
        traced.save(tmp_path / "traced.pt")
        torch.jit.freeze(traced, optimize_numerics=False).save(tmp_path / "frozen.pt")
    assert expect(tmp_path / "traced.pt", out, module.state_dict()).skipped["code"] == "TorchScript"
    streampack.build(tmp_path / "frozen.pt", out)
    assert sorted(stored(out).values()) == sorted(
        contents({k: from_torch(v) for k, v in module.state_dict().items()}).values()
    )


def test_a_lightning_checkpoint(tmp_path, out):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    net, path = Net(argparse.Namespace(folder=tmp_path)), tmp_path / "last.ckpt"
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_steps=1, logger=False, default_root_dir=tmp_path, accelerator="cpu")
        trainer.fit(net, torch.utils.data.DataLoader(tensor(3, 4)))
        trainer.save_checkpoint(path)
    assert "optimizer_states.0.state.0.exp_avg" in [info.name for info in streampack.inspect(path).tensors]
    report = expect(path, out, net.state_dict(), subtree="state_dict")
    assert {"epoch", "hyper_parameters", "optimizer_states"} <= set(report.skipped)
    assert streampack.verify(out, path).ok
    assert streampack.diff(out, path).equal
    listed = cli("inspect", path, "--subtree", "state_dict.layer").stdout
    assert listed.startswith("weight ") and "skipped optimizer_states: outside --subtree" in listed
    with pytest.raises(streampack.UsageError, match="there are some under 'state_dict'"):
        streampack.build(path, out, subtree="model")


def test_a_bare_tensor_is_named_after_its_file(save, out):
    expect(save(tensor(4)), out, {"model": tensor(4)})


def test_without_checksums(tmp_path, out):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": tensor(3)}, tmp_path / "m")
    finally:
        torch.serialization.set_crc32_options(True)
    expect(tmp_path / "m", out, {"w": tensor(3)})


def test_big_endian(tmp_path, out):
    torch.save({"f": tensor(3, 2).T, "b": tensor(4).bfloat16(), "c": tensor(3).cfloat()}, tmp_path / "m")
    rezip(
        tmp_path / "m",
        lambda name, content: b"big" if name.endswith("byteorder") else content,
        zipfile.ZIP_STORED,
    )
    expect(tmp_path / "m", out, torch.load(tmp_path / "m"))


def test_packed_four_bit_floats(tmp_path):
    from safetensors.torch import save_file

    tensors = {"w": torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)}
    torch.save(tensors, tmp_path / "a")
    save_file(tensors, tmp_path / "b")
    assert streampack.diff(tmp_path / "a", tmp_path / "b").equal


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tensor(3, 3).to_sparse(), "is sparse"),
        (lambda: torch.nn.Parameter(tensor(3, 3).to_sparse_csr()), "is sparse"),
        (lambda: torch.quantize_per_tensor(tensor(3), 0.1, 0, torch.qint8), "is quantized"),
        (lambda: torch.empty(3, device="meta"), "is a meta tensor"),
        (lambda: torch.zeros(3, dtype=torch.complex32), "has the dtype complex32"),
    ],
)
def test_what_is_no_plain_tensor_is_refused_by_name(save, out, make, cause):
    path = save({"good": {"w": tensor(2)}, "odd": make()})
    with pytest.raises(streampack.SourceError, match=f"tensor 'odd' {cause}.*--exclude"):
        streampack.build(path, out)
    assert cause in streampack.inspect(path).skipped["odd"]
    expect(path, out, {"good.w": tensor(2)}, exclude="odd")
    expect(path, out, {"w": tensor(2)}, subtree="good")


def test_names_that_collide(save, out):
    path = save({"a.b": tensor(1), "a": {"b": tensor(2)}, "c": Attributes(d=tensor(3))})
    with pytest.raises(streampack.SourceError, match=r"'a\.b' has the name of another"):
        streampack.build(path, out)
    expect(path, out, {"c.d": tensor(3)}, exclude="a.*")


class Attributes(dict):
    """Like EasyDict, it pickles each value as an item and as an attribute."""

    def __init__(self, **values):
        super().__init__(values)
        self.__dict__.update(values)


@pytest.mark.parametrize("protocol", [2, 4])
def test_keys_that_are_no_plain_text(save, out, protocol):
    keys = {np.int64(-7): "-7", np.str_("né"): "né", b"raw": "raw", frozenset(): "key3"}
    path = save({**{key: tensor(2) for key in keys}, "vast": 1 << 3000}, pickle_protocol=protocol)
    expect(path, out, dict.fromkeys(keys.values(), tensor(2)))


@pytest.mark.parametrize("value", [np.ones(3), {"w": np.ones(3)}, argparse.Namespace(rate=1)], ids=str)
def test_a_file_without_tensors_is_no_model(save, out, value):
    with pytest.raises(streampack.SourceError, match="holds no tensor, only"):
        streampack.build(save(value), out)


def test_several_saves_in_one_file(tmp_path, out):
    with (tmp_path / "m").open("wb") as file:
        for name in "ab":
            torch.save({name: tensor(2)}, file)
    with pytest.raises(streampack.SourceError, match="several zip archives"):
        streampack.build(tmp_path / "m", out)
    (tmp_path / "m").rename(tmp_path / "__0_0.distcp")
    with pytest.raises(streampack.SourceError, match="distributed checkpoint without"):
        streampack.build(tmp_path, out)


def test_many_shared_deflated_storages_need_few_open_files(tmp_path, out):
    pairs = [tensor(2, 3, seed=seed) for seed in range(400)]
    views = {f"{row}.{index}": pair[row] for row in (0, 1) for index, pair in enumerate(pairs)}
    torch.save(views, tmp_path / "m")
    rezip(tmp_path / "m")
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (200, 200))
    assert cli("build", tmp_path / "m", "-o", out, "--jobs", "2", preexec_fn=limit).stderr == ""
    assert stored(out) == contents({name: view.numpy() for name, view in views.items()})


def test_nothing_in_the_pickle_is_run(save, tmp_path, out):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    report = expect(save({"w": tensor(2), "trap": Trap()}), out, {"w": tensor(2)})
    assert report.skipped == {"trap": "posix.mkdir"}
    assert not (tmp_path / "sprung").exists()


def doubling(levels):
    value = [tensor(1)]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: doubling(40), "repeat each other more than the limit"),
        (lambda: doubling(120), "nests more than the limit of 100"),
        (lambda: {"k" * 5000: tensor(1)}, "name above the limit"),
        (lambda: torch.zeros(1).expand(1 << 20, 1 << 20), "would expand from .* to 4.0 TiB"),
        (lambda: torch.zeros([1] * 65), "rank 65"),
    ],
)
def test_limits(tmp_path, out, make, cause):
    torch.save(make(), tmp_path / "m")
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(tmp_path / "m", out)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"]" * 2_000_000 + b".", "more than the limit of 1,000,000 values"),
        (b"N0" * 2_000_000 + b"N.", "more than the limit of 1,500,000 instructions"),
        (b"N" * (9 << 20), "above the limit of 8.0 MiB"),
        (b"\x8e" + b"\xff" * 7 + b"\x0f.", "truncated or damaged"),
        (b"})" + b"\x85" * 500_000 + b"Nsr\xff\xff\xff\xff", "truncated or damaged"),
    ],
    ids=["stack", "instructions", "size", "length", "nested key and memo"],
)
def test_pickles_that_would_exhaust_the_machine(tmp_path, out, monkeypatch, content, cause):
    monkeypatch.setattr(inert_pickle, "MAX_OPCODES", 1_500_000)
    monkeypatch.setattr(containers, "MAX_PICKLE", 8 << 20)
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(with_pickle(tmp_path / "m", content), out)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_reads_as_python_reads_it(tmp_path, protocol):
    shared = [1, -70000, 1 << 70, 2.5, "é\n", None, True]
    value = {"a": shared, ("b", 1): (shared, (), (1,), (1, 2), (1, 2, 3, 4)), 3: {}}
    (tmp_path / "p").write_bytes(pickle.dumps(value, protocol))
    with (tmp_path / "p").open("rb") as file:
        assert inert_pickle.load(file, 1 << 20).value == value


def test_a_storage_that_is_short_or_missing(tmp_path, out):
    for change, cause in (
        (lambda content: content[:-1], "reaches past the end"),
        (lambda _: None, "lacks its storage"),
    ):
        torch.save({"w": tensor(3)}, tmp_path / "m")
        rezip(tmp_path / "m", lambda name, content, f=change: f(content) if "/data/" in name else content)
        with pytest.raises(streampack.SourceError, match=f"tensor 'w' {cause}"):
            streampack.build(tmp_path / "m", out)


def test_other_containers_are_named(tmp_path, out):
    (tmp_path / "plain").write_bytes(pickle.dumps({"w": [1.0] * 9}))
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(tmp_path / "plain", "pickle")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("notes.txt", "")
    for name, cause in (("plain", "a plain pickle"), ("tar", "a tar archive"), ("zip", "holds neither")):
        with pytest.raises(streampack.SourceError, match=cause):
            streampack.build(tmp_path / name, out)


def test_folders(tmp_path, out):
    folder, arrays = tmp_path / "run", {"a": np.ones(2), "b": np.zeros(3)}
    write_torch_shards(folder, arrays)
    torch.save({"rate": 0.1}, folder / "training_args.bin")
    for _ in ("with the index", "without"):
        streampack.build(folder, out)
        assert stored(out) == contents(arrays)
        (folder / "pytorch_model.bin.index.json").unlink(missing_ok=True)
    (folder / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(streampack.SourceError, match=r"00002-of-00002\.bin is missing"):
        streampack.build(folder, out)
    (folder / "pytorch_model-00001-of-00002.bin").rename(folder / "epoch1.PT")
    torch.save({"a": torch.ones(2)}, folder / "epoch2.pt")
    with pytest.raises(streampack.SourceError, match="several models"):
        streampack.build(folder, out)
