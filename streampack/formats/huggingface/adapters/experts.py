"""Adapters for a parameter that is no module's weight, above all the stacked experts of a mixture."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from streampack.core.errors import ConversionError
from streampack.core.tensors import Tensor
from streampack.formats.huggingface.adapters.contents import Pair
from streampack.formats.huggingface.adapters.names import Names
from streampack.recipes.rearranging import stretch_of
from streampack.recipes.transposing import transposed

# transformers stacks the experts as it loads them. On disk, each has its rows in modules of these names.
_ON_DISK = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}


class Stack(NamedTuple):
    """A parameter as it is in memory."""

    parameter: str
    shape: tuple[int, int, int]  # experts, height and width
    names: list[str]  # of the base's tensors that make it up, in order

    def fits(self, pair: Pair) -> set[bool]:
        """For each way in which the pair fits, whether its product has to be transposed."""
        sizes, matrix = (pair.b.shape[0], pair.a.shape[1]), self.shape[1:]
        return {swap for swap in (False, True) if (sizes[::-1] if swap else sizes) == matrix}


class Update(NamedTuple):
    name: str
    left: Tensor
    right: Tensor
    height: int
    width: int


def stack_for(
    pair: Pair, targeted: Sequence[str], names: Names, tensors: Mapping[str, Tensor]
) -> Stack | None:
    """The keys of such a pair lack the parameter's name, so its shapes have to tell."""
    if len(pair.a.shape) != 2 or len(pair.b.shape) != 2:
        return None
    named = {
        last
        for target in targeted
        if f".{pair.module}.{(last := target.rpartition('.')[2])}".endswith(f".{target}")
    }
    stacks = (_stack(pair.module, last, names, tensors) for last in sorted(named or _ON_DISK))
    fitting = [
        stack for stack in stacks if stack and stack.fits(pair) and pair.a.shape[0] % stack.shape[0] == 0
    ]
    if len(fitting) > 1:
        raise ConversionError(
            f"the adapter does not say whether a pair of its tensors is for {fitting[0].parameter!r} "
            f"or {fitting[1].parameter!r}, and they fit both"
        )
    return fitting[0] if fitting else None


def _stack(module: str, last: str, names: Names, tensors: Mapping[str, Tensor]) -> Stack | None:
    parameter = f"{module}.{last}"
    if name := names.find(parameter):
        match tensors[name].shape:
            case (height, width):
                return Stack(parameter, (1, height, width), [name])
            case (experts, height, width) if experts:
                return Stack(parameter, (experts, height, width), [name])
    for modules in _ON_DISK.get(last, ()):
        by_expert = (
            [names.find(f"{module}.{number}.{part}.weight") for part in modules] for number in count()
        )
        found = [str(name) for expert in takewhile(all, by_expert) for name in expert]
        if len(shapes := {tensors[name].shape for name in found}) == 1 and len(shape := shapes.pop()) == 2:
            return Stack(parameter, (len(found) // len(modules), len(modules) * shape[0], shape[1]), found)
    return None


def updates(stack: Stack, pair: Pair, rank: int, *, is_transposed: bool) -> Iterator[Update]:
    """A has the experts' rows one after the other, and in B the experts' columns take turns."""
    experts, height, width = stack.shape
    outputs, inputs = pair.b.shape[0], pair.a.shape[1]
    a = stretch_of(pair.a, 0, (experts, rank, inputs))
    b = stretch_of(transposed(stretch_of(pair.b, 0, (outputs * rank, experts))), 0, (experts, outputs, rank))
    left, right = (transposed(a), transposed(b)) if is_transposed else (b, a)
    if len(stack.names) == 1:
        yield Update(stack.names[0], left, right, height, width)
        return
    rows = experts * height // len(stack.names)
    for number, name in enumerate(stack.names):
        own_left = stretch_of(left, number * rows * rank, (rows, rank))
        own_right = stretch_of(right, number * rows // height * rank * width, (rank, width))
        yield Update(name, own_left, own_right, rows, width)
