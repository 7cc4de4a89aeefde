"""What would make a job fit, or how much more would. Every figure given has been planned and found to fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpinfer.errors import DoesNotFit, InputError
from tpinfer.families.base import Family
from tpinfer.families.compose import compose, describe_one
from tpinfer.families.messages import Turn
from tpinfer.families.prompt import Prompt, Visual
from tpinfer.log import plural, size_text
from tpinfer.media import Clip, Sample
from tpinfer.media.base import Stretch, even_times
from tpinfer.model.partition import most_ranks
from tpinfer.options import EngineOptions, Sampling
from tpinfer.planner.job import context_limit, size_job
from tpinfer.planner.memory import Plan, make_plan
from tpinfer.planner.target import Target

SMALLEST_PIXELS = 32 * 32


@dataclass(frozen=True)
class Case:
    """A job on a target, which can be varied and planned again."""

    family: Family
    target: Target
    options: EngineOptions
    sampling: Sampling
    prompt: Prompt | int
    turns: Sequence[Turn] = ()
    max_num_seqs: int = 1

    def plan(self) -> Plan:
        job = size_job(self.family, self.prompt, self.sampling, self.options, self.target.cuda, self.max_num_seqs)
        return make_plan(self.family, job, self.target)

    @property
    def visuals(self) -> list[Visual]:
        return [] if isinstance(self.prompt, int) else self.prompt.visuals

    def with_media(self, change: Callable[[Visual], tuple[Any, Any]]) -> "Case":
        """`change` gives each visual's new media and options."""
        pictures = sum(not visual.samples for visual in self.visuals)
        visuals = [describe_one(self.family.prompter, *change(visual), pictures) for visual in self.visuals]
        return replace(self, prompt=compose(self.family.prompter, self.turns, visuals))

    def with_media_option(self, **values: Any) -> "Case":
        return self.with_media(lambda visual: (visual.media, visual.options.updated(values)))

    def require_fit(self) -> Plan:
        plan = self.plan()
        if plan.fits or (self.options.skip_memory_check and plan.job.answer_tokens):
            return plan
        override = (
            ["Part of this is an estimate; --skip-memory-check runs it anyway."] if plan.job.answer_tokens else []
        )
        raise DoesNotFit(" ".join([*advise(self), *override]))


def advise(case: Case) -> list[str]:
    plan = case.plan()
    if not plan.fits:
        return [*_shortfalls(case, plan), *(_remedies(case, plan) or ["No change of one setting makes it fit."])]
    lines = _headroom(case)
    if plan.job.graphs and not plan.graphs:
        lines.append("There is no room for graphs, so decoding will be slower.")
    return lines


def _shortfalls(case: Case, plan: Plan) -> list[str]:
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
    lines = []
    for ranks in range(1, most_ranks(case.family.blueprint.blocks) + 1) if plan.job.answer_tokens else ():
        if replace(case, target=case.target.with_ranks(ranks)).plan().fits:
            lines.append(f"It fits on {plural(ranks, 'GPU' if case.target.cuda else 'rank')}.")
            break
    if count := _largest(1, case.max_num_seqs - 1, lambda count: replace(case, max_num_seqs=count)):
        lines.append(f"It fits with --max-num-seqs {count}.")
    if not _with_context(case, 2).plan().fits:  # the weights alone are too much
        return lines
    if videos := [visual for visual in case.visuals if visual.samples]:
        now = max(case.family.prompter.frame_rate(visual.options) for visual in videos)
        if fps := _largest(0.001, now, lambda fps: case.with_media_option(fps=fps), whole=False):
            lines.append(f"It fits with --fps {fps:g}.")
    if case.visuals:
        now = max(max(visual.pixels, visual.media.width * visual.media.height) for visual in case.visuals)
        if pixels := _largest(SMALLEST_PIXELS, now, lambda pixels: case.with_media_option(max_pixels=pixels)):
            lines.append(f"It fits with --max-pixels {pixels}.")
    if case.options.max_model_len:
        if tokens := _largest(
            plan.job.prompt_tokens + 1,
            plan.job.num_slots,
            lambda n: replace(case, options=replace(case.options, max_model_len=n)),
        ):
            lines.append(f"It fits with --max-model-len {tokens}.")
    elif tokens := _largest(
        1, plan.job.answer_tokens, lambda n: replace(case, sampling=replace(case.sampling, max_tokens=n))
    ):
        lines.append(f"It fits with --max-tokens {tokens}.")
    if chunk := _largest(
        16,
        plan.job.max_num_batched_tokens,
        lambda n: replace(case, options=replace(case.options, max_num_batched_tokens=n)),
    ):
        lines.append(f"It fits with --max-num-batched-tokens {chunk}.")
    if not case.visuals and not case.options.max_model_len:
        lines.append(_longest_context(case))
    return lines


def _headroom(case: Case) -> list[str]:
    videos = [visual for visual in case.visuals if visual.samples]
    if len(videos) != 1:
        return [_longest_context(case)]
    video, whole = videos[0], replace(videos[0].options, video_start=None, video_end=None)

    def lasting(seconds: float) -> Case:
        return case.with_media(lambda v: (_Imagined(v.media, seconds), whole) if v is video else (v.media, v.options))

    frames = case.family.prompter.frame_limit(whole)
    longest = math.ceil(frames / case.family.prompter.frame_rate(whole))
    seconds = _largest(1, longest, lasting)
    if seconds == longest:
        line = f"A video like this would fit at any length: past {longest:,} s it stays at {frames} frames."
    else:
        line = f"A video like this would fit up to {seconds:,} s." if seconds else "A longer video would not fit."
    return [line, _longest_context(case)]


def _with_context(case: Case, tokens: int) -> Case:
    return replace(case, prompt=0, options=replace(case.options, max_model_len=tokens, max_total_tokens=None))


def _longest_context(case: Case) -> str:
    limit, _ = context_limit(case.family, replace(case.options, max_model_len=None, max_total_tokens=None))
    tokens = _largest(2, limit, lambda tokens: _with_context(case, tokens))
    whole = ", all that the model has" if tokens == limit else ""
    return f"The longest context of text that fits is {tokens:,} tokens{whole}."


def _largest(low: float, high: float, vary: Callable[[Any], Case], whole: bool = True) -> Any:
    """The largest value found to fit, to two digits unless it is `high` itself, or None."""

    def fits(value: float) -> bool:
        try:
            return vary(value).plan().fits
        except InputError:
            return False

    if low > high or not fits(low):
        return None
    if fits(high):
        return high
    while True:
        middle = float(f"{math.sqrt(low * high):.2g}")
        middle = int(middle) if whole else middle
        if not low < middle < high:
            return low
        low, high = (middle, high) if fits(middle) else (low, middle)


class _Imagined(Clip):
    """A video of the same size and another length, with frames wherever they are wanted."""

    def __init__(self, like: Any, duration: float) -> None:
        self.name, self.width, self.height, self.sources, self.duration = (
            like.name,
            like.width,
            like.height,
            [],
            duration,
        )

    def count(self, start: float, end: float) -> int:
        return math.ceil((end - start) * 1000)

    def sample(self, stretch: Stretch, count: int) -> list[Sample]:
        return [Sample(time, 0) for time in even_times(stretch.start, stretch.end, count)]
