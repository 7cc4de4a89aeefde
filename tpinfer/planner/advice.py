"""What would make a job fit, or how much more would. Every figure given has been planned and found to fit."""

import math
from dataclasses import replace
from typing import Any

from tpinfer.errors import ContextTooLong, DoesNotFit
from tpinfer.families.remarks import shown_text
from tpinfer.log import size_text
from tpinfer.media import Clip, Sample
from tpinfer.media.base import Stretch, even_times
from tpinfer.planner import offloading
from tpinfer.planner.case import Case, largest
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan
from tpinfer.planner.remedies import remedies
from tpinfer.planner.video_budget import fullest


def require_fit(case: Case) -> Plan:
    plan = case.plan()
    if plan.fits or (case.options.skip_memory_check and plan.job.answer_tokens):
        return plan
    override = ["Part of this is an estimate; --skip-memory-check runs it anyway."] if plan.job.answer_tokens else []
    raise refusal_of(case, plan, [*advise(case), *override])


def refusal_of(case: Case, plan: Plan, lines: list[str]) -> DoesNotFit:
    """Return the error for a plan that does not fit, with these lines as its message."""
    if not plan.job.answer_tokens:
        limit, _ = context_limit(case.family, case.options)
        return ContextTooLong(" ".join(lines), needed=plan.job.prompt_tokens + 1, available=limit)
    if plan.cards_fit:
        return DoesNotFit(" ".join(lines), needed=plan.host_bytes, available=plan.target.host_bytes)
    fullest_rank = min(plan.ranks, key=lambda rank: rank.spare_bytes)
    return DoesNotFit(" ".join(lines), needed=fullest_rank.peak_bytes, available=fullest_rank.limit_bytes)


def advise(case: Case) -> list[str]:
    plan = case.plan()
    if not plan.fits:
        return [*shortfalls(case, plan), *(_remedies(case, plan) or ["No change of one setting makes it fit."])]
    lines = _headroom(case)
    if any(rank.host_bytes for rank in plan.ranks):
        lines.insert(0, offloading.cost_text(case.family.blueprint, plan))
    if plan.job.graphs and not plan.graphs:
        lines.append("There is no room for graphs, so decoding will be slower.")
    return lines


def shortfalls(case: Case, plan: Plan) -> list[str]:
    lines = []
    if not plan.job.answer_tokens:
        limit, why = context_limit(case.family, case.options)
        lines.append(f"The prompt has {plan.job.prompt_tokens:,} tokens, and {why} is {limit:,} with the answer.")
    if not plan.host_fits:
        lines.append(
            f"The job does not fit: a node's ranks need {size_text(plan.host_bytes)} of the host's memory, "
            f"and it has {size_text(plan.target.host_bytes or 0)}."
        )
    if not plan.cards_fit:
        number, rank = min(enumerate(plan.ranks), key=lambda pair: pair[1].spare_bytes)
        lines.append(
            f"The job does not fit: rank {number} needs {size_text(rank.peak_bytes)} "
            f"and has {size_text(rank.limit_bytes)} "
            f"(weights {size_text(rank.weight_bytes)}, KV cache {size_text(rank.kv_bytes)})."
        )
    return lines


def _remedies(case: Case, plan: Plan) -> list[str]:
    lines = remedies(case, plan)
    if not case.visuals and not case.options.max_model_len and case.with_context(2).plan().fits:
        lines.append(_longest_context(case))
    return lines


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


def longest_context(case: Case) -> int:
    """Of text, or 0."""
    return largest(2, _model_context(case), case.with_context) or 0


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
