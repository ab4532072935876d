"""Goals that compare two cases. Each must hold for the minimums and for the medians."""

import sys
from statistics import median

from timing import Case, Row

Cases = dict[str, Case]


def _ratios(top: Case, bottom: Case) -> list[float]:
    return [statistic(top.seconds) / statistic(bottom.seconds) for statistic in (min, median)]


def at_most(cases: Cases, ours: str, theirs: str, limit: float) -> Row:
    found = _ratios(cases[ours], cases[theirs])
    goal = f"at most {limit:.3g}x {cases[theirs].title}"
    return cases[ours].title, goal, "{:.2f}x, {:.2f}x".format(*found), max(found) <= limit


def faster(cases: Cases, ours: str, theirs: str, factor: float) -> Row:
    found = _ratios(cases[theirs], cases[ours])
    goal = f"{factor}x faster than {cases[theirs].title}"
    return cases[ours].title, goal, "{:.2f}x, {:.2f}x".format(*found), min(found) >= factor


def memory(cases: Cases, name: str, limit: int) -> Row:
    peak = cases[name].peak_mib
    return cases[name].title, f"peak memory at most {limit} MiB", f"{peak:.0f} MiB", peak <= limit


def memory_beside(cases: Cases, ours: str, theirs: str, limit: float) -> Row:
    found = cases[ours].peak_mib / cases[theirs].peak_mib
    return (
        cases[ours].title,
        f"at most {limit}x the memory of {cases[theirs].title}",
        f"{found:.2f}x",
        found <= limit,
    )


def check_converted(cases: Cases, expected: dict[str, int]) -> None:
    for name, converted in expected.items():
        if any(report["converted"] != converted for report in cases[name].reports):
            sys.exit(f"{cases[name].title}: expected {converted} converted tensors")
