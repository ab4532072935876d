"""Ways to time a case: a whole process, a watcher's answer to a save, a signal, a resumed build."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

STREAMPACK = str(Path(sys.executable).with_name("streampack"))
OUTPUT_BYTES = 1 << 30

# What is measured, the goal, the result, and whether it holds.
Row = tuple[str, str, str, bool]


def script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(Path(__file__).resolve().with_name(name)), *arguments]


@dataclass
class Case:
    title: str
    command: list[str]
    cached: tuple[str, ...] = ()
    prepare: Callable[[], None] = lambda: None
    repeats: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    disk_bytes: int = 0  # read, at most
    reports: list[dict] = field(default_factory=list)

    def measure(self) -> None:
        shutil.rmtree("out", ignore_errors=True)
        self.prepare()
        # Twice: the system soon drops pages that were read only once.
        for path in self.cached * 2:
            subprocess.run(
                ["find", path, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL, check=True
            )
        os.sync()
        for _ in range(self.repeats):
            self.run()

    def run(self) -> None:
        started = time.monotonic()
        with self.start() as process:
            output = process.stdout.read()
            self.reap(process, 0)
        self.seconds.append(time.monotonic() - started)
        if self.command[0] == STREAMPACK:
            self.reports.append(json.loads(output))

    def start(self, **options: int) -> subprocess.Popen:
        return subprocess.Popen(
            self.command, stdout=subprocess.PIPE, env=os.environ | self.environment, **options
        )

    def reap(self, process: subprocess.Popen, expected: int) -> None:
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != expected:
            sys.exit(f"{self.title} failed: {self.command}")
        self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)
        self.disk_bytes = max(self.disk_bytes, usage.ru_inblock * 512)


def wait_for_output(process: subprocess.Popen, share: float) -> None:
    while process.poll() is None:
        # The file's size would not do: workers write out of order, into blocks that are allocated ahead.
        counters = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
        if int(counters["wchar"]) >= share * OUTPUT_BYTES:
            return
        time.sleep(0.002)
    sys.exit(f"{process.args} ended too early")


def drop_cached(path: str | Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Resumed(Case):
    def run(self) -> None:
        with self.start() as process:
            wait_for_output(process, 0.8)
            process.kill()
        super().run()


class Stopped(Case):
    """From SIGTERM, halfway through, to the exit."""

    def run(self) -> None:
        with self.start(stderr=subprocess.DEVNULL) as process:
            wait_for_output(process, 0.5)
            sent = time.monotonic()
            os.kill(process.pid, signal.SIGTERM)
            self.reap(process, 130)
        self.seconds.append(time.monotonic() - sent)


@dataclass
class Watched(Case):
    """From the end of a save, which `save` prints, to the watcher's line about it."""

    save: list[str] = field(default_factory=list)
    # A rename over an old file shows the new one at once, but may only return when that is on the disk.
    from_rename: bool = False

    def run(self) -> None:
        with self.start(stderr=subprocess.DEVNULL) as process:
            process.stdout.readline()
            # A running watcher has built before, and has its imports behind it.
            for _ in range(2):
                time.sleep(3)
                os.sync()
                time.sleep(1.5)
                with subprocess.Popen(self.save, stdout=subprocess.PIPE) as saver:
                    self.reports.append(json.loads(process.stdout.readline()))
                    now, since_rename = time.monotonic(), time.time() - os.stat(self.cached[0]).st_ctime
                    returned = float(saver.stdout.readline())
                seconds = since_rename if self.from_rename else now - returned
            os.kill(process.pid, signal.SIGTERM)
            self.reap(process, 130)
        self.seconds.append(seconds)
