"""The Triton kernels behind the reference kernels' interface."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from tpinfer.kernels import triton_kernels as tk
from tpinfer.kernels.attention import FP8_BYTES, Attending, Paging
from tpinfer.kernels.reference import Experts, Kernels, Unary, is_plain_silu, store, token_major
from tpinfer.kernels.weights import Weight

#: Programs that decode attention aims for: a few for each multiprocessor.
PROGRAMS = 256
#: The most tokens in a step that a graph may hold. Such a step must read nothing back.
GRAPH_TOKENS = 64
FORMATS = {"fp8": tk.FP8, "int4": tk.INT4, "int8": tk.INT8}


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
            rows = x.flatten(0, -2).contiguous()
            if not self._suits(len(rows)):
                return cublas(x)
            y = _matmul(rows, weight, tk.DENSE, len(rows)).view(*x.shape[:-1], weight.rows)
            return y if bias is None else y.add_(bias)

        return run

    def experts(self, gate_up: Weight, down: Weight, activation: Unary = F.silu) -> Experts:
        one_by_one = super().experts(gate_up, down, activation)
        if not is_plain_silu(gate_up, down, activation):
            self.static = False
            return one_by_one
        numbers = torch.arange(len(down.data), device=down.data.device)

        def run(x: Tensor, ids: Tensor, routing_weights: Tensor) -> Tensor:
            if not self._suits(len(x)):
                return one_by_one(x, ids, routing_weights)
            (tokens, top_k), ids = ids.shape, ids.contiguous().view(-1)
            mode, routing = tk.PAIRS, (ids, ids, ids, routing_weights.contiguous())
            if len(ids) > len(numbers) // 2:
                sorted_ids, order = ids.sort()
                mode, routing = tk.SORTED, (ids, order, torch.searchsorted(sorted_ids, numbers, right=True), routing[3])
            hidden = _matmul(x.contiguous(), gate_up, mode, len(ids), routing, top_k, gated=True)  # [pairs, width]
            return _matmul(hidden, down, mode, len(ids), routing).view(tokens, top_k, -1).sum(1)

        return run

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        (batch, heads, tokens, dim), half = q.shape, cos.shape[-1] // 2
        if cos.shape[0] != batch or cos.shape[-1] > dim:
            return super().rope(q, k, cos, sin)
        q, k = token_major(q), token_major(k)
        tk.rotate[batch * tokens, heads + k.shape[1]](
            q, k, cos.contiguous(), sin.contiguous(), HEADS=heads, DIM=dim, HALF=half, BH=next_power_of_2(half)
        )
        return q, k

    def decode_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Tensor,
        values: Tensor,
        paging: Paging,
        how: Attending,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        store(k, v, keys, values, paging.slots)
        (batch, heads, _, dim), (kv_heads, slots, _) = q.shape, keys.shape
        parts = min(64, next_power_of_2(cdiv(PROGRAMS, batch * kv_heads)))
        outs = q.new_empty((batch, heads, parts, dim), dtype=torch.float32)
        masses = q.new_empty((batch, heads, parts), dtype=torch.float32)
        group, width = heads // kv_heads, max(16, next_power_of_2(dim))
        tk.attend_part[batch, kv_heads, parts](
            q.contiguous(), keys, values, paging.page_tables, paging.rows, paging.lengths, outs, masses,
            slots, paging.page_tables.shape[1], how.scale, PAGE=paging.page_size,
            GROUP=group, DIM=dim, WINDOW=how.window, SOFTCAP=how.softcap,
            FORMAT=(tk.FP8 if keys.dtype == FP8_BYTES else tk.PLAIN).value,
            BG=max(16, next_power_of_2(group)), BD=width,
            BS=64 if width * q.element_size() <= 256 else 16, num_stages=2,
        )  # fmt: skip
        y = q.new_empty((batch, 1, heads, dim))
        tk.merge_parts[(batch * heads,)](outs, masses, y, log_sum_exp, DIM=dim, PARTS=parts, BD=width)
        return y


def _matmul(
    x: Tensor,
    weight: Weight,
    mode: Any,
    count: int,
    routing: tuple[Tensor, ...] = (),
    top_k: int = 1,
    gated: bool = False,
) -> Tensor:
    width = weight.rows // 2 if gated else weight.rows
    if not weight.data.numel():  # with more ranks than blocks of width, a rank can hold none
        return x.new_zeros((count, width))
    experts = 1 if mode is tk.DENSE else len(weight.data)
    # Few rows: narrow, deep tiles, so that many programs stream weights. Many rows: square ones, for the tensor cores.
    rows, columns, depth = (16, 32, 128) if count <= 16 * experts else (64, 64, 64)
    if x.dtype == torch.float32 or weight.packing:
        depth //= 2  # to stay within the 99 KiB of shared memory on consumer cards
    blocks = count if mode is tk.PAIRS else cdiv(count, rows) + min(experts, count) - 1
    y = x.new_empty((count, width))
    packing, scales = weight.packing, x if weight.scales is None else weight.scales
    part_rows = weight.rows // (1 if weight.column_groups is None else weight.column_groups.shape[-2])
    tk.grouped_matmul[blocks, cdiv(width, columns)](
        x, weight.data, scales, weight.zeros, weight.column_groups, y, *(routing or (x,) * 4),
        count, width, weight.columns, scales.shape[-1] if packing else 0, packing.phase if packing else 0, part_rows,
        MODE=mode.value, GATED=gated, TOP_K=top_k, EXPERTS=experts, LANES=next_power_of_2(experts),
        FORMAT=(FORMATS[packing.format] if packing else tk.PLAIN).value,
        ROW_BLOCK=packing.row_block if packing else 1, GROUP=packing.group if packing else 1,
        BM=rows, BN=columns, BK=depth, num_stages=3,
    )  # fmt: skip
    return y
