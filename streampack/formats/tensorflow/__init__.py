"""TensorFlow's SavedModels, checkpoints and frozen graphs. A graph is translated to ONNX's ops."""

from streampack.core.errors import UsageError
from streampack.core.format import Format, lazy
from streampack.core.option import Option
from streampack.formats.tensorflow import locating


def _signature_name(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{option}: {value!r} is not a name")
    return value


SIGNATURE: Option[str | None] = Option(
    "signature",
    None,
    _signature_name,
    "which function of a SavedModel to convert (default: serving_default, or its only one)",
    "NAME",
    omits_default=True,
)
SAVED_MODEL_FORMAT = Format(
    "tensorflow-savedmodel",
    "SavedModel",
    detect=locating.is_saved_model,
    read=lazy(f"{__name__}.saved_model.reader:read"),
    locate=locating.saved_model_in,
    usual_names=[locating.SAVED_MODEL],
    reading_options=[SIGNATURE],
)
CHECKPOINT_FORMAT = Format(
    "tensorflow-checkpoint",
    "TensorFlow's checkpoints",
    detect=locating.is_index,
    read=lazy(f"{__name__}.checkpoint.reader:read"),
    locate=locating.index_of,
)
FORMAT = Format(
    "tensorflow",
    "GraphDef",
    detect=lazy(f"{__name__}.detect:detect"),
    is_guessed=True,
    read=lazy(f"{__name__}.reader:read"),
)
