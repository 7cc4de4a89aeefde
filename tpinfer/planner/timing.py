"""Estimates how long a job takes on a layout of GPUs. It is arithmetic on rated speeds: nothing here is timed."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from tpinfer.model.blueprint import Blueprint
from tpinfer.model.partition import ModelPart, one_for_each_sum
from tpinfer.planner.case import Case
from tpinfer.planner.hardware import HOST_BYTES_PER_SECOND, LINKS, Link
from tpinfer.planner.job import Job
from tpinfer.planner.offloading import of_each_rank
from tpinfer.planner.target import Target

#: The shares of a card's rated bandwidth and arithmetic that kernels are taken to reach.
BANDWIDTH_SHARE, ARITHMETIC_SHARE = 0.6, 0.5
#: A layer's dozen launches in a graph, however little they do; and handing a step to the next stage through the host.
LAYER_SECONDS, STAGE_SECONDS = 40e-6, 300e-6
#: Throughput is estimated with this many answers decoding together on each replica.
BUSY_SEQUENCES = 16


class Times(NamedTuple):
    """In seconds."""

    #: From the request to its first token, with the cards otherwise idle.
    prefill: float
    #: For each token of one answer.
    token: float
    #: For the prefill and the whole answer.
    alone: float
    #: For each job, when many keep all the cards busy.
    busy: float


class _Sizes(NamedTuple):
    """Of the whole model. The embedding is only looked up, and so is left out."""

    dense_bytes: int
    expert_bytes: int
    #: The share of the experts that one token picks.
    picked: float
    #: Those that multiply a token in the layers, and a patch in the vision tower.
    layer_parameters: float
    tower_parameters: int
    #: Over all layers: query features, and the bytes that the cache holds for a token.
    attention_width: int
    cache_bytes: int


def estimate(case: Case) -> Times:
    if case.target.offload_bytes is None:
        case = replace(case, target=case.plan().target)
    job = case.job()
    layout = case.target.layout
    prompt_tokens = job.prompt_tokens or job.num_slots - job.answer_tokens
    chunks = max(1, math.ceil(prompt_tokens / job.max_num_batched_tokens))
    layers = chunks * _chunk_seconds(case, prompt_tokens / chunks, prompt_tokens / 2)
    tower = _tower_seconds(case, job)
    # Stages work on successive chunks at once. The first also runs the tower, and so sets the pace.
    pace = layers / layout.pp + tower
    prefill = pace + layers / layout.pp * (layout.pp - 1) / chunks

    context = prompt_tokens + job.answer_tokens // 2
    token = _step_seconds(case, 1, context)
    # With stages, each has a share of the answers at any time, and a step is the way through all of them.
    busy_token = _step_seconds(case, math.ceil(BUSY_SEQUENCES / layout.pp), context) / BUSY_SEQUENCES
    busy = (pace + job.answer_tokens * busy_token) / layout.dp
    return Times(prefill, token, prefill + job.answer_tokens * token, busy)


def _chunk_seconds(case: Case, tokens: float, context: float) -> float:
    sizes = model_sizes(case.family.blueprint)
    operations = tokens * (2 * sizes.layer_parameters + 4 * context * sizes.attention_width)
    work = max(_computing(case.target, operations), _reading(case.target, sizes.dense_bytes + sizes.expert_bytes))
    return max(work + _talking(case, tokens), _fetching(case))


def _tower_seconds(case: Case, job: Job) -> float:
    patches = sum(case.family.encoder.patches(visual) * len(visual.pieces) for visual in job.visuals)
    return _computing(case.target, 2 * patches * model_sizes(case.family.blueprint).tower_parameters)


def _step_seconds(case: Case, sequences: int, context: int) -> float:
    blueprint = case.family.blueprint
    layout = case.target.layout
    sizes = model_sizes(blueprint)
    experts_hit = 1 - (1 - sizes.picked) ** sequences
    kv_heads = max((block.groups for block in blueprint.blocks if block.kind == "attention"), default=1)
    cache_copies = max(1.0, layout.tp / kv_heads / layout.dcp)
    read = sizes.dense_bytes + experts_hit * sizes.expert_bytes + sequences * context * sizes.cache_bytes * cache_copies
    stages = layout.pp * STAGE_SECONDS if layout.pp > 1 else 0
    reading = _reading(case.target, read) + experts_hit * _fetching(case)
    return reading + blueprint.layers * LAYER_SECONDS + _talking(case, sequences) + stages


def _fetching(case: Case) -> float:
    """Bringing all the experts that are on the host over the bus, one stage after another."""
    blueprint = case.family.blueprint
    layout = case.target.layout
    offloaded = of_each_rank(blueprint, case.target, case.target.offload_bytes or 0)
    return sum(offloaded[stage * layout.tp].bytes for stage in range(layout.pp)) / HOST_BYTES_PER_SECOND


def _computing(target: Target, operations: float) -> float:
    assert target.hardware
    return operations / (target.layout.tp * ARITHMETIC_SHARE * target.hardware.operations_per_second)


def _reading(target: Target, size: float) -> float:
    assert target.hardware
    return size / (target.layout.tp * BANDWIDTH_SHARE * target.hardware.bytes_per_second)


def _talking(case: Case, tokens: float) -> float:
    """A step's all-reduces, each of which goes twice round the ring of a stage's ranks."""
    blueprint = case.family.blueprint
    layout = case.target.layout
    link = _link(case.target)
    hops = 2 * (layout.tp - 1)
    size = tokens * blueprint.hidden_size * blueprint.dtype.itemsize
    sums = len(one_for_each_sum(blueprint.blocks))
    gathers = 2 * blueprint.layers * (layout.dcp - 1) * link.hop_seconds
    return sums * hops * (link.hop_seconds + size / layout.tp / link.bytes_per_second) + gathers


def _link(target: Target) -> Link:
    assert target.hardware
    return LINKS["network" if target.ranks_per_node % target.layout.tp else target.hardware.interconnect]


@functools.lru_cache(maxsize=16)
def model_sizes(blueprint: Blueprint) -> _Sizes:
    holdings = blueprint.holdings(ModelPart())
    *blocks, embedding, head = blueprint.blocks
    text = blueprint.config.get_text_config()
    in_layers = {name: holding for name, holding in holdings.items() if blueprint.layer_of(name) is not None}
    experts = [holding for holding in in_layers.values() if holding.is_stack]
    dense = [holding for holding in in_layers.values() if not holding.is_stack]
    picked = min(1.0, getattr(text, "num_experts_per_tok", 8) / experts[0].shape[0]) if experts else 0.0
    in_tower = holdings.keys() - in_layers.keys() - {f"{embedding.module}.weight", f"{head.module}.weight"}
    head_dim = getattr(text, "head_dim", None) or 128
    cache = blueprint.cache_spec(ModelPart(), 1, "auto", 1)
    return _Sizes(
        dense_bytes=sum(holding.bytes for holding in dense) + head.units * text.hidden_size * blueprint.dtype.itemsize,
        expert_bytes=sum(holding.bytes for holding in experts),
        picked=picked,
        layer_parameters=sum(math.prod(holding.shape) for holding in dense)
        + picked * sum(math.prod(holding.shape) for holding in experts),
        tower_parameters=sum(math.prod(holdings[name].shape) for name in in_tower),
        attention_width=head_dim * sum(block.units for block in blocks if block.kind == "attention"),
        cache_bytes=cache.bytes_per_page // cache.page_size,
    )
