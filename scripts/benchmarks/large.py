"""A model of 20 GiB, from the disk, under a memory limit that counts the page cache."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ratios
from conversion import build
from timing import Case, Row, drop_cached, script

LIMIT = 256 << 20


@contextmanager
def limited() -> Iterator[list[str]]:
    """Words to put before a command. With cgroup v1, a group inside our own; otherwise systemd makes one."""
    own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    if not own:
        user = ["--user"] if os.geteuid() else []
        yield [
            "systemd-run",
            *user,
            "--scope",
            "--quiet",
            "-p",
            f"MemoryMax={LIMIT}",
            "-p",
            "MemorySwapMax=0",
        ]
        return
    group = Path("/sys/fs/cgroup/memory", own[1], f"streampack-bench-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(LIMIT))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


class Limited(Case):
    def run(self) -> None:
        drop_cached(self.command[2])
        with limited() as self.prefix:
            super().run()

    def start(self, **options: int) -> subprocess.Popen:
        return subprocess.Popen([*self.prefix, *self.command], stdout=subprocess.PIPE, **options)


def make_cases() -> dict[str, Case]:
    return {
        "small": Limited("2 GiB under a limit of 256 MiB", build("small.safetensors")),
        "large": Limited("20 GiB under a limit of 256 MiB", build("large.safetensors")),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"small": 128, "large": 1280})
    read = cases["large"].disk_bytes / os.path.getsize("large.safetensors")
    return [
        (
            cases["large"].title,
            "reads at most 1.15x its size from the disk",
            f"{read:.3f}x",
            1 <= read <= 1.15,
        ),
        ratios.memory_beside(cases, "large", "small", 1.1),
    ]


def prepare(cases: dict[str, Case]) -> None:
    for name, layers in (("small", "128"), ("large", "1280")):
        subprocess.run(script("large_models.py", "write-layers", f"{name}.safetensors", layers), check=True)
    os.sync()
