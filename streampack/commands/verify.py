"""`verify`: every checksum of an output folder, and on request its agreement with a source."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from xxhash import xxh3_128_digest

from streampack.commands.describe import as_stored, describe, graph_digest, source_checksum
from streampack.commands.inputs import Inputs, find_inputs
from streampack.commands.merging import merged, read_source
from streampack.commands.reports import Verification
from streampack.core import dtypes
from streampack.core.errors import ConversionError, PackError, UsageError, name_some, os_errors_as
from streampack.core.fingerprints import key_of
from streampack.core.limits import check_expansion
from streampack.core.option_table import parse_options
from streampack.core.options import Options
from streampack.core.recipes import Reduction
from streampack.core.tensors import Tensor
from streampack.engine.checking import StoredPack, intact_containers
from streampack.engine.evaluation import needed_whole
from streampack.engine.items import Item
from streampack.engine.planning import hashed_items
from streampack.engine.spans import Job
from streampack.engine.workers import Progress, Workers
from streampack.formats import running
from streampack.formats.writing import ContainerWriter, writer_for
from streampack.pack import manifest as manifests
from streampack.pack import stamps
from streampack.pack.container_commit import lingering_files
from streampack.pack.folder import as_path, as_source, locked, memos_path, stamps_path
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.ownership import checksum_of
from streampack.pack.single_files import output_of
from streampack.storage.sources import SourceFiles
from streampack.weights.precision import conversions
from streampack.weights.screening import Screen


def verify(
    output: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    ranges: str | os.PathLike[str] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    lora: object = None,
    average: object = None,
    run: running.Feeds | None = False,
    progress: Progress | None = None,
) -> Verification:
    """Check an output folder. With `source`, also convert that again, in memory, and compare.

    For that, a build that had `ranges`, an `imatrix`, `lora` or `average` needs those again.
    `run` also runs both models, on seeded inputs if it is True, or else on those of a file or a mapping.
    """
    feeds = None if run is False else run
    if feeds is not None and source is None:
        raise UsageError("--run needs --source, the model to compare the outputs with")
    path = as_path(output, "the output folder")
    try:
        manifest_path = manifests.find(path)
        folder = manifest_path.parent
        with os_errors_as(PackError, f"cannot read {folder}"), locked(folder, write=False):
            source_path = None if source is None else as_source(source, "the source")
            return _verify(
                folder,
                manifests.load(manifest_path),
                source_path,
                {"ranges": ranges, "imatrix": imatrix, "lora": lora, "average": average},
                feeds,
                progress,
            )
    except manifests.DamagedManifestError as error:
        return Verification(
            ok=False, problems=[str(error)], notes=[], tensors=0, files=0, bytes_read=0, outputs=None
        )


def _verify(
    folder: Path,
    manifest: Manifest,
    source: Path | None,
    files: Mapping[str, object],
    feeds: running.Feeds | None,
    progress: Progress | None,
) -> Verification:
    for option in (Options.lora, Options.average):
        if source and (had := manifests.options_of(manifest).get(option.name)) and not files[option.name]:
            raise UsageError(
                f"this build had {option.flag} ({name_some(had)}); give its path again, to compare the source"
            )
    # Without a source, a folder can be checked where the plugin of its target is not installed.
    options = parse_options(manifests.options_of(manifest) | dict(files) if source else {})
    # Beside a source, an overflow is one more difference: its infinity is not what the pack holds.
    if options.on_overflow == "error":
        options = options.replace(on_overflow="inf")
    comparison = None if feeds is None else running.prepare(folder, manifest, feeds)
    notes, outputs = [], None
    with Workers(options, progress) as workers:
        problems = _file_problems(folder, manifest, workers)
        is_intact = not problems
        known = stamps.Stamps.load(folder)
        if damaged := stamps.damaged_files(folder):
            problems += [f"{path} is damaged; the next build replaces it" for path in damaged]
        elif lost := [path for path in (stamps_path(folder), memos_path(folder)) if not path.exists()]:
            notes.append(f"{lost[0]} is missing; the next build reads everything again")
        elif problems and all(known.output_unchanged(folder, name) for name in known.outputs):
            stamps.distrust(folder)
        inputs = source and find_inputs(source, options, output_of(folder))
        if inputs and manifest.obfuscated:
            problems += _differences_without_names(inputs, manifest, options, workers, notes)
        elif inputs:
            problems += _differences(inputs, manifest, options, workers, notes)
    if comparison and inputs and is_intact:
        from streampack.commands.running import compare_outputs

        outputs = compare_outputs(comparison, inputs.source, options, problems, notes)
    elif comparison:
        notes.append("the models were not run, since the folder is damaged")
    return Verification(
        ok=not problems,
        problems=problems,
        notes=notes,
        tensors=len(manifest.tensors),
        files=len(manifest.files),
        bytes_read=workers.bytes_read,
        outputs=outputs,
    )


def _file_problems(folder: Path, manifest: Manifest, workers: Workers) -> list[str]:
    if manifests.has_data_file(manifest):
        try:
            problems = StoredPack.open(folder, manifest).faults(workers)
        except PackError as error:
            problems = [str(error)]
        wrong = [file.name for file in manifest.files if checksum_of(folder / file.name) != file.checksum]
    else:
        intact = intact_containers(folder, manifest, {file.name for file in manifest.files}, workers)
        problems, wrong = (
            [],
            [file.name for number, file in enumerate(manifest.files) if number not in intact],
        )
    for path in (folder / name for name in wrong):
        problems.append(f"{path} " + ("was edited or is out of date" if path.exists() else "is missing"))
    for name in lingering_files(folder, manifest):
        problems.append(f"{folder / name} is left from an earlier build; the next build removes it")
    return problems


def _differences(
    inputs: Inputs, manifest: Manifest, options: Options, workers: Workers, notes: list[str]
) -> Iterator[str]:
    files, source = SourceFiles(), inputs.source.path
    screen = Screen(files, options, checks_int8_first=True)
    try:
        description = describe(inputs, writer := writer_for(options), screen)
    except (UsageError, ConversionError) as error:
        yield f"{source} does not fit the options of this build: {error}"
        return
    retyped = _stored_in_other_dtypes(manifest, description.model.tensors)
    tensors = description.model.tensors | retyped
    stored = {tensor.name: manifest.extents[tensor.extent] for tensor in manifest.tensors}
    jobs = [Job(name, tensor) for name, tensor in tensors.items() if name in stored]
    if names := [name for name, tensor in retyped.items() if not isinstance(tensor, Reduction)]:
        notes.append(f"a new build would give {name_some(names)} another dtype, and say why")
    try:
        results = workers.run(jobs)
    except ConversionError as error:
        yield f"{source} no longer fits int8: {error}"
        return
    files.check_unchanged()
    pairs = zip(jobs, results, strict=True)
    differing = [job.name for job, digests in pairs if digests.checksum != stored[job.name].checksum]
    yield from (f"tensor {name!r} differs from the source" for name in differing)
    yield from (f"tensor {name!r} is only in the source" for name in tensors if name not in stored)
    yield from (f"tensor {name!r} is not in the source" for name in stored if name not in tensors)
    assets = writer.assets(description.model) if isinstance(writer, ContainerWriter) else {}
    for file in (file for file in manifest.files if file.is_asset):
        if file.name not in assets or xxh3_128_digest(assets[file.name]) != file.checksum:
            yield f"{file.name} differs from what the source gives"
    if description.lowered_graph == manifest.graph:
        return
    if writer.TAKES_BLOCKS:
        yield "the metadata differs from what the source gives"
    # A graph also holds small tensors, which have been compared.
    elif description.source_graph_digest != manifest.source_graph_checksum:
        yield "the graph differs from the source's"
    elif (
        description.is_translated
        and not retyped
        and writer.upgraded(manifest.graph, description.model) != description.lowered_graph
    ):
        yield "the graph differs from the source's: a constant has changed, or the translation of an op has"
    elif not differing:
        notes.append(
            "the source's graph is unchanged, but this release would write it otherwise; build again"
        )


def _stored_in_other_dtypes(manifest: Manifest, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An earlier release may have narrowed a tensor that this one keeps. Its key tells how."""
    found: dict[str, Tensor] = {}
    for row in manifest.tensors:
        extent, tensor = manifest.extents[row.extent], tensors.get(row.name)
        if tensor is None or tensor.dtype.name == extent.dtype:
            continue
        axis = row.scale_axis if row.HasField("scales") else None
        for recipe in conversions(tensor, dtypes.BY_NAME[extent.dtype], axis):
            if key_of(recipe, row.fingerprint) == extent.key and tuple(extent.shape) == recipe.shape:
                found.setdefault(row.name, recipe)
        if axis is not None and (made := found.get(row.name)):
            (found[manifest.tensors[row.scales].name],) = needed_whole(made)
    return found


