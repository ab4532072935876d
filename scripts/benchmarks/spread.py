"""What --scheduler costs where it cannot gain: two workers on this machine, against two threads."""

import filecmp
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import ratios
from conversion import build
from timing import Case, Row, script

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
WAIT = "import distributed, sys; distributed.Client(sys.argv[1]).wait_for_workers(2, 60)"


class Spread(Case):
    """On a new cluster, which has converted a small model and so has its imports behind it."""

    kills = False

    def run(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{port}"
        worker = ["worker", self.address, "--nthreads", "1", "--no-nanny"]
        self.processes = [
            subprocess.Popen([sys.executable, "-m", "dask", *words, *LOOPBACK], stderr=subprocess.DEVNULL)
            for words in (["scheduler", "--port", str(port)], worker, worker)
        ]
        try:
            subprocess.run([sys.executable, "-c", WAIT, self.address], check=True)
            warm_up = build("small.safetensors", "out-small", "--scheduler", self.address)
            subprocess.run(warm_up, stdout=subprocess.DEVNULL, check=True)
            super().run()
        finally:
            for process in self.processes:
                process.kill()
                process.wait()
        expected = Path(f"expected-{self.command[2]}")
        names = [path.name for path in expected.iterdir() if path.is_file()]
        self.reports[-1]["same"] = filecmp.cmpfiles(expected, "out", names, shallow=False)[0] == names

    def start(self, **options: int) -> subprocess.Popen:
        process = subprocess.Popen([*self.command, "--scheduler", self.address], stdout=subprocess.PIPE)
        while self.kills and process.poll() is None:
            written = Path(f"/proc/{self.processes[1].pid}/io").read_text().split("wchar:")[1].split()[0]
            if int(written) > 384 << 20:
                self.processes[1].kill()
                return process
            time.sleep(0.002)
        if self.kills:
            sys.exit(f"{self.title}: the build ended too early")
        return process


class Killing(Spread):
    kills = True


def make_cases() -> dict[str, Case]:
    cases = {}
    for name, size in (("large", "8 GiB"), ("medium", "2 GiB")):
        command, cached = build(f"{name}.safetensors"), (f"{name}.safetensors",)
        cases[name] = Case(f"{size}, 2 threads", command, cached)
        cases[f"{name}_spread"] = Spread(f"{size}, 2 workers", command, cached)
    return cases | {"killed": Killing("2 GiB, 2 workers, one killed midway", command, cached)}


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"medium": 128, "large": 512})
    verdicts = {
        case.title: all(report["same"] for report in case.reports)
        for case in cases.values()
        if isinstance(case, Spread)
    }
    return [
        (title, "the bytes of a local build", "equal" if same else "different", same)
        for title, same in verdicts.items()
    ]


def prepare(cases: dict[str, Case]) -> None:
    for name, layers in (("small", "16"), ("medium", "128"), ("large", "512")):
        source = f"{name}.safetensors"
        subprocess.run(script("large_models.py", "write-layers", source, layers), check=True)
        subprocess.run(build(source, f"expected-{source}"), stdout=subprocess.DEVNULL, check=True)
    shutil.rmtree("expected-small.safetensors")
    os.sync()
