"""The part of a build that writes nothing, which `verify --source` repeats."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from xxhash import xxh3_128_digest

from streampack.commands.inputs import Inputs
from streampack.commands.merging import is_merging, merged, read_source, renamed
from streampack.core.blobs import Blob
from streampack.core.errors import UsageError, name_some
from streampack.core.limits import check_expansion
from streampack.core.model import Model
from streampack.core.obfuscation import Obfuscator
from streampack.core.options import Options
from streampack.core.readings import recording
from streampack.formats.writing import Writer, writer_for
from streampack.graph.precision import advice_of
from streampack.weights.precision import check_fixed_dtypes, choose_dtypes
from streampack.weights.rules import with_users
from streampack.weights.screening import Screen
from streampack.weights.select import drop_graph, select

_SKIPPED_SHOWN = 12


class Description(NamedTuple):
    model: Model
    lowered_graph: bytes
    source_graph_digest: bytes
    obfuscator: Obfuscator | None
    # If true, the translation has folded some constants into the graph, which the digest does not cover.
    is_translated: bool

    def stored_name(self, name: str) -> str:
        return self.obfuscator.name(name) if self.obfuscator else name


def source_checksum(source_graph_digest: bytes, fingerprints: dict[str, bytes]) -> bytes:
    """The identity of the source's content, whatever its files' layout and the output's dtypes."""
    rows = [xxh3_128_digest(name.encode()) + fingerprints[name] for name in sorted(fingerprints)]
    return xxh3_128_digest(b"".join([source_graph_digest, *rows]))


def graph_digest(model: Model) -> bytes:
    return model.graph.digest() if model.graph else xxh3_128_digest(b"")


def _cut(model: Model, options: Options) -> Model:
    if not (options.input_node or options.output_node):
        return model
    if not model.graph:
        raise UsageError("--input-node and --output-node need a graph, and this source has only weights")
    return model.graph.cut(model, options)


def as_stored(model: Model, options: Options, file: Blob, *, keeps_graph: bool) -> Model:
    """With the tensors that a build starts from. Its globs may be hashed, so they are not used."""
    model = _cut(model, options)
    if not (model.graph and keeps_graph):
        return model
    writer = writer_for(options.replace(rule=()))
    return writer.translate(model, file) if writer.IS_LOWERING or model.graph.IS_PORTABLE else model


def missing_chunks(model: Model) -> int:
    return sum(count for name, count in model.missing_chunks.items() if name in model.tensors)


def source_notes(model: Model) -> list[str]:
    notes = []
    if model.skipped:
        shown = ", ".join(
            f"{name!r} ({what})" for name, what in islice(model.skipped.items(), _SKIPPED_SHOWN)
        )
        more = len(model.skipped) - _SKIPPED_SHOWN
        notes.append(
            f"skipped {shown}" + (f" and {more:,} more; 'streampack inspect' lists all" if more > 0 else "")
        )
    if count := missing_chunks(model):
        arrays = [name for name in model.missing_chunks if name in model.tensors]
        notes.append(
            f"{count:,} missing chunk{'s' if count > 1 else ''} of {name_some(arrays)} "
            f"{'were' if count > 1 else 'was'} filled with the fill value; --strict-chunks forbids that"
        )
    return notes


def describe(
    inputs: Inputs, writer: Writer, screen: Screen, earlier_graph: bytes | None = None
) -> Description:
    """With `earlier_graph`, which is that of the previous manifest, the passes only run if they have to."""
    options, files = writer.options, screen.files
    model = read_source(inputs.source, writer, screen)
    digest = graph_digest(model)
    run = partial(_run_passes, inputs, model, writer, screen)
    # Under --obfuscate, no file in the output folder may hold the names.
    if model.graph and earlier_graph is not None and not (options.obfuscate or is_merging(options)):
        from streampack.commands.recalling import recalled_or_run

        model, lowered, is_translated = recalled_or_run(model, digest, earlier_graph, screen, run)
    else:
        files.shared_memo.clear()
        model, lowered, is_translated = run()

    # This comes last, so that it covers the names that lowering made, and messages have the user's names.
    obfuscator = Obfuscator(options.obfuscate) if options.obfuscate else None
    if obfuscator and lowered:
        lowered = writer.parse_graph(lowered).obfuscated(obfuscator)
    return Description(model, lowered, digest, obfuscator, is_translated)


def _run_passes(inputs: Inputs, model: Model, writer: Writer, screen: Screen) -> tuple[Model, bytes, bool]:
    """Also gives the lowered graph, and whether the source's was translated."""
    options, files = writer.options, screen.files
    with recording(None):  # The graph's digest covers this read.
        model = replace(model, graph=model.graph and model.graph.loaded())
    if model.graph and model.graph.IS_METADATA and not writer.TAKES_BLOCKS:
        model = drop_graph(model)
    is_translated = writer.IS_LOWERING or bool(model.graph and model.graph.IS_TRANSLATED)
    model = renamed(merged(_cut(model, options), inputs, writer, screen), options)

    # Globs choose among the source's own tensors, so a translation comes after them.
    left_out, notes = select(model, options)
    if left_out:
        model.misfit = model.misfit or "--include or --exclude leaves out some of its tensors"
    if left_out and writer.TAKES_BLOCKS:
        # Metadata names no tensor, so it can stay. The translation finds any that is missing.
        dropped, left_out = set(left_out), []
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if name not in dropped}
    if left_out and model.graph and not options.weights_only:
        if writer.NEEDS_GRAPH:
            raise UsageError(
                f"the graph needs {name_some(left_out)}, which --include or --exclude leaves out; "
                "add --weights-only to drop the graph"
            )
        notes.append("the graph needs the tensors that are left out, so it was dropped")
    if left_out or options.weights_only:
        model = drop_graph(with_users(model, options))

    if not writer.TAKES_BLOCKS and any(tensor.dtype.is_quantized for tensor in model.tensors.values()):
        from streampack.weights.dequantizing import dequantize

        model = dequantize(model, options, set(left_out))
    if writer.IS_LOWERING:
        advice = advice_of(model, keeps_graph=True)
        model = with_users(writer.translate(model, files.opened()[0]), options)
        check_fixed_dtypes(model, screen, advice)
    else:
        model = with_users(writer.translate(model, files.opened()[0]), options)
        advice = advice_of(model, keeps_graph=not writer.STANDS_ALONE)
        model = choose_dtypes(model, options, set(left_out), screen, advice)
    check_expansion(str(inputs.source.entries[0]), model)
    model.notes += notes + source_notes(model)
    return model, writer.lower(model), is_translated
