"""`verify --run`: how far a build's outputs are from those of its source."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack.commands.build import build
from streampack.commands.reports import OutputDeviation
from streampack.core import registry
from streampack.core.errors import ConversionError, OutputError, UsageError, os_errors_as
from streampack.core.option import Option
from streampack.core.options import Options
from streampack.formats import running, sources
from streampack.formats.sources import Source
from streampack.storage.remote.urls import Url
from streampack.storage.sources import SourceFiles


def compare_outputs(
    comparison: "running.Comparison", source: Source, options: Options, problems: list[str], notes: list[str]
) -> list[OutputDeviation] | None:
    is_local = len(source.entries) == 1 and not isinstance(source.entries[0], Url)
    file = source.entries[0] if is_local else None
    format_name = sources.detect(SourceFiles().open(file)).name if file and file.is_file() else ""
    try:
        expected = comparison.run_source(file, format_name, options, partial(_exact_copy, source, options))
    except (UsageError, ConversionError) as error:
        if not problems:
            raise
        # It is probably another model's source, which the problems say better.
        notes.append(f"the models were not run: {error}")
        return None
    found = comparison.run_build()
    notes += comparison.notes
    if isinstance(found, str):
        problems.append(found)
        return None
    problems += [f"output {name!r} is only in the source" for name in expected if name not in found]
    problems += [f"output {name!r} is not in the source" for name in found if name not in expected]
    return [
        _deviation(name, expected[name], found[name], problems, notes) for name in expected if name in found
    ]


@contextmanager
def _exact_copy(source: Source, options: Options) -> Iterator[Path]:
    """It is read and cut as the build's source was, and keeps every dtype."""
    with os_errors_as(OutputError, "cannot make a temporary folder"):
        scratch = TemporaryDirectory(prefix="streampack-")
    with scratch as folder:
        reading: list[Option[Any]] = [Options.input_node, Options.output_node]
        reading += [option for owner in registry.built_in() for option in owner.reading_options]
        given = {option.name: options[option] for option in reading if options.is_given(option)}
        build(source.path, folder, target=running.REFERENCE_TARGET, **given)
        yield Path(folder)


def _deviation(
    name: str, reference: object, result: object, problems: list[str], notes: list[str]
) -> OutputDeviation:
    expected, found = _as_array(reference), _as_array(result)
    deviation = OutputDeviation(
        name=name,
        dtype=found.dtype.name,
        shape=list(found.shape),
        differing=None,
        largest_error=None,
        relative_error=None,
    )
    if expected.shape != found.shape:
        notes.append(
            f"output {name!r} has the shape {list(found.shape)}, and the source's {list(expected.shape)}"
        )
        return deviation
    is_equal = (expected == found) | ((expected != expected) & (found != found))
    deviation.differing = int(np.count_nonzero(~is_equal))
    if expected.dtype.kind != "f" or found.dtype.kind != "f":
        return deviation
    is_finite = np.isfinite(expected) & np.isfinite(found)
    if spoiled := np.count_nonzero(~is_equal & ~is_finite):
        problems.append(f"output {name!r} differs by infinity or NaN in {spoiled:,} of {found.size:,} values")
        return deviation
    if skipped := np.count_nonzero(~is_finite):
        notes.append(
            f"both models give infinity or NaN in {skipped:,} of the {found.size:,} values of {name!r}"
        )
    values = expected[is_finite].astype(np.float64)
    with np.errstate(all="ignore"):
        errors = found[is_finite] - values
        largest = np.abs(errors).max(initial=0)
        relative = np.linalg.norm(errors) / np.linalg.norm(values) if largest else 0.0
    deviation.largest_error = float(largest) if np.isfinite(largest) else None
    deviation.relative_error = float(relative) if np.isfinite(relative) else None
    return deviation


def _as_array(output: object) -> NDArray[Any]:
    """The values of a sequence or a map are joined into one vector."""
    if isinstance(output, Mapping):
        output = [output[key] for key in sorted(output)]
    if isinstance(output, list):
        return np.concatenate([_as_array(item).ravel() for item in output]) if output else np.zeros(0)
    return np.zeros(0) if output is None else np.asarray(output)
