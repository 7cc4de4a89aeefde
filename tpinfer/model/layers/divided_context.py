"""Decode attention when several ranks divide the tokens of one KV head. Token t is on rank t % ranks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tpinfer.distributed.communicator import Communicator


def attend_together(
    q: Tensor, most_heads: int, attend: Callable[[Tensor, Tensor], Tensor], team: Communicator
) -> Tensor:
    """Each rank attends over its own tokens for every rank's queries, and the parts merge exactly.

    `attend(queries, log_sum_exp)` also fills in the second. q: [batch, heads, 1, dim]. Returns [batch, 1, heads, dim].
    """
    heads = q.shape[1]
    padded = F.pad(q, (0, 0, 0, 0, 0, most_heads - heads))  # a gather takes equal shapes
    queries = team.all_gather(padded).transpose(0, 1).flatten(1, 2)  # [batch, ranks * most_heads, 1, dim]
    log_sum_exp = q.new_empty(queries.shape[:2], dtype=torch.float32)
    out = attend(queries, log_sum_exp)[:, 0].float()
    parts = team.all_gather(torch.cat((out, log_sum_exp[..., None]), dim=-1))
    local = parts.narrow(2, team.rank * most_heads, heads)  # [ranks, batch, heads, dim + 1]
    merged = (local[..., :-1] * local[..., -1:].softmax(0)).sum(0)
    return merged.to(q.dtype)[:, None]