def _differences_without_names(
    inputs: Inputs, manifest: Manifest, options: Options, workers: Workers, notes: list[str]
) -> Iterator[str]:
    """Without the key, a stored tensor is matched with its origin by fingerprint."""
    files, source = SourceFiles(), inputs.source.path
    screen, writer = Screen(files, options), writer_for(options.replace(include=(), exclude=()))
    try:
        model = read_source(inputs.source, writer, screen)
        digest = graph_digest(model)
        model = as_stored(model, options, files.opened()[0], keeps_graph=bool(manifest.graph))
        model = merged(model, inputs, writer, screen)
    except (UsageError, ConversionError) as error:
        yield f"{source} does not fit the options of this build: {error}"
        return
    check_expansion(str(source), model)
    items = hashed_items(model.tensors, workers)
    origins: dict[bytes, list[Item]] = {}
    for item in items:
        origins.setdefault(item.fingerprint, []).append(item)
    jobs, checksums = [], []
    axes = {tensor.scales: tensor.scale_axis for tensor in manifest.tensors if tensor.HasField("scales")}
    for index, tensor in enumerate(manifest.tensors):
        extent = manifest.extents[tensor.extent]
        if not (candidates := origins.get(tensor.fingerprint)):
            yield f"tensor {tensor.name!r} differs from every tensor of the source"
        elif extent.checksum != tensor.fingerprint:
            axis = tensor.scale_axis if tensor.HasField("scales") else axes.get(index)
            recipes = (
                Item(tensor.name, recipe, candidate.known)
                for candidate in candidates
                for recipe in conversions(candidate.tensor, dtypes.BY_NAME[extent.dtype], axis)
            )
            if made := next((recipe for recipe in recipes if recipe.key == extent.key), None):
                jobs.append(Job(tensor.name, made.tensor))
                checksums.append(extent.checksum)
            else:
                yield f"tensor {tensor.name!r} differs from the source"
    for job, digests, checksum in zip(jobs, workers.run(jobs), checksums, strict=True):
        if digests.checksum != checksum:
            yield f"tensor {job.name!r} differs from the source"
    files.check_unchanged()
    if options.rename:
        notes.append("names were not compared: --rename is hashed")
        return
    selected = {item.name: item.fingerprint for item in items}
    if options.include or options.exclude:
        stored = {tensor.fingerprint for tensor in manifest.tensors}
        selected = {name: fingerprint for name, fingerprint in selected.items() if fingerprint in stored}
        if len(selected) > len(manifest.tensors) - len(axes):
            notes.append("names were not compared: tensors that were left out equal some that were stored")
            return
        notes.append("without the globs, which are hashed, new tensors that would match them go unnoticed")
    if source_checksum(digest, selected) != manifest.source_checksum:
        yield "the source's graph, names or values are not those of this build"
