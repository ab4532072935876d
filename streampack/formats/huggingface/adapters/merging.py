"""--lora: PEFT's arithmetic, as recipes over those tensors of the base that the adapter touches."""

from dataclasses import replace
from math import prod

from streampack.core.dtypes import F32, F64
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.core.recipes import Part
from streampack.core.tensors import Tensor
from streampack.formats.huggingface import assets
from streampack.formats.huggingface.adapters import experts, vocabulary
from streampack.formats.huggingface.adapters.contents import Pair, sort_tensors
from streampack.formats.huggingface.adapters.names import Names
from streampack.formats.huggingface.adapters.settings import Settings
from streampack.formats.huggingface.config import config_of, with_config
from streampack.formats.huggingface.naming import TRANSPOSED_MODELS
from streampack.formats.huggingface.ties import is_head
from streampack.recipes.cast import in_dtype
from streampack.recipes.low_rank import LowRankUpdate, Renormalized
from streampack.recipes.rearranging import Joined
from streampack.recipes.sums import WeightedSum
from streampack.recipes.transposing import transposed
from streampack.weights.average import merged_dtype
from streampack.weights.screening import Screen


class Merge:
    def __init__(self, base: Model, adapter: Model, path: str, scale: float, screen: Screen) -> None:
        self._base, self._adapter, self._path, self._scale, self._screen = base, adapter, path, scale, screen
        self._settings, self._config = Settings(adapter.assets[assets.ADAPTER_CONFIG]), config_of(base)
        self._tensors, self._notes, self._misfit = dict(base.tensors), list(base.notes), base.misfit
        self._changed: set[str] = set()
        self._updated: set[str] = set()  # by a pair of factors
        # A classifier's output layer is another one, so to its adapter the embedding stands alone.
        is_generative = self._settings.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        self._tie = vocabulary.find_tie(self._config, base.tensors) if is_generative else None
        self._may_share = is_generative and not self._tie
        if self._tie:
            self._tensors.setdefault(self._tie.head, base.tensors[self._tie.embedding])
        self._names = Names(self._tensors, self._config.get("model_type"))

    def run(self, changed: set[str]) -> Model:
        contents = sort_tensors(self._adapter, self._path)
        self._replace(contents.saved, changed)
        self._train_tokens(contents.tokens)
        self._add_pairs(contents.pairs)
        self._settle_tie()
        changed |= self._changed
        tokenizer = assets.of_tokenizer(self._adapter.assets)
        model = replace(self._base, tensors=self._tensors, notes=self._notes, misfit=self._misfit)
        model.assets = assets.overlaid(model.assets, tokenizer) if model.assets else {}
        if tokenizer and _has_a_template(self._base) and not _has_a_template(model):
            self._notes.append(
                f"warning: the tokenizer beside {self._path} replaces the base's, and has no chat template"
            )
        return with_config(model, self._config)

    def _misfits(self, what: str) -> ConversionError:
        trained = self._settings.get("base_model_name_or_path")
        return ConversionError(
            f"{self._path} does not fit the base: {what}"
            + (f"; it was trained on {trained!r}" if trained else "")
        )

    def _find(self, name: str) -> str:
        if not (found := self._names.find(name)):
            raise self._misfits(f"that has no tensor {name!r}")
        if not (dtype := self._tensors[found].dtype).is_castable or dtype == F64:
            raise ConversionError(
                f"tensor {found!r} is {dtype.name}, and an adapter is only merged into f32 or less"
            )
        return found

    def _set(self, name: str, values: Tensor) -> None:
        """The values are rounded to the base's dtype. A later step starts from them as they were before."""
        old = self._tensors.get(name)
        if old and old.dtype.is_castable and values.dtype.is_castable:
            values = in_dtype(values, merged_dtype(old), self._screen.options.on_overflow)
        self._tensors[name] = values
        self._changed.add(name)

    def _replace(self, saved: dict[str, Tensor], changed_before: set[str]) -> None:
        by_name = {self._names.find(key) or key: tensor for key, tensor in saved.items()}
        if len(by_name) < len(saved):
            raise self._misfits("two of its tensors stand for the same weight")
        for name, other in (self._tie, self._tie[::-1]) if self._tie else ():
            # Unless a module was trained as a copy, what it saved is the matrix that both layers share.
            if name in by_name and not self._settings.saves(name):
                by_name.setdefault(other, by_name[name])
        resized, added = [], []
        for name, tensor in by_name.items():
            if name in changed_before:
                raise ConversionError(f"{self._path} replaces {name!r}, which would undo an earlier --lora")
            if (old := self._tensors.get(name)) is None:
                if not self._settings.saves(name):
                    raise self._misfits(f"that has no tensor {name!r}")
                added.append(name)
            elif tensor.shape != old.shape:
                is_a_head = vocabulary.has_a_row_for_each_token(name)
                if (
                    tensor.shape[1:] != old.shape[1:]
                    or not tensor.count
                    or not (is_a_head or self._settings.saves(name))
                ):
                    raise self._misfits(f"its {name!r} is {list(tensor.shape)}, and not {list(old.shape)}")
                if is_a_head:
                    resized.append(name)
                else:
                    self._misfit = self._misfit or f"the adapter changes the shape of {name!r}"
            self._set(name, tensor)
        if resized:
            vocabulary.resize(self._config, self._tensors, resized[0])
            if not assets.has_vocabulary(self._adapter.assets):
                self._notes.append(
                    f"warning: {self._path} resizes the vocabulary, but has no tokenizer beside it"
                )
        if added:
            self._notes.append(
                f"the adapter adds {name_some(added)}; load the model with a class that has it"
            )
        if by_name and self._scale != 1:
            self._notes.append(f"the adapter replaces {name_some(list(by_name))} whole, whatever its scale")

    def _train_tokens(self, tokens: dict[str, Tensor]) -> None:
        modules = {self._find(f"{module}.weight"): module for module in tokens}
        # The rows serve both tied layers, and PEFT may save them a second time for the output layer.
        if self._tie and modules.keys() >= set(self._tie):
            own, again = tokens[modules[self._tie.embedding]], tokens[modules.pop(self._tie.head)]
            if not vocabulary.are_equal(own, again, self._screen):
                raise self._misfits("its trainable tokens differ between two layers that are tied there")
        for module in modules.values():
            self._overwrite_rows(module, tokens[module])

    def _overwrite_rows(self, module: str, rows: Tensor) -> None:
        found, indices = self._find(f"{module}.weight"), self._settings.token_indices(module)
        for name in self._tie if self._tie and found in self._tie else [found]:
            old = self._tensors[name]
            is_inside = len(set(indices)) == len(indices) and all(0 <= row < old.shape[0] for row in indices)
            if len(old.shape) != 2 or rows.shape != (len(indices), old.shape[1]) or not is_inside:
                raise self._misfits(
                    f"its trainable tokens are no rows of {name!r}, which is {list(old.shape)}"
                )
            width, stretches, position = old.shape[1], [], 0
            for row, number in sorted((row, number) for number, row in enumerate(indices)):
                stretches += [Part(0, position, row * width), Part(1, number * width, (number + 1) * width)]
                position = (row + 1) * width
            parts = tuple(
                part for part in (*stretches, Part(0, position, old.count)) if part.start < part.stop
            )
            self._set(name, Joined((in_dtype(old, F32), in_dtype(rows, F32)), parts, old.shape))

    def _add_pairs(self, pairs: list[Pair]) -> None:
        if self._scale != 1 and self._settings.get("use_dora"):
            self._notes.append(
                "as in PEFT, the scale of a DoRA adapter weighs its update, and not its magnitudes"
            )
        stacked: list[tuple[Pair, experts.Stack]] = []
        targeted = self._settings.names("target_parameters")
        for pair in pairs:
            if bool(pair.magnitudes) != bool(self._settings.get("use_dora")):
                raise ConversionError(f"{self._path}: use_dora and the tensors of {pair.module!r} disagree")
            if stack := experts.stack_for(pair, targeted, self._names, self._tensors):
                stacked.append((pair, stack))
            else:
                self._add_to_module(pair)
        # A square matrix fits both ways, but all stacks of a model lie alike.
        ways = [way for pair, stack in stacked if stack.shape[0] > 1 and len(way := stack.fits(pair)) == 1]
        for pair, stack in stacked:
            way = stack.fits(pair)
            if len(way) > 1:
                way = {False} if stack.shape[0] == 1 else set().union(*ways)
            if len(way) != 1 or pair.magnitudes or pair.bias:
                raise ConversionError(
                    f"{self._path} does not show which way round it updates {stack.parameter!r}"
                )
            if pair.a.shape[0] != pair.b.shape[1]:
                raise self._misfits(f"lora_A and lora_B of {stack.parameter!r} differ in their rank")
            rank = pair.a.shape[0] // stack.shape[0]
            scale = self._scale * self._settings.scale_of(stack.parameter, rank)
            for name, left, right, height, width in experts.updates(
                stack, pair, rank, is_transposed=True in way
            ):
                base = self._base_of_update(name)
                self._set(name, LowRankUpdate(base, left, right, height, rank, width, scale))

    def _base_of_update(self, name: str) -> Tensor:
        if self._find(name) in self._updated:
            raise self._misfits(f"two of its modules stand for {name!r}")
        self._updated.add(name)
        return self._tensors[name].source

    def _add_to_module(self, pair: Pair) -> None:
        # torch's MultiheadAttention has its three input projections in one parameter.
        name = self._names.find(f"{pair.module}.in_proj_weight") or self._find(f"{pair.module}.weight")
        base, a, b = self._base_of_update(name), pair.a, pair.b
        is_pair = len(a.shape) == len(b.shape) > 1 and b.shape[1] == a.shape[0] and prod(b.shape[2:]) == 1
        product = (b.shape[0], *a.shape[1:]) if is_pair else None
        is_transposed = self._is_transposed(pair, name)
        if not product or (product[::-1] if is_transposed else product) != base.shape:
            raise self._misfits(
                f"lora_B {list(b.shape)} times lora_A {list(a.shape)} is no update of {name!r}, "
                f"which is {list(base.shape)}"
            )
        rank, height = a.shape[0], base.shape[0]
        scale = self._scale * self._settings.scale_of(pair.module, rank)
        left, right = (transposed(a), transposed(b)) if is_transposed else (b, a)
        merged: Tensor = LowRankUpdate(base, left, right, height, rank, base.count // height, scale)
        if pair.magnitudes:
            if pair.magnitudes.count != b.shape[0]:
                raise self._misfits(f"its magnitudes for {name!r} are {list(pair.magnitudes.shape)}")
            merged = Renormalized(merged, pair.magnitudes, int(is_transposed))
        self._set(name, merged)
        if pair.bias:
            old = self._tensors[name := self._find(f"{pair.module}.bias")].source
            if old.shape != pair.bias.shape:
                raise self._misfits(f"its bias for {name!r} is {list(pair.bias.shape)}")
            self._set(name, WeightedSum((old, pair.bias), (1.0, scale)))

    def _is_transposed(self, pair: Pair, name: str) -> bool:
        """PEFT resets fan_in_fan_out for each layer, so the saved value is only that of the last one."""
        shape = self._tensors[name].shape
        if len(shape) != 2 or pair.is_embedding:
            return len(shape) == 2
        may_be = self._settings.get("fan_in_fan_out") or self._config.get("model_type") in TRANSPOSED_MODELS
        return bool(may_be) and not is_head(name) and shape == (*pair.a.shape[1:], *pair.b.shape[:1])

    def _settle_tie(self) -> None:
        tensors = self._tensors
        if self._may_share and vocabulary.shares_a_change(self._config, tensors, self._changed):
            self._notes.append(
                "warning: if the embedding and the output layer are tied, the adapter now changes both, as "
                "after PEFT's merge; in training it changed one"
            )
        if not (tie := self._tie):
            return
        if self._changed.isdisjoint(tie) or vocabulary.are_equal(
            tensors[tie.embedding], tensors[tie.head], self._screen
        ):
            if tie.head not in self._base.tensors:
                del tensors[tie.head]
        else:
            vocabulary.untie(self._config)
            self._notes.append(
                f"{tie.head!r} is no longer tied to the embedding, since the adapter sets them apart"
            )


def _has_a_template(model: Model) -> bool:
    settings = model.assets.get("tokenizer_config.json")
    is_inside = settings is not None and b'"chat_template"' in settings.read()
    return is_inside or any(name.startswith("chat_template.") for name in model.assets)
