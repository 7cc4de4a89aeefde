"""The one capacity of an engine's pool: what is left beside text of any length and an ordinary picture."""

from dataclasses import replace
from functools import partial

from tpinfer.planner.case import Case, largest
from tpinfer.planner.job import context_limit
from tpinfer.planner.serving import PHOTO_SIDE, sized

#: A picture's room is given up if it would leave a shorter context than this.
SHORTEST_CONTEXT = 8192


def pool_capacity(empty: Case) -> int | None:
    """Return the capacity in tokens, or None if memory is so tight that each request has to be taken as it comes."""
    empty = replace(empty, request=replace(empty.request, max_tokens=1))
    limit, _ = context_limit(empty.family, empty.options)
    asked_for = empty.options.max_total_tokens
    for side in (0,) if asked_for else (PHOTO_SIDE, 0):
        shortest = min(limit, SHORTEST_CONTEXT) if side else 2
        context = largest(shortest, limit, partial(sized, empty, side=side), accepts=lambda plan: plan.has_room)
        if context:
            capacity = sized(empty, context, side).plan().kv_capacity
            return min(capacity, asked_for or max(2, empty.max_num_seqs) * limit)
    return None
