"""Attention when several ranks divide the tokens of one KV head. Token t is on rank t % ranks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tpinfer.distributed.communicator import Communicator


def whole_context(keys: Tensor, values: Tensor, length: int, team: Communicator) -> Tensor:
    """For prefill, whose many queries would cost more to exchange than one layer's context usually does.

    keys, values: this rank's tokens, [1, tokens / ranks, dim]. Returns both, [2, 1, length, dim].
    """
    gathered = team.all_gather(torch.stack((keys, values)))  # [ranks, 2, 1, own tokens, dim]
    return gathered.movedim(0, 3).flatten(2, 3)[:, :, :length]


def attend_together(
    q: Tensor, most_heads: int, attend: Callable[[Tensor, Tensor], Tensor], team: Communicator
) -> Tensor:
    """For decoding. Each rank attends over its own tokens for every rank's queries, and the parts merge exactly.

    `attend(queries, log_sum_exp)` also fills in the second. q: [batch, heads, 1, dim]. Returns [batch, 1, heads, dim].
    """
    heads = q.shape[1]
    padded = F.pad(q, (0, 0, 0, 0, 0, most_heads - heads))  # a gather takes equal shapes
    queries = team.all_gather(padded).transpose(0, 1).flatten(1, 2)  # [batch, ranks * most_heads, 1, dim]
    log_sum_exp = q.new_empty(queries.shape[:2], dtype=torch.float32)
    out = attend(queries, log_sum_exp)[:, 0].float()
    parts = team.all_gather(torch.cat((out, log_sum_exp[..., None]), dim=-1))
    own = parts.narrow(2, team.rank * most_heads, heads)  # [ranks, batch, heads, dim + 1]
    merged = (own[..., :-1] * own[..., -1:].softmax(0)).sum(0)
    return merged.to(q.dtype)[:, None]
