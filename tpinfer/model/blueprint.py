"""A model as its config describes it, before any weight is read."""

import copy
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tpinfer import log
from tpinfer.errors import InputError, first_line, reading
from tpinfer.kernels.attention import FP8_BYTES
from tpinfer.kernels.weights import Packing
from tpinfer.model import checkpoint, internals
from tpinfer.model.blocks import find_blocks
from tpinfer.model.cache import CacheSpec
from tpinfer.model.hub import ModelFiles
from tpinfer.model.layers import KINDS
from tpinfer.model.partition import Block, Cut, Part, Share, partition
from tpinfer.model.quantization import read_quantization
from tpinfer.model.slices import SliceReader

#: What to use in place of model types that Transformers does not know.
ALTERNATIVES = {
    "deepseek_vl_v2": "DeepSeek-VL2 runs only in DeepSeek's own package; a Qwen3-VL model does the same job here.",
    "internvl_chat": "Use the repository whose name ends in -hf, such as OpenGVLab/InternVL3-14B-hf.",
}


def read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        raw = json.loads((files.folder / "config.json").read_bytes())
        kind = raw["model_type"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"The config.json of {files.name} is not JSON with a model_type: {error}.") from None
    if kind in ALTERNATIVES or (
        kind not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in raw)
    ):
        other = "It brings its own code, which --trust-remote-code allows." if "auto_map" in raw else ""
        unknown = f"Transformers {transformers.__version__} cannot load {files.name}, whose type is {kind}."
        raise InputError(f"{unknown} {ALTERNATIVES.get(kind, other)}".strip())
    try:
        return AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"The config of {files.name} cannot be used: {' '.join(str(error).split())}") from None


