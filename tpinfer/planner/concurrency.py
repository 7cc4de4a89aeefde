"""How many requests an engine runs at once when --max-num-seqs does not say."""

from dataclasses import replace

from tpinfer.options.engine import USUAL_NUM_SEQS
from tpinfer.planner.case import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.pool import SHORTEST_CONTEXT
from tpinfer.planner.serving import PHOTO_SIDE, sized

LARGER_COUNTS = (256, 128, 64, 32)
#: The cache must hold this many tokens for each request, and keep this share of what it would hold for the usual few.
TOKENS_EACH, KEPT_CAPACITY = 2048, 0.9


def default_max_num_seqs(empty: Case) -> int:
    """On GPUs, as many as there is room for. Each takes a row of logits, and in some models a recurrent state."""
    if not empty.target.cuda or empty.family.blueprint.paging_obstacle:
        return USUAL_NUM_SEQS
    context = min(SHORTEST_CONTEXT, context_limit(empty.family, empty.options)[0])
    usual = sized(replace(empty, max_num_seqs=USUAL_NUM_SEQS), context, PHOTO_SIDE)
    usual_capacity = usual.plan().kv_capacity
    for count in LARGER_COUNTS:
        plan = replace(usual, max_num_seqs=count).plan()
        usable = min(plan.kv_capacity, empty.options.max_total_tokens or plan.kv_capacity)
        has_cache = usable >= count * min(TOKENS_EACH, context) and plan.kv_capacity >= KEPT_CAPACITY * usual_capacity
        if plan.has_room and has_cache:
            return count
    return USUAL_NUM_SEQS
