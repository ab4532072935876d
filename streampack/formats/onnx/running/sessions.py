"""ONNX Runtime, which is optional. It runs only its own kernels: no library that a model names is loaded."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streampack.core.errors import UsageError

_FATAL = 4  # Its log would only repeat its exceptions.


class RuntimeFailure(Exception):
    """ONNX Runtime has refused a model or its inputs."""


def require_runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise UsageError(f"--run needs ONNX Runtime ({error}); pip install 'streampack[run]'") from None
    return onnxruntime


class Session:
    def __init__(self, model: Path | bytes, data_folder: Path | None = None) -> None:
        runtime = require_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL
        options.add_session_config_entry("session.load_model_format", "ONNX")
        with _failures():
            if data_folder:
                options.add_session_config_entry(
                    "session.model_external_initializers_file_folder_path", os.path.realpath(data_folder)
                )
            self._session = runtime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with _failures():
            names = [output.name for output in self._session.get_outputs()]
            return dict(zip(names, self._session.run(None, dict(feeds)), strict=True))


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions share no base class.
        raise RuntimeFailure(" ".join(str(error).split())) from None
