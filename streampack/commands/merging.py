"""Reading a build's inputs, and the passes that make one model of them: --average, --lora and --rename."""

from streampack.commands.inputs import Inputs
from streampack.core import registry
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats import sources
from streampack.formats.sources import Source
from streampack.formats.writing import Writer
from streampack.weights.rename import new_name, rename
from streampack.weights.screening import Screen
from streampack.weights.select import drop_graph, is_selected


def is_merging(options: Options) -> bool:
    return bool(options.lora or options.average)


def read_source(source: Source, writer: Writer, screen: Screen) -> Model:
    options = writer.options
    own_dtypes = registry.target(options.target).dtypes
    needs_a_model = is_merging(options) or writer.IS_LOWERING or options.dtype in own_dtypes
    needs_floats = (
        needs_a_model or options.dtype != "keep" or any(choice in own_dtypes for _, choice in options.rules)
    )
    return sources.read(source, screen.files, options, needs_floats=needs_floats, needs_a_model=needs_a_model)


def merged(model: Model, inputs: Inputs, writer: Writer, screen: Screen) -> Model:
    options = writer.options
    if not is_merging(options):
        return model
    from streampack.weights.average import Term, average

    model = _plain_floats(model, inputs.source, options)
    if inputs.others:
        terms = [Term(str(inputs.source.path), model, 1.0)]
        for source, weight in inputs.others:
            if source.series and source.entries == inputs.source.entries:
                raise UsageError(
                    f"--average {source.series} stands for its last checkpoint, which is SOURCE too; "
                    "give --average once for each other checkpoint"
                )
            other = _plain_floats(read_source(source, writer, screen), source, options)
            terms.append(Term(str(source.path), other, weight))
            model.notes += other.notes
        names = {name for term in terms for name in (*term.model.tensors, *term.model.refused)}
        left_out = {name for name in names if not is_selected(new_name(name, options.rename), options)}
        model = average(terms, options.on_overflow, left_out)
    changed: set[str] = set()
    for source, scale in inputs.adapters:
        model = sources.merge_adapter(model, source, scale, changed, screen)
    return model


def renamed(model: Model, options: Options) -> Model:
    return rename(_without_graph(model, "--rename", options), options.rename) if options.rename else model


def _without_graph(model: Model, flag: str, options: Options) -> Model:
    if not model.graph or model.graph.IS_METADATA:
        return model
    if not options.weights_only:
        raise UsageError(f"{flag} works on weights, and this model has a graph; --weights-only drops that")
    return drop_graph(model)


def _plain_floats(model: Model, source: Source, options: Options) -> Model:
    from streampack.weights.quantized import codes_and_scales

    flag = "--average" if options.average else "--lora"
    if found := codes_and_scales(model.tensors, model.skipped):
        raise ConversionError(
            f"{flag} needs floats, and {source.path} is quantized in a way that cannot be decoded "
            f"({name_some(found)})"
        )
    return _without_graph(model, flag, options)
