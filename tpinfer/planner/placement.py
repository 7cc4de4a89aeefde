"""Which layouts a model can take, and which part of it each rank then has."""

import functools
from collections import Counter

from tpinfer.errors import InputError
from tpinfer.layout import Layout, all_layouts
from tpinfer.log import plural
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.partition import ModelPart, cut_stages, most_ranks
from tpinfer.planner.target import Target


def refusal(blueprint: Blueprint, layout: Layout) -> str | None:
    """Why the model cannot be laid out so, whatever the memory."""
    if layout.tp > (most := most_ranks(blueprint.blocks)):
        return f"This model has {most} query heads, so a layer is split over 1 to {most} ranks, not {layout.tp}."
    if blueprint.paging_obstacle and (layout.pp > 1 or layout.dcp > 1):
        return (
            f"This model has {blueprint.paging_obstacle}, so it keeps Transformers' own cache, and has no -pp or -dcp."
        )
    if layout.pp > 1 and blueprint.options.speculate == "mtp":
        return (
            "--speculate mtp has no -pp, since its head reads both the first layer's input and the last one's output."
        )
    if layout.pp > blueprint.layers:
        return f"This model has {plural(blueprint.layers, 'layer')}, which is too few for {layout.pp} stages."
    if layout.pp > 1 and blueprint.layer_list is None:
        return "This model's layers are not in one list, so it cannot be cut into stages."
    return _dcp_refusal(blueprint, layout) if layout.dcp > 1 else None


def _dcp_refusal(blueprint: Blueprint, layout: Layout) -> str | None:
    for kv_heads in sorted({block.groups for block in blueprint.blocks if block.kind == "attention"}):
        if layout.tp % (kv_heads * layout.dcp):
            return (
                f"-dcp {layout.dcp} is for ranks that share a KV head. This model has {plural(kv_heads, 'KV head')}, "
                f"so that needs -tp to be a multiple of {kv_heads * layout.dcp}, not {layout.tp}."
            )
    window = getattr(blueprint.config.get_text_config(), "sliding_window", None) or 0
    if window % layout.dcp:
        return f"-dcp {layout.dcp} does not divide this model's sliding window of {window:,} tokens."
    return None


def possible_layouts(blueprint: Blueprint, ranks: int) -> list[Layout]:
    return [layout for layout in all_layouts(ranks) if not refusal(blueprint, layout)]


def require_possible(blueprint: Blueprint, layout: Layout) -> None:
    why = refusal(blueprint, layout)
    if why:
        others = ", ".join(own.flags for own in possible_layouts(blueprint, layout.size))
        raise InputError(f"{why} On {plural(layout.size, 'rank')} it can run as: {others}.")


def stages(blueprint: Blueprint, target: Target) -> tuple[range, ...]:
    """Each stage's layers, balanced by the bytes of its weights against the memory of its smallest card."""
    if target.stages:
        return target.stages
    layout = target.layout
    capacities = []
    for stage in range(layout.pp):
        ranks = [rank for replica in range(layout.dp) for rank in layout.stage_ranks(replica, stage)]
        capacities.append(max(1, min(target.limits[rank] for rank in ranks) - target.reserve))
    return _balanced(blueprint, layout.tp, tuple(capacities))


@functools.lru_cache(maxsize=256)
def _balanced(blueprint: Blueprint, tp: int, capacities: tuple[int, ...]) -> tuple[range, ...]:
    if len(capacities) == 1:
        return (range(blueprint.layers),)
    by_layer: Counter[int | None] = Counter()
    for name, holding in blueprint.holdings(ModelPart(tp)).items():
        by_layer[blueprint.layer_of(name)] += holding.bytes
    return cut_stages([by_layer[layer] for layer in range(blueprint.layers)], by_layer[None], capacities)


def parts(blueprint: Blueprint, target: Target) -> list[ModelPart]:
    """By rank."""
    layout = target.layout
    layers = stages(blueprint, target)
    return [
        ModelPart(layout.tp, position.tp_rank, layers[position.stage] if layout.pp > 1 else None, layout.dcp)
        for position in map(layout.position, range(layout.size))
    ]
