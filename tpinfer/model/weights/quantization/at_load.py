"""Packs a checkpoint in floats as it loads. A group goes by the whole matrix's columns, so no rank count changes it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpinfer.kernels.attention import FP8_BYTES, LARGEST_FP8, as_cached
from tpinfer.kernels.weights import Packing
from tpinfer.model.partition import Block
from tpinfer.model.weights.quantization.scheme import Scheme
from tpinfer.model.weights.quantization.tensors import pack_nibbles

FP8 = Scheme("fp8", "bytes", block_rows=1, group=128)
INT4 = Scheme("int4", "words", block_rows=1, group=64, has_zeros=True)
METHODS = ("fp8", "int4")
#: Shares of a group's range that are tried. Clipping its outliers often rounds the rest more closely.
RANGE_SHARES = (1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85)
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def block_schemes(method: str, blocks: Sequence[Block]) -> dict[Block, Scheme]:
    """Return the scheme of each block that is packed. Four bits go only where most of the bytes are.

    Every token passes through attention and any shared expert, so their errors count far more than their size.
    """
    layers = [block for block in blocks if block.kind != "vocabulary"]
    if method == "fp8":
        return dict.fromkeys(layers, FP8)
    routed = [block for block in layers if block.kind == "experts"]
    return dict.fromkeys(routed, INT4) or {block: INT4 if block.kind == "mlp" else FP8 for block in layers}


def remark(schemes: Sequence[Scheme], has_experts: bool) -> str:
    if INT4 not in schemes:
        return "The layers' weights are packed to FP8 as they load."
    if has_experts:
        return "The routed experts are packed to 4 bits as they load, and the rest stays in floats."
    return "The MLPs are packed to 4 bits as they load, and attention to FP8."


def pack(values: Tensor, packing: Packing, columns: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the rank's `columns` as they are held, and their companions. `values` is float32 [rows, whole groups]."""
    groups = F.pad(values, (0, -values.shape[1] % packing.group)).unflatten(1, (-1, packing.group))
    kept = slice(packing.phase, packing.phase + columns)
    if packing.format == "fp8":
        scales = groups.abs().amax(-1).div_(LARGEST_FP8).clamp_(min=SMALLEST_SCALE)
        return as_cached(groups / scales[..., None], FP8_BYTES).flatten(1)[:, kept], {"scales": scales}
    levels, scales, zeros = _to_four_bits(groups)
    return pack_nibbles(levels.flatten(1)[:, kept].to(torch.int8) & 15), {"scales": scales, "zeros": zeros}


def _to_four_bits(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return levels from -8 to 7, and each group's scale and zero point."""
    lowest = groups.amin(-1, keepdim=True).clamp_(max=0)
    whole_step = (groups.amax(-1, keepdim=True).clamp_(min=0) - lowest).div_(15).clamp_(min=SMALLEST_SCALE)
    zeros = -8 - (lowest / whole_step).round_()
    steps = groups / whole_step
    shares = torch.tensor(RANGE_SHARES, device=groups.device)

    whole_steps = steps.mul(256).round_()  # sums of whole numbers are the same in any order, and so on any rank

    def fit(share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the levels for that share, the scale that then suits them best, and how much of the group is kept."""
        levels = (steps / share).round_().add_(zeros).clamp_(-8, 7)
        values = levels - zeros
        overlap = (values * whole_steps).sum(-1, keepdim=True)
        scale = overlap / values.square_().sum(-1, keepdim=True).clamp_(min=1)
        return levels, scale / 256, scale * overlap

    best = torch.cat([fit(share)[2] for share in shares], dim=-1).argmax(-1, keepdim=True)
    levels, scale, _ = fit(shares[best])
    return levels, (whole_step * scale)[..., 0], zeros[..., 0]
