"""Stock Transformers on a checkpoint's first layers, on the CPU, with none of the engine's kernels."""

import copy
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tpinfer.model.blueprint import Blueprint
from tpinfer.model.checkpoint import Piece, Stored
from tpinfer.model.quantization import Quantization


def load_reference(blueprint: Blueprint, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(blueprint.config)
    settings: dict[str, Any] = {
        "dtype": dtype,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "use_kernels": False,
    }
    if blueprint.quantization is None:
        return type(blueprint.skeleton).from_pretrained(blueprint.files.folder, config=config, **settings)
    # Stock code needs further packages for these formats, or drops their scales, so it is given the values as floats.
    del config.quantization_config
    state = {
        piece.values.key.replace(".qweight", ".weight"): _floats(piece, blueprint.quantization)
        for pieces in blueprint.pieces.values()
        for piece in pieces
    }
    return type(blueprint.skeleton).from_pretrained(None, config=config, state_dict=state, **settings)


def _floats(piece: Piece, quantization: Quantization) -> Tensor:
    values = _read(piece.values)
    if piece.scales is None:
        return values
    scales = _read(piece.scales).float()
    if quantization.format == "int4":  # [inputs / 8, outputs]
        values = torch.stack([(values >> shift & 15) - 8 for shift in range(0, 32, 4)], dim=1).flatten(0, 1)
        return (values * scales.repeat_interleave(quantization.group or len(values), 0)[: len(values)]).T.contiguous()
    block = (quantization.block_rows, quantization.group)[:: -1 if piece.values.transposed else 1]
    scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float() * scales[..., : values.shape[-2], : values.shape[-1]]


def _read(stored: Stored) -> Tensor:
    with safe_open(stored.file, "pt") as file:
        return file.get_tensor(stored.key)
