"""Converting the 1B language model from a slow server, beside only downloading it with the Hub's client."""

import atexit
import os
import subprocess
import sys

import ratios
from quantizing import MODEL, Quiet, build
from timing import Case, Row, script

REPOSITORY = "owner/name"
_DOWNLOAD = f"import huggingface_hub; huggingface_hub.snapshot_download({REPOSITORY!r}, cache_dir='out')"


def make_cases() -> dict[str, Case]:
    url = f"hf://{REPOSITORY}"
    return {
        "download": Quiet("downloading with the Hub's client", [sys.executable, "-c", _DOWNLOAD], (MODEL,)),
        "q4_k_m": Case("from the URL to q4_k_m", build(url, "q4_k_m"), (MODEL,)),
        "f16": Case(
            "from the URL to safetensors in f16",
            build(url, "f16", "out", "--target", "safetensors"),
            (MODEL,),
        ),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"q4_k_m": 146, "f16": 146})
    return [
        row
        for name in ("q4_k_m", "f16")
        for row in (ratios.at_most(cases, name, "download", 1), ratios.memory(cases, name, 200))
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("language_models.py", "write-1b", MODEL), check=True)
    server = subprocess.Popen(script("slow_hub.py", MODEL), stdout=subprocess.PIPE, text=True)
    atexit.register(server.terminate)
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.stdout.readline().strip()}",
        "NO_PROXY": "127.0.0.1",
    }
    for case in cases.values():
        case.environment = settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    os.sync()
