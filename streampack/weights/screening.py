"""Looking at a tensor's values before its dtype is chosen, to see what narrowing would do to them."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import compress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from streampack.core.blobs import Blob
from streampack.core.dtypes import BF16, F16, F32, F64, DType
from streampack.core.fingerprints import CHUNK, SAMPLE
from streampack.core.options import Options
from streampack.core.readings import declared
from streampack.core.statistics import ValueStatistics
from streampack.core.tensors import Tensor, View
from streampack.engine.excerpts import excerpts
from streampack.engine.spans import Job, Outcome, Span
from streampack.engine.workers import Workers
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Scales
from streampack.storage.sources import SourceFiles

# The casts that lose exponents, and the smallest number that each result can be.
_SMALLEST = {
    **dict.fromkeys(((F64, F16), (F32, F16), (BF16, F16)), 2.0**-24),
    (F64, BF16): 2.0**-133,
    (F64, F32): 2.0**-149,
}
# A value of this many times the dtype's smallest number still has seven bits of precision, as in int8.
_ENOUGH_STEPS = 128
# A tensor is ruined if its relative error, or the share of its values that become zero, is above these.
_MAX_ERROR, _MAX_FLUSHED = 0.02, 0.9
_MIDDLE_SAMPLE = 32  # elements


@dataclass
class Screen:
    files: SourceFiles
    options: Options
    scratch_folder: Path | None = None
    # Whether `too_wide` reads the tensors. If not, the engine finds wide ranges while it quantizes, which
    # saves a read of every tensor.
    checks_int8_first: bool = False
    found_unfit_for_int8: bool = False

    @declared
    def statistics(
        self, tensors: Mapping[str, Tensor], wanted: Mapping[str, DType]
    ) -> dict[str, ValueStatistics]:
        """Measure the conversion of each `wanted` tensor, by converting all of it without storing it."""
        if not wanted:
            return {}
        jobs = [Job(name, Cast(tensors[name].source, wanted[name], "clamp"), measure=True) for name in wanted]
        with self.workers() as workers:
            results = workers.run(jobs)
        return {
            name: digests.statistics or ValueStatistics()
            for name, digests in zip(wanted, results, strict=True)
        }

    @declared
    def flushed(self, tensors: Mapping[str, Tensor], wanted: Mapping[str, DType]) -> list[str]:
        """The tensors whose values are all, or nearly all, too small for their new dtype."""

        def is_small(name: str, values: bytes) -> bool:
            view = tensors[name].source
            is_all_zeros = len(values) == view.nbytes and not values.strip(b"\0")
            return not is_all_zeros and _are_small(values, 1, view.dtype, wanted[name])[0]

        def find(names: list[str]) -> Iterator[str]:
            # A few values nearly always show that a tensor is safe. Zeros show nothing, as in an embedding's
            # padding row, so then more is read.
            small, unknown = self._sample_middles(tensors, wanted, names)
            for first in (SAMPLE, CHUNK):
                unknown = self._filter_by_start(tensors, unknown, first, is_small)
            names = small + unknown
            for name, statistics in self.statistics(tensors, {name: wanted[name] for name in names}).items():
                is_blurred = statistics.error_norm > _MAX_ERROR * statistics.norm and not statistics.clamped
                if is_blurred or statistics.flushed > _MAX_FLUSHED * tensors[name].count:
                    yield name

        losing = (name for name, dtype in wanted.items() if (tensors[name].source.dtype, dtype) in _SMALLEST)
        return self._cached("flushed", tensors, losing, lambda name: wanted[name].name, find)

    @declared
    def with_large_values(self, tensors: Mapping[str, Tensor], limit: float) -> list[str]:
        """The tensors that have a magnitude above the limit among their first values."""

        def is_large(name: str, values: bytes) -> bool:
            import numpy as np

            return bool(
                (np.abs(np.frombuffer(values, tensors[name].dtype.numpy()).astype(float)) > limit).any()
            )

        def find(names: list[str]) -> list[str]:
            return self._filter_by_start(tensors, names, SAMPLE, is_large)

        return self._cached("large", tensors, tensors, lambda name: str(limit), find)

    @declared
    def too_wide(self, scales: Mapping[str, Scales]) -> list[str]:
        """The tensors whose range of values int8 cannot span."""

        def find(names: list[str]) -> list[str]:
            with self.workers() as workers:
                return workers.objections({name: scales[name] for name in names})

        asked = scales if self.checks_int8_first else ()
        found = self._cached("too wide", scales, asked, lambda name: scales[name].text, find)
        self.found_unfit_for_int8 = bool(found)
        return found

    def workers(self) -> Workers:
        return Workers(self.options, scratch_folder=self.scratch_folder)

    def _sample_middles(
        self, tensors: Mapping[str, Tensor], wanted: Mapping[str, DType], names: list[str]
    ) -> tuple[list[str], list[str]]:
        """Returns the tensors that have small values in their middle, and those for which that is unknown."""
        small, unknown = list[str](), list[str]()
        by_target: dict[DType, dict[str, View]] = {}
        for name in names:
            view = tensors[name].source
            if isinstance(view, View) and view.layout is None and view.count >= _MIDDLE_SAMPLE:
                by_target.setdefault(wanted[name], {})[name] = view
            else:
                unknown.append(name)
        for target, plain in by_target.items():
            listed, views = list(plain), list(plain.values())
            with self.workers() as workers:
                for indexes, size, content in excerpts(
                    views, _MIDDLE_SAMPLE, workers.executor, from_middle=True
                ):
                    are_small = _are_small(content, len(indexes), views[indexes[0]].dtype, target)
                    for row, index in compress(enumerate(indexes), are_small):
                        (small if any(content[row * size : (row + 1) * size]) else unknown).append(
                            listed[index]
                        )
        return small, unknown

    def _filter_by_start(
        self, tensors: Mapping[str, Tensor], names: list[str], first: int, test: Callable[[str, bytes], bool]
    ) -> list[str]:
        """The tensors whose first `first` elements pass the test. `first` is at most one chunk."""
        found = []

        def look(span: Span, outcome: Outcome) -> None:
            if test(span.job.name, outcome.content):
                found.append(span.job.name)

        sample = first == SAMPLE
        jobs = [
            Job(name, tensors[name].source, limit=first, is_sample=sample, returns_bytes=True)
            for name in names
        ]
        with self.workers() as workers:
            workers.run(jobs, look)
        return found

    def _cached(
        self,
        topic: str,
        tensors: Mapping[str, Tensor],
        names: Iterable[str],
        recipe_of: Callable[[str], str],
        find: Callable[[list[str]], Iterable[str]],
    ) -> list[str]:
        """Run `find` on the names. A file's cached answer is used if it and the question are unchanged."""
        by_file: dict[Blob, list[str]] = {}
        for name in names:
            by_file.setdefault(tensors[name].leaves[0].file, []).append(name)
        found: set[str] = set()
        questions = {}
        for file, listed in by_file.items():
            parts = [*(tensors[name].source.place for name in listed), *map(recipe_of, listed)]
            question = xxh3_128_hexdigest("\n".join(parts).encode(errors="surrogatepass"))
            asked, positions = json.loads(self.files.memo(file).get(topic, "[null, null]"))
            if asked == question:
                found.update(listed[position] for position in positions)
            else:
                questions[file] = question
        if questions:
            found.update(find([name for file in questions for name in by_file[file]]))
        for file, question in questions.items():
            positions = [position for position, name in enumerate(by_file[file]) if name in found]
            self.files.memo(file)[topic] = json.dumps([question, positions])
        return [name for name in tensors if name in found] if found else []


