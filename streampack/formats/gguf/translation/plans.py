"""What an architecture says about a model, given its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampack.core.tensors import Tensor
from streampack.formats.gguf.metadata import Scalar
from streampack.formats.gguf.translation.assets import Config


class Origin(NamedTuple):
    """One way in which a checkpoint may hold a tensor."""

    names: tuple[str, ...]  # without the prefix of the model's class
    shape: tuple[int, ...]  # of each
    # Makes the tensor from those. It is given their list.
    transform: Callable[[list[Tensor]], Tensor] = lambda tensors: tensors[0]


class Weight(NamedTuple):
    origins: tuple[Origin, ...]  # The first that the checkpoint has is taken.
    is_optional: bool = False


@dataclass
class Plan:
    keys: dict[str, Scalar] = field(default_factory=dict)  # without the architecture's name
    weights: dict[str, Weight] = field(default_factory=dict)
    tables: dict[str, list[float]] = field(default_factory=dict)  # tensors that follow from the config
    notes: list[str] = field(default_factory=list)

    def add(
        self,
        name: str,
        origin: str,
        *shape: int,
        bias: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """A module's weight and, with `bias`, also that. The transform applies to both."""
        for part, sizes in {"weight": shape, **({"bias": shape[:1]} if bias else {})}.items():
            found = Origin((f"{origin}.{part}",), sizes)
            if transform:
                found = found._replace(transform=lambda tensors: transform(tensors[0]))
            self.weights[f"{name}.{part}"] = Weight((found,))


class Architecture(NamedTuple):
    name: str  # llama.cpp's
    plan: Callable[[Config], Plan]
    defaults: Mapping[str, Any] = {}  # transformers', for the keys that a config may leave out
    # Names that are no weights of the model, and those that are of a part which llama.cpp has no use for.
    buffers: str = r".*rotary_emb\.inv_freq"
    unused: str = ""
