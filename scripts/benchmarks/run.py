"""Times whole processes in shuffled order, and prints each against its goal.

This process imports nothing large: on Linux a child's peak memory starts from its parent's.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median
from types import ModuleType

import checkpoints
import conversion
import embedding
import fine_tuning
import flappie
import frozen
import language
import large
import quantizing
import quick
import ratios
import remote
import runtime
import scale
import spread
import updating
from timing import STREAMPACK

HERE = Path(__file__).resolve().parent
NEEDED_SPACE = 36 << 30
SLOWER_ALLOWED = 1.1
SUITES = {
    "conversion": conversion,
    "language": language,
    "gguf": quantizing,
    "lora": fine_tuning,
    "remote": remote,
    "delta": updating,
    "checkpoints": checkpoints,
    "tensorflow": frozen,
    "flappie": flappie,
    "embedding": embedding,
    "runtime": runtime,
    "scale": scale,
    "large": large,
    "cluster": spread,
}


def run(suite: ModuleType, rounds: int) -> bool:
    print("Writing the models", file=sys.stderr)
    cases = suite.make_cases()
    suite.prepare(cases)
    order = list(cases.values())
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        random.Random(number).shuffle(order)
        for case in order:
            case.measure()
    rows = suite.goals(cases)

    print("| Command | Minimum, s | Median, s | Peak memory, MiB |\n|---|---|---|---|")
    for case in cases.values():
        print(
            f"| {case.title} | {min(case.seconds):.3f} | {median(case.seconds):.3f} | {case.peak_mib:.0f} |"
        )
    print("\n| Case | Goal | Measured (minimum, median) | |\n|---|---|---|---|")
    for title, goal, result, holds in rows:
        print(f"| {title} | {goal} | {result} | {'met' if holds else 'MISSED'} |")
    return all(row[3] for row in rows)


def compare(suite: ModuleType, rounds: int, other: str) -> bool:
    """Our own cases, beside another release's command. Each release has its own copy of the models."""
    sides = {}
    for side, command in (("this", STREAMPACK), ("other", other)):
        os.mkdir(side)
        with chdir(side):
            cases = suite.make_cases()
            sides[side] = {name: case for name, case in cases.items() if case.command[0] == STREAMPACK}
            for case in sides[side].values():
                case.command[0] = command  # In place, since a case's preparation may hold the same list.
            suite.prepare(cases)
    order = [(side, case) for side, cases in sides.items() for case in cases.values()]
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        random.Random(number).shuffle(order)
        for side, case in order:
            with chdir(side):
                case.measure()

    print("| Command | Median, s | The other's | Ratio (minimum, median) | Peak memory, MiB | The other's |")
    print("|---|---|---|---|---|---|")
    is_met = True
    for ours, theirs in zip(*(cases.values() for cases in sides.values()), strict=True):
        _, _, ratio, holds = ratios.at_most(
            {"ours": ours, "theirs": theirs}, "ours", "theirs", SLOWER_ALLOWED
        )
        is_met &= holds
        seconds = f"{median(ours.seconds):.3f} | {median(theirs.seconds):.3f}"
        print(f"| {ours.title} | {seconds} | {ratio} | {ours.peak_mib:.0f} | {theirs.peak_mib:.0f} |")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--folder", type=Path, default=HERE.parents[1] / "build", help="on the disk to measure"
    )
    parser.add_argument("--suite", choices=[*SUITES, "quick"], help="default: all but quick")
    parser.add_argument(
        "--against", type=os.path.abspath, metavar="COMMAND", help="another release's streampack"
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(arguments.folder).free < NEEDED_SPACE:
        sys.exit(f"the benchmark needs {NEEDED_SPACE >> 30} GiB free in {arguments.folder}")
    folder, results = arguments.folder.resolve(), []
    for name in [arguments.suite] if arguments.suite else SUITES:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=folder) as work:
            os.chdir(work)
            print(f"\n## {name}\n", flush=True)
            suite, rounds = SUITES.get(name, quick), arguments.rounds
            results.append(
                compare(suite, rounds, arguments.against) if arguments.against else run(suite, rounds)
            )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
