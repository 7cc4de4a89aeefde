"""The Triton kernels behind the reference kernels' interface."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from tpinfer.kernels.attention import FP8_BYTES, Attending, HeadSteps, Paging
from tpinfer.kernels.on_gpu import attention, delta, matmul, matvec, rows
from tpinfer.kernels.reference import (
    AddAndNorm,
    DeltaTokens,
    Experts,
    Kernels,
    Unary,
    fits_fused_store,
    is_plain_silu,
    token_major,
)
from tpinfer.kernels.weights import Weight

#: Programs that a decode step's kernels aim for: a few for each multiprocessor.
PROGRAMS = 256
#: The most tokens in a step that a graph may hold. Such a step must read nothing back.
GRAPH_TOKENS = 64
#: Up to this many tokens each read a dense layer's packed weights for themselves, mostly from the card's L2 cache.
MATVEC_TOKENS = 2
#: Weights below which a program costs more to start than to run.
SMALLEST_PROGRAM = 8192
FORMATS = {"fp8": matmul.FP8, "int4": matmul.INT4, "int8": matmul.INT8}


class TritonKernels(Kernels):
    name = "triton"
    static = True

    def __init__(self, tensor_cores: bool) -> None:
        self.tensor_cores = tensor_cores

    def _suits(self, tokens: int) -> bool:
        """Before Ampere, Triton multiplies without tensor cores. That keeps up with memory for a few tokens only."""
        return self.tensor_cores or tokens <= GRAPH_TOKENS

    def linear(self, weight: Weight, bias: Tensor | None) -> Unary:
        cublas = super().linear(weight, bias)
        if weight.packing is None:
            return cublas

        def run(x: Tensor) -> Tensor:
            tokens = x.flatten(0, -2).contiguous()
            if not self._suits(len(tokens)):
                return cublas(x)
            multiply = _matvec if len(tokens) <= MATVEC_TOKENS and _is_in_words(weight) else _matmul
            y = multiply(tokens, weight, len(tokens)).view(*x.shape[:-1], weight.rows)
            return y if bias is None else y.add_(bias)

        return run

    def experts(self, gate_up: Weight, down: Weight, activation: Unary = F.silu) -> Experts:
        one_by_one = super().experts(gate_up, down, activation)
        if not is_plain_silu(gate_up, down, activation):
            self.static = False
            return one_by_one
        numbers = torch.arange(len(down.data), device=down.data.device)
        # Few tokens rarely share an expert, so sorting them would be wasted.
        most_unsorted = len(numbers) // 2 if _is_in_words(gate_up) and _is_in_words(down) else 0

        def run(x: Tensor, ids: Tensor, routing_weights: Tensor) -> Tensor:
            if not self._suits(len(x)):
                return one_by_one(x, ids, routing_weights)
            tokens, top_k = ids.shape
            x = x.contiguous()
            ids = ids.contiguous().view(-1)
            routing_weights = routing_weights.contiguous()
            if len(ids) <= most_unsorted:
                hidden = _matvec(x, gate_up, len(ids), ids, top_k=top_k, gated=True)  # [pairs, width]
                return _matvec(hidden, down, tokens, ids, routing_weights)
            sorted_ids, order = ids.sort()
            routing = (order, torch.searchsorted(sorted_ids, numbers, right=True), routing_weights)
            hidden = _matmul(x, gate_up, len(ids), routing, top_k, gated=True)
            return _matmul(hidden, down, len(ids), routing).view(tokens, top_k, -1).sum(1)

        return run

    def rms_norm(self, gain: Tensor, eps: float, offset: float) -> Unary:
        shifted = gain.float() + offset
        return lambda x: _norm(shifted, eps, x.contiguous(), None, 0.0, None)

    def add_rms_norm(self, gain: Tensor, eps: float, offset: float) -> AddAndNorm:
        shifted = gain.float() + offset

        def run(residual: Tensor, update: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            total = residual.new_empty(residual.shape)
            return total, _norm(shifted, eps, residual.contiguous(), update.contiguous(), scale, total)

        return run

    def silu_and_multiply(self, gate_and_up: Tensor) -> Tensor:
        *lead, width = *gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2
        y = gate_and_up.new_empty((*lead, width))
        rows.silu_and_multiply[math.prod(lead), cdiv(width, 1024)](gate_and_up.contiguous(), y, width, BW=1024)
        return y

    def route(self, logits: Tensor, top_k: int, sums_to_one: bool) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = logits.new_empty((tokens, top_k))
        ids = logits.new_empty((tokens, top_k), dtype=torch.long)
        rows.route[(tokens,)](
            logits.contiguous(), weights, ids, EXPERTS=experts, TOP_K=top_k, SUMS_TO_ONE=sums_to_one,
            BE=next_power_of_2(experts), BK=next_power_of_2(top_k), num_warps=1,
        )  # fmt: skip
        return weights, ids

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, tokens, dim = q.shape
        half = cos.shape[-1] // 2
        if cos.shape[0] != batch or cos.shape[-1] > dim:
            return super().rope(q, k, cos, sin)
        q = token_major(q)
        k = token_major(k)
        attention.rotate[batch * tokens, heads + k.shape[1]](
            q, k, cos.contiguous(), sin.contiguous(), HEADS=heads, DIM=dim, HALF=half, BH=next_power_of_2(half)
        )
        return q, k

    def store_heads(
        self, q: Tensor, k: Tensor, v: Tensor, steps: HeadSteps, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        if not fits_fused_store(q, steps, keys):
            return super().store_heads(q, k, v, steps, keys, values, slots)
        batch, heads, _, dim = q.shape
        out = q.new_empty(q.shape)
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        cos, sin = (table if table is None else table.contiguous() for table in (steps.cos, steps.sin))
        attention.store_heads[batch, heads + len(keys)](
            q, k, v, *q.stride()[:2], *k.stride()[:2], *v.stride()[:2],
            *(steps.q_norm or (None, 0.0)), *(steps.k_norm or (None, 0.0)), cos, sin,
            out, keys, values, slots, keys.shape[1],
            HEADS=heads, DIM=dim, HALF=0 if cos is None else cos.shape[-1] // 2, BD=next_power_of_2(dim), num_warps=1,
        )  # fmt: skip
        return out

    def decode_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, paging: Paging, how: Attending, log_sum_exp: Tensor | None = None
    ) -> Tensor:
        batch, heads, _, dim = q.shape
        kv_heads, slots, _ = keys.shape
        group = heads // kv_heads
        width = max(16, next_power_of_2(dim))
        block = 64 if width * q.element_size() <= 256 else 16
        parts = next_power_of_2(min(cdiv(PROGRAMS, batch * kv_heads), cdiv(slots, 64)))
        outs = q.new_empty((batch, heads, parts, dim), dtype=torch.float32)
        masses = q.new_empty((batch, heads, parts), dtype=torch.float32)
        attention.attend_part[batch, kv_heads, parts](
            q.contiguous(), keys, values, paging.page_tables, paging.rows, paging.lengths, outs, masses,
            slots, paging.page_tables.shape[1], how.scale, PAGE=paging.page_size,
            GROUP=group, DIM=dim, WINDOW=how.window, SOFTCAP=how.softcap,
            FORMAT=(matmul.FP8 if keys.dtype == FP8_BYTES else matmul.PLAIN).value,
            BG=max(16, next_power_of_2(group)), BD=width, BS=block, num_stages=2,
        )  # fmt: skip
        y = q.new_empty((batch, 1, heads, dim))
        merged = min(width, 4096 // parts)
        attention.merge_parts[batch * heads, width // merged](
            outs, masses, y, log_sum_exp, DIM=dim, PARTS=parts, BD=merged
        )
        return y

    def delta_rule(self, tokens: DeltaTokens, state: Tensor) -> Tensor:
        out = tokens.v.new_empty(tokens.v.shape)
        sizes = _delta_sizes(tokens)
        delta.delta_chunks[sizes["HEADS"], cdiv(sizes["DIM"], sizes["BV"])](
            *tokens.contiguous(), state, out, len(out), **sizes, CHUNK=16, num_stages=1
        )
        return out

    def delta_step(self, tokens: DeltaTokens, states: Tensor, rows: Tensor, depths: Tensor) -> Tensor:
        out = tokens.v.new_empty(tokens.v.shape)
        sizes = _delta_sizes(tokens)
        delta.delta_step[len(out), sizes["HEADS"], cdiv(sizes["DIM"], sizes["BV"])](
            *tokens.contiguous(), states, rows, depths, out, len(out), **sizes
        )
        return out


def _norm(gain: Tensor, eps: float, x: Tensor, update: Tensor | None, scale: float, total: Tensor | None) -> Tensor:
    y = torch.empty_like(x)
    width = len(gain)
    lanes = next_power_of_2(width)
    rows.rms_norm[(x.numel() // width,)](
        x, update, scale, total, gain, eps, y, WIDTH=width, BW=lanes, num_warps=min(8, cdiv(lanes, 256))
    )
    return y


def _delta_sizes(tokens: DeltaTokens) -> dict[str, Any]:
    _, key_heads, key_dim = tokens.k.shape
    _, heads, dim = tokens.v.shape
    sizes = {"KEY_HEADS": key_heads, "HEADS": heads, "KEY_DIM": key_dim, "DIM": dim}
    return {"scale": key_dim**-0.5, **sizes, "BK": max(16, next_power_of_2(key_dim)), "BV": 16}


def _packing(weight: Weight) -> dict[str, Any]:
    packing = weight.packing
    if not packing or weight.scales is None:
        return {"groups": 0, "phase": 0, "FORMAT": matmul.PLAIN.value, "ROW_BLOCK": 1, "GROUP": 1}
    fixed = {"FORMAT": FORMATS[packing.format].value, "ROW_BLOCK": packing.row_block, "GROUP": packing.group}
    return {"groups": weight.scales.shape[-1], "phase": packing.phase, **fixed}


def _is_in_words(weight: Weight) -> bool:
    """Whether `matvec` can read it: any packed rows are whole 32-bit words, each within one group."""
    return weight.packing is None or (weight.column_groups is None and weight.columns % 8 == 0)


def _matvec(
    x: Tensor,
    weight: Weight,
    count: int,
    ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    top_k: int = 1,
    gated: bool = False,
) -> Tensor:
    width = weight.rows // 2 if gated else weight.rows
    if not weight.data.numel():  # with more ranks than blocks of width, a rank can hold none
        return x.new_zeros((count, width))
    words = weight.data.view(torch.int32) if weight.packing else weight.data
    summed = 1 if routing_weights is None else routing_weights.shape[1]
    # As many rows as still fill the card, since they share each input that a thread loads.
    filling = count * weight.rows // PROGRAMS
    worthwhile = SMALLEST_PROGRAM // (weight.columns * summed)
    block_rows = next_power_of_2(max(min(filling, 8), min(worthwhile, 64), 4))
    per_thread = 1 if weight.packing else 16 // x.element_size()
    lanes = min(next_power_of_2(words.shape[-1]), 256 * per_thread)
    y = x.new_empty((count, width))
    matvec.matvec[count, cdiv(weight.rows, block_rows)](
        x, words, weight.scales, weight.zeros, y, ids, routing_weights, width, weight.columns, words.shape[-1],
        **_packing(weight), GATED=gated, TOP_K=top_k, SUMMED=summed, PER_WORD=weight.columns // words.shape[-1],
        BR=block_rows, BW=lanes, num_warps=max(4, lanes // per_thread // 32),
    )  # fmt: skip
    return y


def _matmul(
    x: Tensor, weight: Weight, count: int, routing: tuple[Tensor, ...] = (), top_k: int = 1, gated: bool = False
) -> Tensor:
    width = weight.rows // 2 if gated else weight.rows
    if not weight.data.numel():
        return x.new_zeros((count, width))
    experts = len(weight.data) if routing else 1
    # Few rows: narrow, deep tiles, so that many programs stream weights. Many rows: square ones, for the tensor cores.
    tokens, columns, depth = (16, 32, 128) if count <= 16 * experts else (64, 64, 64)
    if x.dtype == torch.float32 or weight.packing:
        depth //= 2  # to stay within the 99 KiB of shared memory on consumer cards
    within_group = math.gcd(depth, weight.packing.group, weight.packing.phase) if weight.packing else depth
    is_one_group = weight.column_groups is None and within_group >= 16  # the least that the tensor cores take
    y = x.new_empty((count, width))
    part_rows = weight.rows // (1 if weight.column_groups is None else weight.column_groups.shape[-2])
    matmul.grouped_matmul[cdiv(count, tokens) + min(experts, count) - 1, cdiv(width, columns)](
        x, weight.data, weight.scales, weight.zeros, weight.column_groups, y, *(routing or (None,) * 3),
        count, width, weight.columns, part_rows=part_rows, **_packing(weight),
        MODE=(matmul.SORTED if routing else matmul.DENSE).value, GATED=gated, TOP_K=top_k,
        EXPERTS=experts, LANES=next_power_of_2(experts), ONE_GROUP=is_one_group,
        BM=tokens, BN=columns, BK=within_group if is_one_group else depth, num_stages=3,
    )  # fmt: skip
    return y
