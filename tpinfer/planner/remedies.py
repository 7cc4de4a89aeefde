"""The ways to make a job fit. Each has been planned and found to fit, and those that lose the least come first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpinfer.errors import InputError
from tpinfer.log import GIB
from tpinfer.model.partition import most_ranks
from tpinfer.planner import offloading
from tpinfer.planner.case import Case, largest
from tpinfer.planner.memory import Plan
from tpinfer.planner.placement import possible_layouts, refusal
from tpinfer.planner.video_budget import fullest

SMALLEST_PIXELS = 32 * 32
OFFERED_LAYOUTS = 2
#: Best first.
PACKING_COSTS = {
    "fp8": "Weights are rounded to 8 bits, which changes answers little.",
    "int4": "Most weights are rounded to 4 bits, which changes answers more.",
}


def remedies(case: Case, plan: Plan) -> list[str]:
    """Those that keep the answer come first, then those that round, then a smaller job, and last more cards."""
    lines = [*_more_of_each_card(case), *_smaller_steps(case, plan)]
    if plan.job.answer_tokens:
        lines += [*_other_layouts(case), *_offloading(case), *_smaller_cache(case), *_smaller_weights(case)]
    if case.with_context(2).plan().fits:  # or else the weights alone are too much
        lines += [*_fewer_pixels(case), *_fewer_tokens(case, plan)]
    if plan.job.answer_tokens:
        lines += _more_ranks(case)
    return lines


def _with_options(case: Case, **values: Any) -> Case:
    return replace(case, options=replace(case.options, **values))


def _more_of_each_card(case: Case) -> Iterator[str]:
    share = case.options.gpu_memory_utilization or 1.0
    for percent in range(int(share * 100) + 1, 101) if case.target.uncapped else ():
        if replace(case, target=case.target.scaled(percent / 100 / share)).plan().fits:
            yield f"It fits with --gpu-memory-utilization {percent / 100:.2f}."
            return


def _smaller_steps(case: Case, plan: Plan) -> Iterator[str]:
    count = largest(1, case.max_num_seqs - 1, lambda count: replace(case, max_num_seqs=count))
    if count:
        yield f"It fits with --max-num-seqs {count}. Fewer requests run at once."
    now = plan.job.max_num_batched_tokens
    chunk = largest(16, now, lambda tokens: _with_options(case, max_num_batched_tokens=tokens))
    if chunk:
        yield f"It fits with --max-num-batched-tokens {chunk}. Prompts are read more slowly."


def _other_layouts(case: Case) -> list[str]:
    """On the same ranks. The fewest replicas and stages come first."""
    layouts = possible_layouts(case.family.blueprint, case.target.ranks)
    fitting = (layout.flags for layout in layouts if case.with_layout(layout).plan().fits)
    return [f"It fits with {flags}." for flags in itertools.islice(fitting, OFFERED_LAYOUTS)]


def _offloading(case: Case, other_flags: str = "", other_cost: str = "") -> Iterator[str]:
    if not case.target.cuda:
        return
    plan = replace(case, target=replace(case.target, offload_bytes=None)).plan()
    if plan.fits and any(rank.host_bytes for rank in plan.ranks):
        flags = f"{other_flags} --cpu-offload-gb {(plan.target.offload_bytes or 0) / GIB:.2f}".strip()
        yield f"It fits with {flags}. {offloading.cost_text(case.family.blueprint, plan)} {other_cost}".strip()


def _smaller_cache(case: Case) -> Iterator[str]:
    if not case.family.blueprint.paging_obstacle and _with_options(case, kv_cache_dtype="fp8").plan().fits:
        yield "It fits with --kv-cache-dtype fp8. The cache is rounded to 8 bits, which changes answers little."


def _smaller_weights(case: Case) -> Iterator[str]:
    blueprint = case.family.blueprint
    if blueprint.quantization:
        return
    methods = list(PACKING_COSTS)
    given = blueprint.options.quantization
    for method in methods[methods.index(given) + 1 :] if given else methods:
        flags = f"--quantization {method}"
        try:
            packed = replace(case, family=case.family.packed_as(method), target=replace(case.target, stages=()))
            if packed.plan().fits:
                yield f"It fits with {flags}. {PACKING_COSTS[method]}"
            else:
                yield from _offloading(packed, flags, PACKING_COSTS[method])
        except InputError:  # a cut that packed rows cannot take
            continue


def _fewer_pixels(case: Case) -> Iterator[str]:
    videos = case.videos
    if videos:
        fitted = fullest(case, videos)
        if fitted:
            yield f"It fits with --video-tokens {fitted.videos[0].options.video_tokens}. Less of the video is shown."
        now = max(case.family.prompter.frame_rate(visual.options) for visual in videos)
        fps = largest(0.001, now, lambda fps: case.with_media_option(videos, fps=fps), whole=False)
        if fps:
            yield f"It fits with --fps {fps:g}. Fewer frames are shown."
    if case.visuals:
        now = max(max(visual.pixels, visual.media.width * visual.media.height) for visual in case.visuals)
        pixels = largest(SMALLEST_PIXELS, now, lambda pixels: case.with_media_option(case.visuals, max_pixels=pixels))
        if pixels:
            yield f"It fits with --max-pixels {pixels}. Pictures are less sharp."


def _fewer_tokens(case: Case, plan: Plan) -> Iterator[str]:
    if case.options.max_model_len:
        shortest = plan.job.prompt_tokens + 1
        tokens = largest(shortest, plan.job.num_slots, lambda tokens: _with_options(case, max_model_len=tokens))
        if tokens:
            yield f"It fits with --max-model-len {tokens}. The context is shorter."
        return

    def answering(tokens: int) -> Case:
        return replace(case, request=replace(case.request, max_tokens=tokens))

    tokens = largest(1, plan.job.answer_tokens, answering)
    if tokens:
        yield f"It fits with --max-tokens {tokens}. The answer may be cut off."


def _more_ranks(case: Case) -> Iterator[str]:
    blueprint = case.family.blueprint
    for tp in range(1, most_ranks(blueprint.blocks) + 1):
        layout = replace(case.target.layout, tp=tp)
        if not refusal(blueprint, layout) and case.with_layout(layout).plan().fits:
            yield f"It fits on {layout.described(case.target.noun)}."
            return
