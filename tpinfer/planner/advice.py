"""What would make a job fit, or how much more would. Every figure given has been planned and found to fit."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tpinfer.errors import ContextTooLong, DoesNotFit, InputError
from tpinfer.families.remarks import shown_text
from tpinfer.log import size_text
from tpinfer.media import Clip, Sample
from tpinfer.media.base import Stretch, even_times
from tpinfer.model.partition import most_ranks
from tpinfer.planner.case import Case, largest
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan
from tpinfer.planner.placement import possible_layouts, refusal
from tpinfer.planner.video_budget import fullest

SMALLEST_PIXELS = 32 * 32
OFFERED_LAYOUTS = 2


def require_fit(case: Case) -> Plan:
    plan = case.plan()
    if plan.fits or (case.options.skip_memory_check and plan.job.answer_tokens):
        return plan
    override = (
        ["ModelPart of this is an estimate; --skip-memory-check runs it anyway."] if plan.job.answer_tokens else []
    )
    raise refusal_of(case, plan, [*advise(case), *override])


def refusal_of(case: Case, plan: Plan, lines: list[str]) -> DoesNotFit:
    """Return the error for a plan that does not fit, with these lines as its message."""
    if not plan.job.answer_tokens:
        limit, _ = context_limit(case.family, case.options)
        return ContextTooLong(" ".join(lines), needed=plan.job.prompt_tokens + 1, available=limit)
    fullest_rank = min(plan.ranks, key=lambda rank: rank.spare_bytes)
    return DoesNotFit(" ".join(lines), needed=fullest_rank.peak_bytes, available=fullest_rank.limit_bytes)


def advise(case: Case) -> list[str]:
    plan = case.plan()
    if not plan.fits:
        return [*shortfalls(case, plan), *(_remedies(case, plan) or ["No change of one setting makes it fit."])]
    lines = _headroom(case)
    if plan.job.graphs and not plan.graphs:
        lines.append("There is no room for graphs, so decoding will be slower.")
    return lines


def shortfalls(case: Case, plan: Plan) -> list[str]:
    lines = []
    if not plan.job.answer_tokens:
        limit, why = context_limit(case.family, case.options)
        lines.append(f"The prompt has {plan.job.prompt_tokens:,} tokens, and {why} is {limit:,} with the answer.")
    if not plan.memory_fits:
        number, rank = min(enumerate(plan.ranks), key=lambda pair: pair[1].spare_bytes)
        lines.append(
            f"The job does not fit: rank {number} needs {size_text(rank.peak_bytes)} "
            f"and has {size_text(rank.limit_bytes)} "
            f"(weights {size_text(rank.weight_bytes)}, KV cache {size_text(rank.kv_bytes)})."
        )
    return lines


def _remedies(case: Case, plan: Plan) -> list[str]:
    lines = _more_of_each_card(case)
    if plan.job.answer_tokens:
        lines += [*_other_layouts(case), *_more_ranks(case), *_smaller_cache(case), *_smaller_weights(case)]
    count = largest(1, case.max_num_seqs - 1, lambda count: replace(case, max_num_seqs=count))
    if count:
        lines.append(f"It fits with --max-num-seqs {count}.")
    if not _with_context(case, 2).plan().fits:  # the weights alone are too much
        return lines
    videos = case.videos
    if videos:
        now = max(case.family.prompter.frame_rate(visual.options) for visual in videos)
        fps = largest(0.001, now, lambda fps: case.with_media_option(videos, fps=fps), whole=False)
        if fps:
            lines.append(f"It fits with --fps {fps:g}.")
        fitted = fullest(case, videos)
        if fitted:
            lines.append(f"It fits with --video-tokens {fitted.videos[0].options.video_tokens}.")
    if case.visuals:
        now = max(max(visual.pixels, visual.media.width * visual.media.height) for visual in case.visuals)
        if pixels := largest(
            SMALLEST_PIXELS, now, lambda pixels: case.with_media_option(case.visuals, max_pixels=pixels)
        ):
            lines.append(f"It fits with --max-pixels {pixels}.")
    if case.options.max_model_len:
        if tokens := largest(
            plan.job.prompt_tokens + 1,
            plan.job.num_slots,
            lambda n: replace(case, options=replace(case.options, max_model_len=n)),
        ):
            lines.append(f"It fits with --max-model-len {tokens}.")
    elif tokens := largest(
        1, plan.job.answer_tokens, lambda n: replace(case, request=replace(case.request, max_tokens=n))
    ):
        lines.append(f"It fits with --max-tokens {tokens}.")
    if chunk := largest(
        16,
        plan.job.max_num_batched_tokens,
        lambda n: replace(case, options=replace(case.options, max_num_batched_tokens=n)),
    ):
        lines.append(f"It fits with --max-num-batched-tokens {chunk}.")
    if not case.visuals and not case.options.max_model_len:
        lines.append(_longest_context(case))
    return lines


def _other_layouts(case: Case) -> list[str]:
    """On the same ranks. The fewest replicas and stages come first."""
    layouts = possible_layouts(case.family.blueprint, case.target.ranks)
    fitting = (layout.flags for layout in layouts if case.with_layout(layout).plan().fits)
    return [f"It fits with {flags}." for flags in itertools.islice(fitting, OFFERED_LAYOUTS)]


def _more_ranks(case: Case) -> list[str]:
    blueprint = case.family.blueprint
    for tp in range(1, most_ranks(blueprint.blocks) + 1):
        layout = replace(case.target.layout, tp=tp)
        if not refusal(blueprint, layout) and case.with_layout(layout).plan().fits:
            return [f"It fits on {layout.described(case.target.noun)}."]
    return []


def _smaller_cache(case: Case) -> list[str]:
    fits = replace(case, options=replace(case.options, kv_cache_dtype="fp8")).plan().fits
    return ["It fits with --kv-cache-dtype fp8."] if fits and not case.family.blueprint.paging_obstacle else []


def _smaller_weights(case: Case) -> list[str]:
    if case.family.blueprint.is_packed:
        return []
    with suppress(InputError):  # a cut that packed rows cannot take
        if replace(case, family=case.family.in_fp8, target=replace(case.target, stages=())).plan().fits:
            return ["It fits with --quantization fp8."]
    return []


def _more_of_each_card(case: Case) -> list[str]:
    share = case.options.gpu_memory_utilization or 1.0
    for percent in range(int(share * 100) + 1, 101) if case.target.uncapped else ():
        if replace(case, target=case.target.scaled(percent / 100 / share)).plan().fits:
            return [f"It fits with --gpu-memory-utilization {percent / 100:.2f}."]
    return []


def _headroom(case: Case) -> list[str]:
    return [*_sharpest(case), *_longest_video(case), _longest_context(case)]


def _sharpest(case: Case) -> list[str]:
    if not case.videos or not (fitted := fullest(case, case.videos)):
        return []
    lines = []
    for now, best in zip(case.videos, fitted.videos):
        if best.num_tokens > now.num_tokens:
            lines.append(f"With --video-tokens max, {best.media.name} would be {shown_text(best)}.")
        elif not (now.options.total_pixels or now.options.max_pixels):  # or else those are the limit
            lines.append(f"No larger --video-tokens that fits would show more of {now.media.name}.")
    return lines


def _longest_video(case: Case) -> list[str]:
    if len(case.videos) != 1 or case.videos[0].options.video_tokens:  # a budget holds at any length
        return []
    [video] = case.videos
    if video.lines or video.options.frame_selection == "changes":  # its tokens follow its content and not its length
        return []
    whole = replace(video.options, video_start=None, video_end=None)

    def lasting(seconds: float) -> Case:
        return case.with_media([video], lambda _: (_Imagined(video.media, seconds), whole))

    frames = case.family.prompter.frame_limit(whole)
    longest = math.ceil(frames / case.family.prompter.frame_rate(whole))
    seconds = largest(1, longest, lasting)
    if seconds == longest:
        line = f"A video like this would fit at any length: past {longest:,} s it stays at {frames} frames."
    else:
        line = f"A video like this would fit up to {seconds:,} s." if seconds else "A longer video would not fit."
    return [line]


def _with_context(case: Case, tokens: int) -> Case:
    return replace(case, prompt=0, options=replace(case.options, max_model_len=tokens, max_total_tokens=None))


def longest_context(case: Case) -> int:
    """Of text, or 0."""
    return largest(2, _model_context(case), lambda tokens: _with_context(case, tokens)) or 0


def _model_context(case: Case) -> int:
    return context_limit(case.family, replace(case.options, max_model_len=None, max_total_tokens=None))[0]


def _longest_context(case: Case) -> str:
    tokens = longest_context(case)
    whole = ", all that the model has" if tokens == _model_context(case) else ""
    return f"The longest context of text that fits is {tokens:,} tokens{whole}."


class _Imagined(Clip):
    """A video of the same size and another length, with frames wherever they are wanted."""

    def __init__(self, like: Any, duration: float) -> None:
        self.name = like.name
        self.width = like.width
        self.height = like.height
        self.sources = []
        self.duration = duration

    def count(self, start: float, end: float) -> int:
        return math.ceil((end - start) * 1000)

    def sample(self, stretch: Stretch, count: int) -> list[Sample]:
        return [Sample(time, 0) for time in even_times(stretch.start, stretch.end, count)]
