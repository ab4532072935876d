import subprocess
from pathlib import Path

import pytest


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
