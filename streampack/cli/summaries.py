"""Results as text for people."""

from collections import Counter
from collections.abc import Iterator

from streampack.commands.reports import BuildReport, Inspection, Verification


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def printable(text: str) -> str:
    """Names come from model files, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def of_build(report: BuildReport, folder: str) -> Iterator[str]:
    for reason in report.reasons:
        yield f"{reason.kind} {reason.name}: {reason.reason}"
    if not report.stale:
        yield f"{folder} is up to date: {_count(report.tensors, 'tensor')} ({report.seconds:.2f} s)"
        return
    tensors = f"{report.converted:,} of {_count(report.tensors, 'tensor')}"
    appended, files = size(report.bytes_appended), _count(len(report.files_written), "file")
    if report.dry_run:
        yield f"{folder}: would convert {tensors}, append {appended} and write {files}"
    else:
        yield f"{folder}: converted {tensors}, appended {appended}, wrote {files} ({report.seconds:.2f} s)"


def of_inspection(inspection: Inspection) -> Iterator[str]:
    rows = [
        (printable(info.name), info.dtype, str(info.shape), size(info.nbytes)) for info in inspection.tensors
    ]
    widths = [min(80, max((len(row[column]) for row in rows), default=0)) for column in range(4)]
    for name, dtype, shape, nbytes in rows:
        yield f"{name:{widths[0]}}  {dtype:{widths[1]}}  {shape:{widths[2]}}  {nbytes:>{widths[3]}}"
    by_dtype: Counter[str] = Counter()
    for info in inspection.tensors:
        by_dtype[info.dtype] += info.nbytes
    shares = "".join(f"; {dtype} {size(nbytes)}" for dtype, nbytes in by_dtype.most_common())
    yield f"{_count(len(rows), 'tensor')}, {size(inspection.nbytes)}{shares}"
    if inspection.ops:
        counts = ", ".join(f"{op} {number}" for op, number in inspection.ops.items())
        yield f"{_count(sum(inspection.ops.values()), 'op')}: {counts}"
    if inspection.data_file:
        live, dead = size(inspection.live_bytes or 0), size(inspection.dead_bytes or 0)
        yield f"{inspection.data_file}: {live} live, {dead} dead"


def of_verification(result: Verification, folder: str) -> Iterator[str]:
    yield from result.problems
    if result.ok:
        tensors, files = _count(result.tensors, "tensor"), _count(result.files, "generated file")
        yield f"{folder} is intact: {tensors}, {files}"
    else:
        yield f"{folder}: {_count(len(result.problems), 'problem')}"
