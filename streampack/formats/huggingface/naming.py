"""What the names of checkpoint files mean to the libraries that write them. Letter case does not matter."""

import re
from collections.abc import Collection, Iterable
from itertools import count
from typing import NamedTuple

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".npz", ".npy", ".pb", ".pbtxt")
# What transformers and then diffusers look for in a folder, in their order.
STANDARD_SAFETENSORS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
STANDARD_PICKLES = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)

# The model types whose layers are transformers' Conv1D, which stores a weight as [in, out].
TRANSPOSED_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer"
# In the header of a safetensors file that holds one process's pieces of the tensors.
SHARDING_INFO = "DCP_SHARDING_INFO"
# Where accelerate saves the model as a distributed checkpoint.
FSDP_FOLDER = "pytorch_model_fsdp_0"

# A variant, such as "fp16", or a shard number may follow these stems.
STANDARD_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")

# A variant can stand before the suffix or after "index": model.safetensors.index.fp16.json.
_INDEX = re.compile(r".+(\.safetensors|\.bin|\.pth?|\.ckpt|\.np[yz])\.index(\.[^.]+)?\.json", re.IGNORECASE)
_SUFFIX = r"(?:\D.*)?\.(?:safetensors|bin|pth?|ckpt)"
_NUMBERED = re.compile(rf"(.*\D|)(\d{{1,9}})([-_. ]?of[-_. ]?(\d{{1,9}}){_SUFFIX})", re.IGNORECASE)
_COUNTED = re.compile(
    r"(.*(?:model(?=.?\d{5})|part|shard|weights)[-_.]?)(0\d{1,8})(\.safetensors)", re.IGNORECASE
)
# After these words, a number such as "3-of-10" counts training progress, not shards.
_PROGRESS = re.compile(r"(epoch|fold|iter|iteration|run|seed|step|trial)[-_. ]?$", re.IGNORECASE)
# One process's share of tensor-parallel or sharded training.
_RANK = re.compile(r"(?<![a-z])rank[-_]?\d|^consolidated\.\d|[-_](mp|tp|pp)_?\d|model_states", re.IGNORECASE)
# A model's name can mention its optimizer, so these words must start the name. DeepSpeed's and Megatron's
# files, on the last line, are the exceptions.
_TRAINING_STATE = re.compile(
    r"""(
        (rank\d+(-of-\d+)?[-_])?
        (optimi[sz]er|optim|(lr_)?sched(uler)?|rng(_state)?|random_states?|training_args|dl_state)
        \d*([-_.](?!.*(model|weights)).*)?
        | ((grad_)?scaler|sampler)([-_]?\d+)?
        | .*_optim_states | distrib_optim
    )\.(safetensors|bin|pth?|ckpt|npz)""",
    re.IGNORECASE | re.VERBOSE,
)


class Shard(NamedTuple):
    """A name such as model-00002-of-00003.safetensors, taken apart."""

    before: str
    digits: str
    after: str
    total: int | None

    @property
    def series(self) -> tuple[str, str]:
        return self.before.lower(), self.after.lower()


def ending(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def indexes(names: Iterable[str], *suffixes: str) -> list[str]:
    """The indexes of shards that have one of these suffixes."""
    return [
        name
        for name in ending(names, ".json")
        if (match := _INDEX.fullmatch(name)) and match[1].lower() in suffixes
    ]


def shard(name: str) -> Shard | None:
    if (match := _NUMBERED.fullmatch(name)) and not _PROGRESS.search(match[1]):
        return Shard(match[1], match[2], match[3], int(match[4]))
    return None


def is_one_series(names: Collection[str]) -> bool:
    shards = list(map(shard, names))
    return all(shards) and len({found.series for found in shards if found}) == 1


def missing_shard(names: Iterable[str]) -> str | None:
    """The name of a shard that the numbering shows to be missing.

    If the names state no total, only a gap between the numbers shows that.
    """
    by_series: dict[tuple[str, str], list[Shard]] = {}
    for name in names:
        counted = _COUNTED.fullmatch(name)
        if found := shard(name) or (counted and Shard(counted[1], counted[2], counted[3], None)):
            by_series.setdefault(found.series, []).append(found)
    for shards in by_series.values():
        numbers, (before, _, after, total) = {int(found.digits) for found in shards}, shards[0]
        # Numbering starts at 1, or now and then at 0.
        first = min(numbers) if total is None else min(*numbers, 1)
        gap = next(number for number in count(first) if number not in numbers)
        if gap < (max(numbers) if total is None else first + total):
            return f"{before}{gap:0{min(len(found.digits) for found in shards)}}{after}"
    return None


def other_ranks(name: str, names: Iterable[str]) -> list[str]:
    """If `name` is the file of one process of distributed training, the files of the others."""
    pattern = re.sub(r"\d+", "0", name)
    alike = [other for other in names if re.sub(r"\d+", "0", other) == pattern] if _RANK.search(name) else []
    # Process ranks start at 0. Without a 0, "rank" more likely means a LoRA adapter's rank.
    has_first = any(re.search(r"(?<!\d)0+(?!\d)", other) for other in alike)
    return [other for other in alike if has_first and other != name]


def other_parts(name: str, names: Iterable[str]) -> list[str]:
    """The other files of a numbered series that states no total, such as model-00001.safetensors."""
    if not _COUNTED.fullmatch(name):
        return []
    matches = {other: match.group(1, 3) for other in names if (match := _COUNTED.fullmatch(other))}
    return [other for other, series in matches.items() if other != name and series == matches.get(name)]


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None


def is_standard(name: str) -> bool:
    return name.lower() in (*STANDARD_SAFETENSORS, *STANDARD_PICKLES)


def is_weights_only(name: str) -> bool:
    """Whether the name is that of a weights file, and so not of a graph's external data."""
    return name.lower().endswith(".safetensors") or is_one_series([name])
