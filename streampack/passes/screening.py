"""Looking at a tensor's values before its dtype is chosen, to see what narrowing would do to them."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_128_hexdigest

from streampack.model.dtypes import BF16, F16, F32, F64, DType
from streampack.model.figures import Figures
from streampack.model.files import InputFile
from streampack.model.tensors import Cast, Scales
from streampack.options import Options
from streampack.sources.files import SourceFiles
from streampack.stream.fingerprints import CHUNK, SAMPLE
from streampack.stream.spans import Job, Outcome, Span
from streampack.stream.workers import Workers

Recipe = TypeVar("Recipe", Cast, Scales)

# The casts that lose exponents, and the smallest number that each result can be.
_SMALLEST = {
    **dict.fromkeys(((F64, F16), (F32, F16), (BF16, F16)), 2.0**-24),
    (F64, BF16): 2.0**-133,
    (F64, F32): 2.0**-149,
}
# A value of this many times the smallest still has seven bits, as in int8.
_ENOUGH_STEPS = 128
_MOST_ERROR, _MOST_FLUSHED = 0.02, 0.9


@dataclass
class Screen:
    files: SourceFiles
    options: Options
    scratch_folder: Path | None = None
    # Otherwise the engine finds them while it quantizes, which saves a read of every tensor.
    finds_wide_ranges: bool = False
    found_wide: bool = False

    def figures(self, casts: Mapping[str, Cast]) -> dict[str, Figures]:
        """Converts all of each tensor, in memory."""
        jobs = [Job(name, replace(cast, on_overflow="clamp"), measure=True) for name, cast in casts.items()]
        with self._workers() as workers:
            results = workers.run(jobs)
        return {name: digests.figures or Figures() for name, digests in zip(casts, results, strict=True)}

    def flushed(self, casts: Mapping[str, Cast]) -> list[str]:
        """Those whose values are too small for their new dtype, throughout or nearly so."""
        losing = {name: cast for name, cast in casts.items() if (cast.source.dtype, cast.dtype) in _SMALLEST}
        return self._remembered("flushed", losing, self._find_flushed)

    def too_wide(self, scales: Mapping[str, Scales]) -> list[str]:
        """Those whose range int8 cannot span."""
        if not self.finds_wide_ranges:
            return []
        with self._workers() as workers:
            found = self._remembered("too wide", scales, workers.find_too_wide)
        self.found_wide = bool(found)
        return found

    def _workers(self) -> Workers:
        return Workers(self.options, scratch_folder=self.scratch_folder)

    def _find_flushed(self, casts: Mapping[str, Cast]) -> Iterator[str]:
        # Nearly always a tensor's first values clear it. An embedding can start with a row of zeros.
        doubtful = self._starting_small(self._starting_small(casts, SAMPLE), CHUNK)
        for name, figures in self.figures(doubtful).items():
            is_blurred = figures.error_norm > _MOST_ERROR * figures.norm and not figures.clamped
            if is_blurred or figures.flushed > _MOST_FLUSHED * casts[name].count:
                yield name

    def _starting_small(self, casts: Mapping[str, Cast], first: int) -> dict[str, Cast]:
        import numpy as np

        found = {}

        def look(span: Span, outcome: Outcome) -> None:
            cast = casts[span.job.name]
            magnitudes = np.frombuffer(outcome.picked, _unsigned(cast.source.dtype)) << 1
            enough = np.count_nonzero(magnitudes >= _least_bits(cast.source.dtype, cast.dtype) << 1)
            is_all_zeros = len(magnitudes) == cast.count and not magnitudes.any()
            if enough <= (1 - _MOST_FLUSHED) * len(magnitudes) and not is_all_zeros:
                found[span.job.name] = cast

        jobs = [
            Job(name, cast.source, first=first, is_sample=first == SAMPLE, pick_stride=1)
            for name, cast in casts.items()
        ]
        with self._workers() as workers:
            workers.run(jobs, look)
        return found

    def _remembered(
        self,
        topic: str,
        recipes: Mapping[str, Recipe],
        find: Callable[[Mapping[str, Recipe]], Collection[str] | Iterator[str]],
    ) -> list[str]:
        """`find`, but not again for a file that has not changed since it was asked the same."""
        by_file: dict[InputFile, list[str]] = {}
        for name, recipe in recipes.items():
            by_file.setdefault(recipe.source.origin.file, []).append(name)
        found: set[str] = set()
        questions = {}
        for file, names in by_file.items():
            text = "\n".join(f"{recipes[name].source.place} {recipes[name].recipe}" for name in names)
            question = xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
            asked, positions = json.loads(self.files.memo(file).get(topic, "[null, null]"))
            if asked == question:
                found.update(names[position] for position in positions)
            else:
                questions[file] = question
        if questions:
            found.update(find({name: recipes[name] for file in questions for name in by_file[file]}))
        for file, question in questions.items():
            positions = [position for position, name in enumerate(by_file[file]) if name in found]
            self.files.memo(file)[topic] = json.dumps([question, positions])
        return [name for name in recipes if name in found]


def _unsigned(dtype: DType) -> str:
    return f"u{dtype.bits // 8}"


@cache
def _least_bits(source: DType, target: DType) -> int:
    """The bits of magnitudes order like integers, which numpy compares faster than bf16."""
    import numpy as np

    return int(np.array(_ENOUGH_STEPS * _SMALLEST[source, target], source.numpy()).view(_unsigned(source)))