def _are_small(values: bytes, rows: int, source: DType, target: DType) -> list[bool]:
    """For each row, whether nearly all of its values are too small for the target."""
    # The values' top bytes nearly always settle it, which spares most builds the import of numpy.
    doubts = values[source.block_bytes - 1 :: source.block_bytes].translate(_could_be_small(source, target))
    width = len(doubts) // rows
    if all(doubts.count(1, row * width, (row + 1) * width) < _MAX_FLUSHED * width for row in range(rows)):
        return [False] * rows
    import numpy as np

    # Without the sign, a float's bits order like its magnitude, and numpy compares them faster than bf16.
    unsigned = f"u{source.block_bytes}"
    least = np.array([_ENOUGH_STEPS * _SMALLEST[source, target]], source.numpy()).view(unsigned) << 1
    magnitudes = np.frombuffer(values, unsigned).reshape(rows, -1) << 1
    return list((magnitudes < least).mean(axis=1) >= _MAX_FLUSHED)


@cache
def _could_be_small(source: DType, target: DType) -> bytes:
    """For each top byte of a value, 1 or 0. That of a bf16 is that of an f32."""
    top = struct.pack("<d" if source == F64 else "<f", _ENOUGH_STEPS * _SMALLEST[source, target])[-1]
    return bytes(byte & 0x7F <= top for byte in range(256))
