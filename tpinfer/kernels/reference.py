"""Every fast operation in plain torch. These define what the kernels must compute, and run where they cannot."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tpinfer.kernels.attention import Attending, Paging, attend, from_cached, last_log_sum_exp, read_pages
from tpinfer.kernels.weights import Weight

Unary = Callable[[Tensor], Tensor]
#: (hidden [tokens, size], expert ids [tokens, k], routing weights [tokens, k]) to [tokens, size]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Kernels:
    """Operations on weights are bound once and return a function, so that a step pays for no set-up."""

    name = "torch"
    #: Whether a decode step reads nothing back from the device, so that it can be captured as a graph.
    static = False

    def linear(self, weight: Weight, bias: Tensor | None) -> Unary:
        return lambda x: F.linear(x, weight.floats(x.dtype), bias)

    def experts(self, gate_up: Weight, down: Weight, activation: Unary = F.silu) -> Experts:
        def run(x: Tensor, ids: Tensor, routing_weights: Tensor) -> Tensor:
            out = torch.zeros_like(x, dtype=torch.float32)
            sorted_ids, pairs = ids.flatten().sort()
            hit, counts = sorted_ids.unique_consecutive(return_counts=True)
            for expert, own in zip(hit.tolist(), pairs.split(counts.tolist())):
                tokens = own // ids.shape[1]
                gate, up = F.linear(x[tokens], gate_up.floats(x.dtype, expert)).tensor_split(2, dim=-1)
                y = F.linear(activation(gate) * up, down.floats(x.dtype, expert))
                out.index_add_(0, tokens, y.float() * routing_weights.flatten()[own, None])
            return out.to(x.dtype)

        return run

    def rms_norm(self, gain: Tensor, eps: float, offset: float) -> Unary:
        """x / rms(x) * (gain + offset)"""
        if not offset:
            return lambda x: F.rms_norm(x, gain.shape, gain, eps)
        shifted = gain.float() + offset
        return lambda x: F.rms_norm(x.float(), gain.shape, shifted, eps).to(x.dtype)

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the leading features of q and k, in place.

        q, k: [batch, heads, tokens, dim]; cos, sin: [batch, tokens, features].
        """
        cos, sin, half = cos[:, None], sin[:, None], cos.shape[-1] // 2
        for x in (q, k):
            part = x[..., : 2 * half]
            torch.addcmul(part * cos, torch.cat((-part[..., half:], part[..., :half]), -1), sin, out=part)
        return q, k

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, how: Attending) -> Tensor:
        return attend(q, keys, values, how)

    def attend_to_all(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """The same with no mask, as in a vision tower."""
        out = F.scaled_dot_product_attention(q[None], keys[None], values[None], scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)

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
        """Store one token of each sequence, and attend to its context.

        q: [batch, heads, 1, dim]; k, v: [batch, kv_heads, 1, dim]; keys, values: [kv_heads, slots, dim].
        All but q are in the cache's dtype. Returns [batch, 1, heads, dim].

        `log_sum_exp`, float32 [batch, heads], is filled in with that of each head's scores. An empty context gives
        zeros, and a log-sum-exp that leaves them no weight.
        """
        store(k, v, keys, values, paging.slots)
        out = torch.zeros_like(q.transpose(1, 2))
        for index, (row, length) in enumerate(zip(paging.rows.tolist(), paging.lengths.tolist())):
            pages = paging.page_tables[row, : math.ceil(length / paging.page_size)]
            own_keys, own_values = (
                from_cached(read_pages(cached, pages, length, paging.page_size), q.dtype) for cached in (keys, values)
            )
            if length:
                out[index] = attend(q[index], own_keys, own_values, how)
            if log_sum_exp is not None:
                log_sum_exp[index] = last_log_sum_exp(q[index], own_keys, how)
        return out

    def delta_step(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, rows: Tensor
    ) -> Tensor:
        """Linear attention's gated delta rule for one token of each sequence, whose state is `states[rows]`.

        q, k: [batch, key_heads, key_dim]; v: [batch, heads, dim]; decay, a logarithm, and beta: [batch, heads];
        states: float32 [any, heads, key_dim, dim], advanced in place. Returns [batch, heads, dim].
        """
        pair = torch.stack((q, k), 2).float()
        pair = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = pair.repeat_interleave(v.shape[1] // k.shape[1], 1).split(1, 2)
        state = states.index_select(0, rows).mul_(decay.exp()[..., None, None])
        state.addcmul_(k.mT, (v[:, :, None] - k @ state) * beta[..., None, None])
        states.index_copy_(0, rows, state)
        return (q @ state * q.shape[-1] ** -0.5)[:, :, 0].to(v.dtype)


def is_plain_silu(gate_up: Weight, down: Weight, activation: Unary) -> bool:
    """Whether the fast kernels can run these experts."""
    return activation is F.silu and gate_up.lora_a is None and down.lora_a is None


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys.index_copy_(1, slots, k[:, :, 0].transpose(0, 1))
    values.index_copy_(1, slots, v[:, :, 0].transpose(0, 1))


def token_major(x: Tensor) -> Tensor:
    """The same [batch, heads, tokens, dim], stored as a projection leaves it: [batch, tokens, heads, dim]."""
    return x.contiguous() if x.shape[2] == 1 else x.transpose(1, 2).contiguous().transpose(1, 2)
