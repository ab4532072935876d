"""Results as text for people."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from streampack.commands.reports import (
    BuildReport,
    Change,
    Compaction,
    Delta,
    Difference,
    Inspection,
    OutputDeviation,
    Update,
    Verification,
)
from streampack.core.errors import name_some, printable, size_text
from streampack.pack.folder import DATA_NAME


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def of_build(report: BuildReport, folder: str) -> Iterator[str]:
    for reason in report.reasons:
        yield f"{reason.kind} {reason.name}: {reason.reason}"
    if not report.stale:
        yield f"{folder} is up to date: {_count(report.tensors, 'tensor')} ({report.seconds:.2f} s)"
        return
    head = "".join([f"{folder}: ", *(f"{part}; " for part in _what_changed(report.difference))])
    if report.bytes_resumed:
        head += f"resumed after {size_text(report.bytes_resumed)}; "
    # With no earlier build to reuse, the tensors that were not converted equal others that were.
    stored = report.converted if report.difference else report.tensors
    tensors = f"{stored:,} of {_count(report.tensors, 'tensor')}"
    others = report.tensors - stored
    rest = f"; the other {'one is' if others == 1 else f'{others:,} are'} reused" if others else ""
    size, files = size_text(report.bytes_appended), _count(len(report.files_written), "file")
    appends = DATA_NAME.fullmatch(report.data_file)
    if report.dry_run:
        writing = f", append {size} and write {files}" if appends else f" and write {size} in {files}"
        yield f"{head}would store {tensors}{writing}{rest}"
    else:
        writing = f"appended {size}, wrote {files}" if appends else f"wrote {size} in {files}"
        yield f"{head}stored {tensors}, {writing}{rest} ({report.seconds:.2f} s)"


def _what_changed(difference: Difference | None) -> Iterator[str]:
    if difference is None:
        return
    changed = [change.name for change in difference.changed]
    for verb, names in (("changed", changed), ("added", difference.added), ("removed", difference.removed)):
        if names:
            yield f"{verb} {name_some(names)}"
    if difference.renamed:
        yield f"renamed {_count(len(difference.renamed), 'tensor')}"
    if difference.graph_changed:
        yield "changed the graph"


def of_difference(difference: Difference) -> Iterator[str]:
    kinds = {
        "added": difference.added,
        "removed": difference.removed,
        "renamed": [f"{rename.old} -> {rename.new}" for rename in difference.renamed],
        "changed": [f"{change.name}: {change.reason}{_by_how_much(change)}" for change in difference.changed],
    }
    for kind, lines in kinds.items():
        yield from (f"{kind:8}{line}" for line in lines)
    if difference.graph_changed:
        yield "the graph differs"
    counts = [f"{len(lines):,} {kind}" for kind, lines in kinds.items() if lines]
    yield ", ".join([*counts, f"{_count(difference.unchanged, 'tensor')} unchanged"])


def _by_how_much(change: Change) -> str:
    figures = {"largest": change.largest_difference, "relative": change.relative_difference}
    known = [f"{what} difference {figure:.3g}" for what, figure in figures.items() if figure is not None]
    return f" ({', '.join(known)})" if known else ""


def of_compaction(result: Compaction, folder: str) -> Iterator[str]:
    if result.files_written:
        files = _count(len(result.files_written), "file")
        yield f"{folder}: freed {size_text(result.bytes_freed)}, wrote {files} ({result.seconds:.2f} s)"
    else:
        yield f"{folder} is compact already ({result.seconds:.2f} s)"


def of_delta(result: Delta, file: str) -> Iterator[str]:
    tensors = f"{result.stored:,} of {_count(result.tensors, 'tensor')}"
    sizes = f"{size_text(result.stored_bytes)} in {size_text(result.nbytes)}"
    yield f"{file}: stored {tensors}, {sizes} ({result.seconds:.2f} s)"


def of_update(result: Update, folder: str) -> Iterator[str]:
    if result.changed:
        size, files = size_text(result.bytes_written), _count(len(result.files_written), "file")
        removed = f", and removed {name_some(result.files_removed)}" if result.files_removed else ""
        yield f"{folder}: updated {files}, with {size} of weights{removed} ({result.seconds:.2f} s)"
    else:
        yield f"{folder} is up to date: {_count(result.tensors, 'tensor')} ({result.seconds:.2f} s)"


def of_inspection(inspection: Inspection) -> Iterator[str]:
    rows = [
        (printable(info.name), info.dtype, str(info.shape), size_text(info.nbytes))
        for info in inspection.tensors
    ]
    widths = [min(80, max((len(row[column]) for row in rows), default=0)) for column in range(4)]
    for name, dtype, shape, nbytes in rows:
        yield f"{name:{widths[0]}}  {dtype:{widths[1]}}  {shape:{widths[2]}}  {nbytes:>{widths[3]}}"
    yield from (f"skipped {name}: {what}" for name, what in inspection.skipped.items())
    by_dtype: Counter[str] = Counter()
    for info in inspection.tensors:
        by_dtype[info.dtype] += info.nbytes
    shares = "".join(f"; {dtype} {size_text(nbytes)}" for dtype, nbytes in by_dtype.most_common())
    yield f"{_count(len(rows), 'tensor')}, {size_text(inspection.nbytes)}{shares}"
    if inspection.missing_chunks:
        yield f"{_count(inspection.missing_chunks, 'missing chunk')}, filled with the fill value"
    for kind, ends in (("input", inspection.inputs), ("output", inspection.outputs)):
        for end in ends:
            sizes = None if end.shape is None else str(end.shape).replace("None", "?")
            yield " ".join(filter(None, (kind, end.name, end.dtype, sizes)))
    if inspection.ops:
        counts = ", ".join(f"{op} {number}" for op, number in inspection.ops.items())
        yield f"{_count(sum(inspection.ops.values()), 'op')}: {counts}"
    if inspection.data_file:
        live, dead = size_text(inspection.live_bytes or 0), size_text(inspection.dead_bytes or 0)
        yield f"{inspection.data_file}: {live} live, {dead} dead"


def _how_far(output: OutputDeviation) -> str:
    if not output.differing:
        return "its shape differs" if output.differing is None else "identical"
    figures = {"relative": output.relative_error, "largest": output.largest_error}
    known = [f"{what} error {figure:.2e}" for what, figure in figures.items() if figure is not None]
    return ", ".join(known) or f"differs in {output.differing:,} of {_count(prod(output.shape), 'value')}"


def of_verification(result: Verification, folder: str, *, has_source: bool) -> Iterator[str]:
    for output in result.outputs or ():
        yield f"output {output.name} {output.dtype} {output.shape}: {_how_far(output)}"
    yield from result.problems
    if result.ok:
        tensors, files = _count(result.tensors, "tensor"), _count(result.files, "generated file")
        yield f"{folder} is intact{' and matches its source' * has_source}: {tensors}, {files}"
    else:
        yield f"{folder}: {_count(len(result.problems), 'problem')}"
