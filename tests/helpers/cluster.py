"""A real dask cluster of processes on loopback, started as the docs say."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from distributed import Client

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

# Logs a worker's writes to data files, and sends it a signal just before one of them.
WATCHING_WRITES = """
import os, posix, signal

real, count = posix.pwrite, 0

def pwrite(descriptor, content, offset):
    global count
    if os.readlink(f"/proc/self/fd/{descriptor}").endswith("data"):
        count += 1
        if count == int(os.environ["AT"]):
            # To this thread, which could otherwise write before the process stops.
            signal.raise_signal(int(os.environ["SIGNAL"]))
        written = real(descriptor, content, offset)
        with open(os.environ["WRITES"], "a") as log:
            print(offset, offset + written, file=log)
        return written
    return real(descriptor, content, offset)

os.pwrite = pwrite
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        (folder / "watching_writes.py").write_text(WATCHING_WRITES)
        known = folder / "scheduler.json"
        self.scheduler = self._start(
            ["scheduler", "--port", "0", "--scheduler-file", known],
            DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL="8s",
        )
        wait_until(lambda: known.exists() and known.read_text().rstrip().endswith("}"))
        self.address = json.loads(known.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def _start(self, arguments, **environment):
        with (self.folder / f"{len(self.processes)}.log").open("w") as log:
            command = [*DASK, *map(str, arguments), *LOOPBACK]
            process = subprocess.Popen(command, cwd=self.folder, env=os.environ | environment, stderr=log)
        self.processes.append(process)
        return process

    def add_worker(self, signal=0, at=0, **environment):
        before, writes = set(self.client.nthreads()), self.folder / f"{len(self.processes)}.writes"
        writes.touch()
        worker = self._start(
            ["worker", self.address, "--nthreads", 1, "--no-nanny", "--preload", "watching_writes.py"],
            SIGNAL=str(int(signal)),
            AT=str(at),
            WRITES=str(writes),
            **environment,
        )
        worker.writes = lambda: [tuple(map(int, line.split())) for line in writes.read_text().splitlines()]
        worker.is_stopped = lambda: " T " in Path(f"/proc/{worker.pid}/stat").read_text()
        (worker.address,) = wait_until(lambda: set(self.client.nthreads()) - before)
        return worker

    def remove(self, worker):
        worker.kill()
        worker.wait()
        wait_until(lambda: worker.address not in self.client.nthreads())

    def close(self):
        self.client.close(timeout=5)
        for process in self.processes:
            process.kill()
            process.wait()
