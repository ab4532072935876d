"""From a source model to a linked program that has its weights inside."""

import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median

from timing import STREAMPACK, Case, Row, script

PROGRAM = shlex.quote(str(Path(__file__).resolve().with_name("checksum.c")))
COMMAND = shlex.quote(STREAMPACK)
MAKEFILE = f"""\
include out/model.mk
out/program: $(model_LIBRARY)
\t$(CC) $(model_CPPFLAGS) {PROGRAM} $^ $(model_LDFLAGS) -o $@
"""


def shell(title: str, command: str, cached: str) -> Case:
    return Case(title, ["sh", "-c", command], (cached,))


def make_cases() -> dict[str, Case]:
    def ours(title: str, source: str, embed: str, then: str = "") -> Case:
        return shell(title, f"{COMMAND} build {source} -o out --embed {embed} && make -s{then}", source)

    xxd = "mkdir out && xxd -i small.safetensors >out/model.c && gcc out/model.c main.c -o out/program"
    return {
        "xxd": shell("10 MB, xxd -i + gcc", xxd, "small.safetensors"),
        "incbin": ours("10 MB, incbin", "small.safetensors", "incbin"),
        "array": ours("10 MB, array", "small.safetensors", "array"),
        "large": ours(
            "3 GB, incbin, and a run", "large.safetensors", "incbin", " && out/program | cmp - large.sum"
        ),
    }


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-embedded", "."), check=True)
    Path("Makefile").write_text("CC = gcc\n" + MAKEFILE)
    Path("main.c").write_text(
        "extern unsigned char small_safetensors[];\nint main(void) { return small_safetensors[0]; }\n"
    )
    for name in ("incbin", "array"):
        check = f"rm -rf out && {cases[name].command[2]} && out/program | cmp - small.sum"
        if subprocess.run(["sh", "-c", check], stdout=subprocess.DEVNULL, check=False).returncode:
            sys.exit(f"{cases[name].title}: the program has other values than the model")


def goals(cases: dict[str, Case]) -> list[Row]:
    def faster(name: str, factor: int) -> Row:
        found = [of(cases["xxd"].seconds) / of(cases[name].seconds) for of in (min, median)]
        return (
            cases[name].title,
            f"{factor}x faster than xxd -i + gcc",
            "{:.1f}x, {:.1f}x".format(*found),
            min(found) >= factor,
        )

    share, peak = cases["incbin"].peak_mib / cases["xxd"].peak_mib, cases["large"].peak_mib
    return [
        faster("incbin", 15),
        (cases["incbin"].title, "at most 0.1x its memory", f"{share:.3f}x", share <= 0.1),
        faster("array", 5),
        (cases["large"].title, "no step above 512 MiB", f"{peak:.0f} MiB", peak <= 512),
    ]
