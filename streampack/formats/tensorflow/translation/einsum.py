"""Einsum, for which TensorFlow allows more equations than ONNX."""

from string import ascii_letters

from streampack.formats.tensorflow.translation import integers
from streampack.formats.tensorflow.translation.call import Call, Result, translates
from streampack.formats.tensorflow.translation.widening import is_for_onnxruntime, is_integer
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Sizes, UnsupportedError, Value, Wire

# In a term, this one character stands for the ellipsis.
_REST = "."


@translates("Einsum")
def einsum(call: Call) -> Result:
    build, wires = call.build, [call.build.wire(value) for value in call.inputs]
    terms, made = _parsed(call.attribute("equation"), len(wires))
    if is_integer(wires[0].dtype) and is_for_onnxruntime(build):
        for index, term in enumerate(terms):
            others = "".join((*terms[:index], *terms[index + 1 :], made))
            wires[index], terms[index] = _summed(build, wires[index], term, others)
    wires = _with_equal_ellipses(build, wires, terms)
    distinct = "".join(dict.fromkeys(made))
    return _on_diagonals(build, _einsum(build, wires, terms, distinct), distinct, made)


def _parsed(equation: str, count: int) -> tuple[list[str], str]:
    """The terms of the inputs and that of the result. ONNX takes only letters as labels."""
    given, arrow, made = equation.replace(" ", "").replace("...", _REST).partition("->")
    others = sorted(set(given) - {*ascii_letters, _REST, ","})
    unused = [letter for letter in ascii_letters if letter not in given]
    if not arrow or given.count(",") != count - 1 or not set(made) <= {*given, _REST} - {","}:
        raise UnsupportedError(f"its equation {equation!r} does not describe its inputs and one result")
    if len(others) > len(unused):
        raise UnsupportedError(f"its equation has more than {len(ascii_letters)} labels")
    letters = str.maketrans(dict(zip(others, unused, strict=False)))
    made = made if _REST in given else made.replace(_REST, "")
    return given.translate(letters).split(","), made.translate(letters)


def _einsum(build: Builder, wires: list[Wire], terms: list[str], made: str) -> Wire:
    result = build("Einsum", *wires, equation=f"{','.join(terms)}->{made}".replace(_REST, "..."))
    if not result.is_constant:
        result.shape = _shape(wires, terms, made)
    return result


def _shape(wires: list[Wire], terms: list[str], made: str) -> Sizes | None:
    """The result's shape.

    ONNX infers none for some equations, nor broadcasts an ellipsis of unknown sizes.
    """
    sizes: dict[str, int] = {}
    rests = []
    for wire, term in zip(wires, terms, strict=True):
        if wire.shape is None:
            if _REST in term and _REST in made:
                return None
            continue
        before, rest, after = term.partition(_REST)
        end = len(wire.shape) - len(after)
        rests += [wire.shape[len(before) : end]] * len(rest)
        for label, size in zip(before + after, wire.shape[: len(before)] + wire.shape[end:], strict=True):
            if size is not None and sizes.setdefault(label, size) != size:
                raise UnsupportedError(
                    f"its inputs give the label {label!r} the sizes {sizes[label]} and {size}"
                )
    broadcast = [
        next((size for size in group if size not in (None, 1)), None if None in group else 1)
        for group in zip(*rests, strict=False)
    ]
    return tuple(size for label in made for size in (broadcast if label == _REST else [sizes.get(label)]))


def _summed(build: Builder, x: Wire, term: str, others: str) -> tuple[Wire, str]:
    """Sum out the axes that no other term has, since ONNX Runtime's Einsum would sum integers in f64."""
    labels = dict.fromkeys(term)
    kept = "".join(label for label in labels if label in others or label == _REST)
    if not (own := "".join(label for label in labels if label not in kept)):
        return x, term
    moved = _einsum(build, [x], [term], kept + own)
    return integers.reduce(build, "ReduceSum", moved, build.constant(range(-len(own), 0)), keepdims=0), kept


def _with_equal_ellipses(build: Builder, wires: list[Wire], terms: list[str]) -> list[Wire]:
    """TensorFlow broadcasts ellipses that stand for different numbers of axes, and ONNX does not."""
    counts = {
        index: len(wire.shape) - len(term) + 1
        for index, (wire, term) in enumerate(zip(wires, terms, strict=True))
        if _REST in term and wire.shape is not None
    }
    wires = list(wires)
    for index, count in counts.items():
        if missing := max(counts.values()) - count:
            start = terms[index].index(_REST)
            wires[index] = build("Unsqueeze", wires[index], list(range(start, start + missing)))
    return wires


def _on_diagonals(build: Builder, x: Wire, labels: str, made: str) -> Wire:
    """A label that the result repeats puts the values on a diagonal, with zeros beside it."""
    for place, label in enumerate(made):
        if label in made[:place]:
            labels = labels[:place] + label + labels[place:]
            rank = Value(x).rank + 1
            old, new = (
                at + (rank - len(labels)) * (_REST in labels[:at]) for at in (labels.index(label), place)
            )
            steps = build("Range", 0, build("Gather", build.shape(Value(x)), old), 1)
            rows, columns = (build.reshape(steps, [-1, *[1] * (rank - axis - 1)]) for axis in (old, new))
            x = build(
                "Where",
                build("Equal", rows, columns),
                build("Unsqueeze", x, [new]),
                build.constant(0, x.dtype),
            )
    return x