@dataclass(frozen=True)
class Holding:
    """What a rank holds of one parameter."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    cut: Cut | None
    packing: Packing | None = None
    groups: range = range(0)  # the columns of the stored scales that it needs

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-2] // self.packing.row_block, len(self.groups)) if self.packing else (0,)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize + math.prod(self.scale_shape) * 4


class Blueprint:
    def __init__(
        self,
        files: ModelFiles,
        config: Any,
        dtype: torch.dtype,
        extra_plan: Mapping[str, str],
        trust_remote_code: bool,
        language_model_only: bool = False,
    ) -> None:
        self.files, self.config, self.dtype, self.trust_remote_code = files, config, dtype, trust_remote_code
        self.language_model_only = language_model_only
        self.quantization = read_quantization(getattr(config, "quantization_config", None))
        self.whole: Blueprint | None = None  # if this has only the first layers of it
        self.skeleton = self.build()
        #: The skeleton's, by name. A plan looks up every block many times.
        self.module = functools.cache(self.skeleton.get_submodule)
        self.tied = internals.tied_names(self.skeleton)
        self.ties_checked = False
        self.blocks: list[Block] = find_blocks(self.skeleton, extra_plan)
        self._partition = functools.cache(functools.partial(partition, self.blocks))
        self.shapes = {
            name: (tuple(p.shape), p.dtype) for name, p in self.skeleton.named_parameters(remove_duplicate=False)
        }

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def layers(self) -> int:
        return int(self.config.get_text_config().num_hidden_layers)

    @property
    def hidden_size(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    def first_layers(self, count: int, dtype: torch.dtype, extra_plan: Mapping[str, str]) -> "Blueprint":
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        if vars(text).get("layer_types"):
            text.layer_types = text.layer_types[:count]
        text.num_hidden_layers = min(count, self.layers)
        shorter = Blueprint(self.files, config, dtype, extra_plan, self.trust_remote_code, self.language_model_only)
        shorter.whole = self
        return shorter

    def build(self) -> Any:
        """A new, unsplit model without weights."""
        multimodal = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto_class = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        if self.config.is_encoder_decoder:
            raise InputError(f"{self.files.name} is an encoder-decoder model, and tpinfer runs decoder-only ones.")
        try:
            model = internals.build_empty(auto_class, copy.deepcopy(self.config), self.dtype, self.trust_remote_code)
        except ValueError as error:
            raise InputError(f"{self.files.name} is not a model that generates text: {first_line(error)}") from None
        if self.has_generation_config:
            with reading(f"The generation_config.json of {self.files.name}"):
                model.generation_config = GenerationConfig.from_pretrained(self.files.folder)
        return model

    @property
    def has_generation_config(self) -> bool:
        return (self.files.folder / "generation_config.json").exists()

    @cached_property
    def pieces(self) -> dict[str, list[checkpoint.Piece]]:
        if self.whole:
            own = self.skeleton.state_dict()
            return {name: pieces for name, pieces in self.whole.pieces.items() if name in own}
        return checkpoint.match(self.skeleton, checkpoint.read_headers(self.files.weight_files()), self.quantization)

    def untie_if_different(self) -> bool:
        """Transformers keeps both ends of a tied pair if the checkpoint holds two different tensors. True if so."""
        if not self.tied or self.ties_checked or not self.files.has_weights():
            return False
        self.ties_checked = True
        different = [second for second, first in self.tied.items() if self._differ(first, second)]
        for second in different:
            first = self.tied.pop(second)
            log.note_once(f"The config ties {second} to {first}, but the checkpoint's two differ, so both are loaded.")
        return bool(different)

    def _differ(self, first: str, second: str) -> bool:
        if second not in self.pieces:
            return False
        reader = SliceReader(torch.device("cpu"))
        one, other = (self.pieces[name][0].values for name in (first, second))
        runs = ((slice(start, start + 1024),) for start in range(0, one.shape[0], 1024))
        return not all(torch.equal(reader.view(one, run), reader.view(other, run)) for run in runs)

    @cached_property
    def layer_list(self) -> str | None:
        """The name of the list of decoder layers, if all of them are in one."""
        *blocks, _embedding, _head = self.blocks
        for name, module in self.skeleton.named_modules():
            is_list = isinstance(module, torch.nn.ModuleList) and len(module) == self.layers
            if is_list and all(block.module.startswith(f"{name}.") for block in blocks):
                return str(name)
        return None

    def layer_of(self, name: str) -> int | None:
        """The decoder layer that a module or a parameter is in."""
        prefix = f"{self.layer_list}."
        return int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None

    def shares(self, part: Part) -> list[Share]:
        shares = self._partition(part.tp_size, part.tp_rank)
        return [share for share in shares if self._is_in(part, share.block.module)]

    def _is_in(self, part: Part, name: str) -> bool:
        if part.layers is None:
            return True
        layer = self.layer_of(name)
        if layer is None:
            return part.has_ends or name in self._around_layers
        return layer in part.layers

    @cached_property
    def _around_layers(self) -> frozenset[str]:
        """The decoder's other parameters, such as its final norm. They are small, and every stage has them."""
        model = self.skeleton
        ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        return self._names_of(set(model.get_decoder().parameters()) - ends)

    def _names_of(self, parameters: set[Any]) -> frozenset[str]:
        named = self.skeleton.named_parameters(remove_duplicate=False)
        return frozenset(name for name, parameter in named if parameter in parameters)

    def cache_spec(self, part: Part, max_num_seqs: int, kv_cache_dtype: str) -> CacheSpec:
        layers = {}
        for share in self.shares(part):
            module = self.module(share.block.module)
            if spec := KINDS[share.block.kind].cache_spec(module, share, self.dtype):
                layers[module.layer_idx] = spec
        return CacheSpec(
            layers,
            kv_dtype=FP8_BYTES if kv_cache_dtype == "fp8" else self.dtype,
            max_num_seqs=max_num_seqs,
            is_recurrent=any(KINDS[block.kind].is_recurrent for block in self.blocks),
            dcp_size=part.dcp_size,
            dcp_rank=part.tp_rank % part.dcp_size,
        )

    def holdings(self, part: Part) -> dict[str, Holding]:
        """Every parameter of one rank, a tied pair once."""
        cuts = {name: cut for share in self.shares(part) for name, cut in share.cuts().items()}
        packed = self._packed()
        loaded = [name for name in self.shapes if name not in self.tied and name not in self.unloaded]
        own = [name for name in loaded if self._is_in(part, name)]
        return {name: self._holding(name, cuts.get(name), name in packed) for name in own}

    @cached_property
    def unloaded(self) -> frozenset[str]:
        """The parameters of the vision tower and its projector, if they are left out."""
        if not self.language_model_only:
            return frozenset()
        model = self.skeleton
        modules = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
        needed = self._names_of({parameter for module in modules for parameter in module.parameters()})
        return frozenset(self.shapes) - needed

    def unsplit_share(self) -> float:
        """Of the language model's parameters, by count."""
        split = {sharding.parameter for block in self.blocks for sharding in block.shardings}
        own = set(self.skeleton.get_decoder().parameters())
        sizes = {name: parameter.numel() for name, parameter in self.skeleton.named_parameters() if parameter in own}
        return sum(size for name, size in sizes.items() if name not in split) / sum(sizes.values())

    def _packed(self) -> set[str]:
        if self.quantization is None:
            return set()
        if self.files.has_weights():
            return {name for name, pieces in self.pieces.items() if pieces[0].scales}
        return self.quantization.declared(self.skeleton, self.blocks)

    def _holding(self, name: str, cut: Cut | None, packed: bool) -> Holding:
        whole, dtype = self.shapes[name]
        shape = tuple(cut.length if cut and dim == cut.dim else size for dim, size in enumerate(whole))
        if not packed or self.quantization is None:
            return Holding(shape, dtype, cut)
        rows = cut.spans if cut and cut.dim == len(whole) - 2 else (range(whole[-2]),)
        columns = cut.spans[0] if cut and cut.dim == len(whole) - 1 else range(whole[-1])
        packing, groups = self.quantization.packing(rows, columns, whole[-1])
        stored = torch.uint8 if packing.format == "fp8" else torch.int32
        return Holding((*shape[:-1], shape[-1] // packing.per_element), stored, cut, packing, groups)
