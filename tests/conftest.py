import os
import shutil
import subprocess
from pathlib import Path

import pytest

from streampack import native
from streampack.pack import stamps

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"

# By default TensorFlow chooses its kernels by the CPU, and the others lack a grouped transposed convolution.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "download" in item.fixturenames:
            item.add_marker(pytest.mark.download)
        # These cases write their source with TensorFlow.
        if "graphdef" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.tensorflow)


def missing(reason):
    """A developer may lack a tool or a download. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def no_waiting(monkeypatch):
    """For thousands of builds, each of which would wait until its new source is at rest."""
    monkeypatch.setattr(stamps, "TICK_NS", 0)


@pytest.fixture
def remove_large_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        missing("../shared/samples is not there")
    return SAMPLES


@pytest.fixture(scope="session")
def need_tool():
    def need(*names):
        for name in names:
            if not shutil.which(name):
                missing(f"{name} is not installed")

    return need


@pytest.fixture(scope="session")
def download():
    def fetch(repository, file):
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(repository, file)
        if isinstance(cached, str):
            return Path(cached)
        if not (os.environ.get("CI") or os.environ.get("STREAMPACK_DOWNLOAD")):
            pytest.skip(f"{repository} is not downloaded; set STREAMPACK_DOWNLOAD=1 to fetch it")
        return Path(huggingface_hub.hf_hub_download(repository, file))

    return fetch


@pytest.fixture(scope="session")
def need_extension():
    if not native.extension:
        missing("the C kernels are not built")


@pytest.fixture
def use_kernels(monkeypatch):
    def use(name):
        monkeypatch.setenv(native.VARIABLE, name)
        native.why_inactive.cache_clear()

    yield use
    native.why_inactive.cache_clear()


@pytest.fixture(params=["numpy", "native"])
def each_kind_of_kernels(request, use_kernels):
    if request.param == "native":
        request.getfixturevalue("need_extension")
    use_kernels("numpy" if request.param == "numpy" else "")


@pytest.fixture(scope="session")
def need_folder():
    def need(variable, content):
        return os.environ.get(variable) or missing(f"set {variable} to a folder with {content}")

    return need


@pytest.fixture(scope="session")
def runtime():
    root = Path(os.environ.get("ONNXRUNTIME_ROOT", "missing"))
    if not any(root.glob("include/**/onnxruntime_c_api.h")):
        missing("set ONNXRUNTIME_ROOT to a folder with ONNX Runtime's include/ and lib/")
    return root.resolve()


@pytest.fixture(scope="session")
def llama_cpp(need_folder):
    """Runs one of its programs, and returns what that prints."""
    root = Path(need_folder("LLAMA_CPP_ROOT", "llama.cpp's programs in bin/"))

    def run(program, *arguments):
        command = [root / "bin" / f"llama-{program}", *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, check=False, timeout=600
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
        return result.stdout.decode(errors="replace")

    return run


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    """In bf16, with rows of 256 and of 288. Tests must copy it to change it."""
    import torch
    from language_models import random_model, save_model

    model = random_model("llama", hidden_size=256, intermediate_size=288, tie_word_embeddings=True)
    return save_model(tmp_path_factory.mktemp("llama"), model.to(torch.bfloat16))
