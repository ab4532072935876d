"""If, Case and While, as ONNX's If and Loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain

from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.graphdef_pb2 import Shape
from streampack.formats.tensorflow.nodes import CASES, LOOPS, FlatNode, Region
from streampack.formats.tensorflow.translation.collecting import collected_lists, stacked, without_rows
from streampack.formats.tensorflow.translation.forms import Form, crossing, form_of, joined, stand_in
from streampack.formats.tensorflow.translation.lists import Item, Items
from streampack.formats.tensorflow.translation.widening import BOOL
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.subgraphs import add_owner, subgraph
from streampack.graph.building.wires import Step, UnsupportedError, Value, Wire

# ONNX's parser stops at 100 nested messages, and each subgraph takes three.
MAX_DEPTH = 30


class Control:
    def __init__(
        self,
        build: Builder,
        run: Callable[[Region, Mapping[int, Item]], Items],
        attempt: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`run` translates a region with these arguments, and gives its results.

        Within `attempt`, a fault only ends the block, and is forgotten.
        """
        self._build, self._run, self._attempt = build, run, attempt
        self._depth = 0
        # An inner loop is translated again with its outer one. Starting from the forms that it ended with
        # keeps the time from doubling with each level.
        self._forms: dict[tuple[FlatNode, int], Form] = {}

    @contextmanager
    def _inside(self, steps: list[Step], given: Items) -> Iterator[None]:
        """Add to the steps of a subgraph that reads `given`, which it may not change: it may never run."""
        if self._depth == MAX_DEPTH:
            raise UnsupportedError(f"loops and branches nest deeper than the limit of {MAX_DEPTH}")
        wires = _shared(given.values())
        unranked, label = [wire for wire in wires if wire.shape is None], self._build.label
        self._depth += 1
        try:
            with self._build.adding_to(steps):
                yield
        finally:
            self._depth -= 1
            self._build.label = label
            for wire in unranked:
                wire.shape = None

    def translate(self, node: FlatNode, given: Items) -> Items:
        if node.op in LOOPS:
            return self._loop(node, given)
        build, branches = self._build, [partial(self._run, region, given) for region in node.regions]
        if node.op not in CASES:
            return self._either(node, given, _truth(build, given[0]), branches)
        if not isinstance(given[0], Value) or given[0].shape not in ((), None):
            raise UnsupportedError("its index is no scalar")
        # An index outside the branches takes the last one.
        index = build.cast(given[0], INT64)
        index = build("Where", build("Less", index, 0), len(branches), index)

        def among(start: int, stop: int) -> Items:
            """Halving keeps the Ifs of a long Case within the limit of depth."""
            if (middle := (start + stop) // 2) == start:
                return branches[start]()
            halves = partial(among, start, middle), partial(among, middle, stop)
            return self._either(node, given, build("Greater", index, middle - 1), halves)

        return among(0, len(branches))

    def _either(
        self, node: FlatNode, given: Items, condition: Wire, branches: Sequence[Callable[[], Items]]
    ) -> Items:
        """`branches` translate what follows if the condition is false, and if it is true."""
        if condition.array is not None:
            return branches[bool(condition.array)]()
        steps: tuple[list[Step], ...] = ([], [])
        sides = []
        for branch, own in zip(branches, steps, strict=True):
            with self._inside(own, given):
                sides.append(branch())
        first, second = sides
        forms = {at: joined(form_of(item, item), form_of(second[at], item)) for at, item in first.items()}
        graphs = {}
        for name, results, own in zip(("else_branch", "then_branch"), sides, steps, strict=True):
            with self._inside(own, given):
                graphs[name] = subgraph(own, [], self._crossing(results, forms))
        results = _stand_ins(forms, first, node.name)
        add_owner(self._build, "If", [condition], graphs, self._crossing(results, forms))
        return results

    def _loop(self, node: FlatNode, given: Items) -> Items:
        forms = {at: form_of(given[at], given[at]) for at in node.regions[1].results}
        forms = {at: joined(form, self._forms.get((node, at), form)) for at, form in forms.items()}
        # The shapes of the first turn give the best graph. But a branch that only later turns take may not
        # fit them, such as one that reads the last row of a tensor that starts empty.
        if (declared := _as_declared(node, forms)) != forms:
            with self._attempt():
                return self._loop_from(node, given, forms)
            self._forms.update(((node, at), form) for at, form in declared.items())
        return self._loop_from(node, given, declared)

    def _loop_from(self, node: FlatNode, given: Items, forms: dict[int, Form]) -> Items:
        """ONNX's Loop takes the first answer of the condition as an input, and the others from its body."""
        build, body = self._build, node.regions[1]
        starts = self._goes_on(node, given)
        # The body is translated for the shapes of the first turn. Any that it changes is then left open,
        # until the shapes that go in are those that come out.
        while True:
            steps: list[Step] = []
            before = _stand_ins(forms, given, f"{node.name}/in")
            with self._inside(steps, given):
                after = self._run(body, given | before)
                collected = collected_lists(node, given, before, after)
                after |= {at: without_rows(after[at]) for at in collected}
                wider = {at: joined(form, form_of(after[at], given[at])) for at, form in forms.items()}
                if wider == forms:
                    parts = {at: write.parts(build) for at, write in collected.items()}
                    outputs = [*self._crossing(after, forms), *chain(*parts.values())]
                    outputs.insert(0, self._goes_on(node, given | after))
                    break
            forms = wider
        self._forms.update(((node, at), form) for at, form in forms.items())
        counters = [Wire(INT64, (), f"{node.name}/turn"), Wire(BOOL, (), f"{node.name}/goes_on")]
        graph = subgraph(steps, [*counters, *self._crossing(before, forms)], outputs)
        results = _stand_ins(forms, given, node.name)
        stacks = {at: [stacked(wire, f"{node.name}:{at}") for wire in wires] for at, wires in parts.items()}
        outputs = [*self._crossing(results, forms), *chain(*stacks.values())]
        add_owner(build, "Loop", [None, starts, *self._crossing(given, forms)], {"body": graph}, outputs)
        for at, write in collected.items():
            results[at] = write.finished(build, without_rows(results[at]), stacks[at])
        return results

    def _goes_on(self, loop: FlatNode, variables: Items) -> Wire:
        _shared(variables.values())
        return _truth(self._build, self._run(loop.regions[0], variables)[0])

    def _crossing(self, items: Items, forms: Mapping[int, Form]) -> list[Wire]:
        return [wire for at, form in forms.items() for wire in crossing(self._build, items[at], form)]


def _as_declared(loop: FlatNode, forms: dict[int, Form]) -> dict[int, Form]:
    """The forms without the sizes that the loop itself leaves open."""
    opened, shapes = dict(forms), loop.attributes.get("output_shapes")
    for at, shape in enumerate(shapes if isinstance(shapes, list) else []):
        sizes = graphdef.sizes_of(shape) if isinstance(shape, Shape) else None
        form = forms.get(at)
        if form and not form.is_list and form.shape and sizes and len(sizes) == len(form.shape):
            opened[at] = joined(form, form._replace(shape=sizes))
    return opened


def _stand_ins(forms: Mapping[int, Form], others: Items, label: str) -> Items:
    return {at: stand_in(form, others[at], f"{label}:{at}" if at else label) for at, form in forms.items()}


def _shared(items: Iterable[Item]) -> list[Wire]:
    """Keep anything from being folded into the ops that make these tensors, and return their wires."""
    wires = [item.wire for item in items if isinstance(item, Value)]
    for wire in wires:
        wire.is_shared = True
    return wires


def _truth(build: Builder, item: Item) -> Wire:
    """As in TensorFlow, a scalar is true if it is not zero, and any other tensor if it is not empty."""
    if not isinstance(item, Value):
        raise UnsupportedError("its condition is a list")
    if item.shape == ():
        return build.cast(item, BOOL)
    count = build("ReduceProd", build.shape(item), keepdims=0)
    if item.shape is None:
        is_scalar = build("Equal", build("Size", build.shape(item)), 0)
        nonzero = build("ReduceSum", build.cast(build.cast(item, BOOL), INT64), keepdims=0)
        count = build("Where", is_scalar, nonzero, count)
    result = build("Greater", count, 0)
    result.shape = ()
    return result
