"""--average: the weighted mean of models that have the same tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from streampack.core.dtypes import BF16, DType
from streampack.core.errors import SourceError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.tensors import Tensor
from streampack.recipes.cast import in_dtype
from streampack.recipes.sums import Common, WeightedSum
from streampack.weights.dequantizing import as_floats


class Term(NamedTuple):
    path: str  # for messages
    model: Model
    weight: float


def merged_dtype(tensor: Tensor) -> DType:
    """What a merge is rounded to unless --dtype says otherwise. Eight bits would lose most of it."""
    return tensor.dtype if tensor.dtype.bits > 8 else BF16


def average(terms: Sequence[Term], on_overflow: str, left_out: Collection[str]) -> Model:
    """The result has the dtypes, the metadata and the assets of the first. `left_out` need not match."""
    first, total = terms[0], sum(term.weight for term in terms)
    if not total > 0:
        raise UsageError(f"the weights of SOURCE, which is 1, and of --average add up to {total:g}")
    for other in terms[1:]:
        _check_names(first, other, left_out)
    terms = [term for term in terms if term.weight]
    tensors, counters = dict(first.model.tensors), []
    for name, own in first.model.tensors.items():
        if name in left_out:
            continue
        given = [as_floats(name, term.model.tensors[name].source) for term in terms]
        for term, tensor in zip(terms, given, strict=True):
            is_alike = tensor.dtype == given[0].dtype or (
                tensor.dtype.is_castable and given[0].dtype.is_castable
            )
            if tensor.shape != own.shape or not is_alike:
                raise UsageError(
                    f"--average: tensor {name!r} is {own.dtype.name} {list(own.shape)} in {first.path}, "
                    f"and {tensor.dtype.name} {list(tensor.shape)} in {term.path}"
                )
        if given[0].dtype.is_castable:
            mean = WeightedSum(tuple(given), tuple(term.weight for term in terms), total)
            tensors[name] = in_dtype(mean, merged_dtype(own), on_overflow)
        elif own.shape:
            tensors[name] = Common(tuple(given))
        else:
            counters.append(name)
    notes = (
        [f"{name_some(counters)} are integer scalars, so they keep the value in {first.path}"]
        if counters
        else []
    )
    fingerprints = {view: known for term in terms for view, known in term.model.fingerprints.items()}
    return replace(first.model, tensors=tensors, notes=first.model.notes + notes, fingerprints=fingerprints)


def _check_names(first: Term, other: Term, left_out: Collection[str]) -> None:
    for name, error in other.model.refused.items():
        if name not in left_out:
            raise SourceError(f"{error}. --exclude leaves it out")
    for has, lacks in ((first, other), (other, first)):
        missing = [
            name for name in has.model.tensors if name not in lacks.model.tensors and name not in left_out
        ]
        if missing:
            raise UsageError(
                f"--average: {lacks.path} lacks {name_some(missing)}, which {has.path} has; "
                "--exclude leaves it out"
            )
