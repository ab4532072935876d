"""The part of a build that moves no weights, which `verify --source` repeats."""

from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError, name_some
from streampack.core.limits import check_expansion
from streampack.core.model import Model
from streampack.core.options import ADAPTING_TARGETS, MACE_TARGETS, Options
from streampack.formats import sources, targets
from streampack.storage.sources import SourceFiles
from streampack.weights.keeping import check_fixed_dtypes
from streampack.weights.obfuscate import Obfuscator
from streampack.weights.precision import choose_dtypes
from streampack.weights.screening import Screen
from streampack.weights.select import drop_graph, select

_SKIPPED_SHOWN = 12


class Description(NamedTuple):
    model: Model
    lowered_graph: bytes
    source_graph_digest: bytes
    obfuscator: Obfuscator | None
    # Then constants of the source are folded into the graph, and are neither tensors nor in the digest.
    is_translated: bool

    def stored_name(self, name: str) -> str:
        return self.obfuscator.name(name) if self.obfuscator else name


def source_checksum(source_graph_digest: bytes, fingerprints: dict[str, bytes]) -> bytes:
    """The identity of the source's content, whatever its files' layout and the output's dtypes."""
    rows = [xxh3_128_digest(name.encode()) + fingerprints[name] for name in sorted(fingerprints)]
    return xxh3_128_digest(b"".join([source_graph_digest, *rows]))


def graph_digest(model: Model) -> bytes:
    graph = model.any_graph
    return xxh3_128_digest(graph.SerializeToString(deterministic=True) if graph else b"")


def with_its_ends(model: Model, options: Options, file: Blob, *, keeps_graph: bool) -> Model:
    """Cut at --input-node and --output-node, and in standard ops unless the graph is about to be dropped."""
    is_cut = options.input_node or options.output_node
    if model.graphdef and (keeps_graph or is_cut):
        from streampack.formats.tensorflow import translation

        if keeps_graph:
            return translation.translate(model, options, file)
        needed = translation.needed_constants(model, options)
        return replace(model, tensors={name: view for name, view in model.tensors.items() if name in needed})
    if is_cut and model.graph:
        from streampack.graph.cut import cut

        return cut(model, options)
    if is_cut and model.any_graph:
        raise UsageError("--input-node and --output-node cannot cut a MACE or Barracuda graph")
    if is_cut:
        raise UsageError("--input-node and --output-node need a graph, and this source has only weights")
    return model


def adapted(model: Model, options: Options, file: Blob) -> Model:
    package = "mace" if options.target in MACE_TARGETS else options.target
    result: Model = import_module(f"streampack.formats.{package}.adapting").adapt(model, options, file)
    return result


def as_stored(model: Model, options: Options, file: Blob, *, keeps_graph: bool) -> Model:
    """With the tensors that a build starts from. Its globs may be hashed, so they are not used."""
    if options.target not in ADAPTING_TARGETS:
        return with_its_ends(model, options, file, keeps_graph=keeps_graph)
    model = with_its_ends(model, options, file, keeps_graph=False)
    return adapted(model, options._replace(rule=()), file) if model.any_graph else model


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
    source: Path, entries: list[Path], files: SourceFiles, options: Options, screen: Screen
) -> Description:
    target = targets.load(options)
    model = sources.read(source, entries, files, options)
    digest = graph_digest(model)
    is_translated = model.graphdef is not None or options.target in ADAPTING_TARGETS
    file = next(iter(files.opened()))
    keeps_graph = not (options.weights_only or target.COPIES_WEIGHTS)
    # Globs choose among the source's own tensors, so a translation comes after them.
    model = with_its_ends(model, options, file, keeps_graph=False)
    left_out, notes = select(model, options)
    if left_out and model.any_graph and not options.weights_only:
        if target.RENDERS_GRAPH:
            raise UsageError(
                f"the graph needs {name_some(left_out)}, which --include or --exclude leaves out; "
                "add --weights-only to drop the graph"
            )
        notes.append("the graph needs the tensors that are left out, so it was dropped")
    if left_out or options.weights_only:
        model = drop_graph(model)
    elif model.nets and target.RENDERS_GRAPH and options.target not in MACE_TARGETS:
        raise UsageError("a MACE graph only goes to --target mace or mace-cpp; --weights-only drops it")
    elif model.network and target.RENDERS_GRAPH and options.target != "barracuda":
        raise UsageError("a Barracuda graph only goes to --target barracuda; --weights-only drops it")
    if options.target in ADAPTING_TARGETS:
        original, model = model, adapted(model, options, file)
        check_fixed_dtypes(original, model, screen)
    else:
        if model.graphdef and keeps_graph:
            model = with_its_ends(model, options, file, keeps_graph=True)
        model = choose_dtypes(model, options, set(left_out), screen, keeps_graph=not target.COPIES_WEIGHTS)
    check_expansion(str(entries[0]), model)
    model.notes += notes
    model.notes += source_notes(model)
    lowered = target.lower(model, options)
    # Last, so that it also covers the names that lowering made, and messages have the user's names.
    obfuscator = Obfuscator(options.obfuscate) if options.obfuscate else None
    if obfuscator and lowered:
        lowered = (
            obfuscator.nets if model.nets else obfuscator.network if model.network else obfuscator.graph
        )(lowered)
    return Description(model, lowered, digest, obfuscator, is_translated)
