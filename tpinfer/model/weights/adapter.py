"""A PEFT LoRA adapter: which of a model's parameters it changes, and by how much."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tpinfer.errors import InputError
from tpinfer.model.coupling import internals
from tpinfer.model.weights import checkpoint
from tpinfer.model.weights.holding import is_stack
from tpinfer.model.weights.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpinfer.model.weights.slices import SliceReader
from tpinfer.model.weights.stored import Fragment, StoredTensor, read_headers
from tpinfer.text import read_json

#: Settings that are applied, or that matter only to training. Any other that is set is refused.
UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}
#: The others, such as PiSSA, also change the base model, and need to be converted when they are saved.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")


class LowRank(NamedTuple):
    """A parameter changes by `b @ a`. For experts, each has a first axis for them."""

    a: Tensor  # [rank, inputs, ...]
    b: Tensor  # [outputs, rank]

    def at(self, expert: int | None, rows: slice, rest: tuple[slice, ...], device: torch.device) -> Tensor:
        a, b = self if expert is None else (self.a[expert], self.b[expert])
        return torch.tensordot(b[rows].to(device), a[(slice(None), *rest)].to(device), dims=1)


@dataclass(frozen=True)
class _Pair:
    """One `lora_A` and its `lora_B`."""

    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float
    place: internals.Destination


class Adapter:
    def __init__(self, name: str, folder: Path, model: PreTrainedModel) -> None:
        """`model` is whole, and needs no weights. A tensor or a setting that would go unused is an error."""
        self.name = name
        self.model = model
        self.settings = _read_settings(name, folder)
        self.shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        self.tied = internals.tied_names(model)
        #: By parameter.
        self.pairs: dict[str, list[_Pair]] = defaultdict(list)
        #: Whole tensors that take the place of the checkpoint's.
        self.replacements: dict[str, Fragment] = {}
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        whole = {}
        for key, tensor in read_headers([folder / ADAPTER_WEIGHTS]).items():
            key = key.removeprefix("base_model.model.")
            found = FACTOR.fullmatch(key)
            if found:
                module, is_embedding, letter = found.groups()
                # An embedding is the transpose of a linear layer, so its factors change places.
                letter = {"A": "B", "B": "A"}[letter] if is_embedding else letter
                factors[module][letter] = tensor.flipped() if is_embedding else tensor
            else:
                whole[key.replace(".base_layer", "")] = tensor
        unused = [*self._add_replacements(whole), *self._add_pairs(factors)]
        if unused:
            raise InputError(
                f"The adapter {name} has tensors that fit nothing in the model: {checkpoint.some_of(unused)}."
            )
        if not self.pairs and not self.replacements:
            raise InputError(f"The adapter {name} has no tensors.")

    def rank(self, parameter: str) -> int:
        """Return the rank of the change to a parameter, or 0. Gate and up rows that were adapted apart add up."""
        pairs = self.pairs.get(parameter, ())
        return max((pair.rank * pair.place.parts for pair in pairs), default=0)

    def change(self, parameter: str, reader: SliceReader) -> LowRank | None:
        """Return what the adapter adds to a parameter, in float32 on the host, or None if it adds nothing."""
        pairs = self.pairs.get(parameter)
        if not pairs:
            return None
        shape = self.shapes[parameter]
        first = pairs[0]
        if first.place.expert is None:
            a = reader.view(first.a).float()
            b = reader.view(first.b).float().flatten(1) * first.scale
            if not is_stack(parameter, shape):
                return LowRank(a, b)
            a = a.unflatten(0, (shape[0], -1))
            b = b.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
            return LowRank(b.mT, a.mT) if self._is_transposed(first) else LowRank(a, b)
        experts, rows, columns = shape
        rank = self.rank(parameter)
        a = torch.zeros(experts, rank, columns)
        b = torch.zeros(experts, rows, rank)
        for pair in pairs:
            expert = pair.place.expert
            part = pair.place.part
            parts = pair.place.parts
            ranks = slice(part * rank // parts, part * rank // parts + pair.rank)
            a[expert, ranks] = reader.view(pair.a).float()
            b[expert, part * rows // parts : (part + 1) * rows // parts, ranks] = (
                reader.view(pair.b).float() * pair.scale
            )
        return LowRank(a, b)

    def _add_replacements(self, whole: dict[str, StoredTensor]) -> list[str]:
        """Returns the keys that fit nothing."""
        unused = []
        for key, place in internals.destinations(self.model, whole).items():
            if place.parameter in self.shapes and place.expert is None and not place.conversion:
                fragment = Fragment(whole[key], self.shapes[place.parameter])
                self.replacements[place.parameter] = checkpoint.checked(fragment)
            else:
                unused.append(whole[key].key)
        return unused

    def _add_pairs(self, factors: dict[str, dict[str, StoredTensor]]) -> list[str]:
        """Returns the keys that fit nothing."""
        keys = {module: self._parameter_key(module, factors) for module in factors}
        places = internals.destinations(self.model, keys.values())
        unused = []
        for module, key in keys.items():
            place = places[key]
            name = self.tied.get(place.parameter, place.parameter)  # PEFT's merge changes both ends of a tie
            by_letter = factors[module]
            shape = self.shapes.get(name, ())
            if len(by_letter) < 2 or len(shape) < 2 or place.conversion or (place.expert or 0) >= shape[0]:
                unused += [tensor.key for tensor in by_letter.values()]
                continue
            is_fused = is_stack(name, shape) and place.expert is None
            rank = by_letter["A"].shape[0] // (shape[0] if is_fused else 1)
            pair = _Pair(by_letter["A"], by_letter["B"], rank, self._scale(key.removesuffix(".weight"), rank), place)
            self._check_shapes(pair, shape, is_fused)
            if place.expert is None and self.pairs[name]:
                raise InputError(f"The adapter {self.name} changes {name} twice, through weights that are tied.")
            self.pairs[name].append(pair)
        return unused

    def _parameter_key(self, module: str, factors: dict[str, dict[str, StoredTensor]]) -> str:
        """PEFT wraps a module once for each parameter that it targets, in their order, the first innermost."""
        bare = module.replace(".base_layer", "")
        targets = [target.rpartition(".")[2] for target in self.settings.get("target_parameters") or ()]
        leaves = [leaf for leaf in ("gate_up_proj", "down_proj") if leaf in targets]
        if not leaves or not bare.endswith("experts"):
            return f"{bare}.weight"
        wrappers = sorted((wrapper for wrapper in factors if wrapper.replace(".base_layer", "") == bare), reverse=True)
        return f"{bare}.{leaves[wrappers.index(module)]}" if len(wrappers) == len(leaves) else f"{bare}.weight"

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self.settings.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))

    def _is_transposed(self, pair: _Pair) -> bool:
        """Whether these are experts that are held as [experts, inputs, outputs]."""
        owner = self.model.get_submodule(pair.place.parameter.rpartition(".")[0])
        return bool(getattr(owner, "is_transposed", False))

    def _check_shapes(self, pair: _Pair, shape: tuple[int, ...], is_fused: bool) -> None:
        expected: tuple[tuple[int, ...], tuple[int, ...]]
        if is_fused:
            rows, columns = shape[:0:-1] if self._is_transposed(pair) else shape[1:]
            expected = (shape[0] * pair.rank, columns), (rows, shape[0] * pair.rank)
        elif pair.place.expert is not None:
            expected = (pair.rank, shape[2]), (shape[1] // pair.place.parts, pair.rank)
        else:  # a convolution's `b` has a kernel of one element
            expected = (pair.rank, *shape[1:]), (shape[0], pair.rank, *[1] * (len(shape) - 2))
        pair.a.require_shape(expected[0])
        pair.b.require_shape(expected[1])


def _read_settings(name: str, folder: Path) -> dict[str, Any]:
    settings = read_json(str(folder / ADAPTER_CONFIG))
    if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
        raise InputError(f"{name} is not a LoRA adapter: its {ADAPTER_CONFIG} has no peft_type of LORA.")
    refused = [key for key, value in settings.items() if value and key not in UNDERSTOOD]
    if settings.get("init_lora_weights", True) not in PLAIN_STARTS:
        refused.append(f"init_lora_weights={settings['init_lora_weights']}")
    if refused:
        raise InputError(
            f"The adapter {name} uses {', '.join(refused)}, which tpinfer does not apply. "
            "Merge it with PEFT's merge_and_unload, and run the result."
        )
    return settings
