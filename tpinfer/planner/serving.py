"""A server's plan, made for the largest request that it will admit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tpinfer.families.prompt import Visual
from tpinfer.families.visuals import describe_one
from tpinfer.media import Picture
from tpinfer.options import PartOptions
from tpinfer.options.engine import USUAL_NUM_SEQS
from tpinfer.planner.advice import refusal_of, require_fit, shortfalls
from tpinfer.planner.case import Case, largest
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan

#: Sides of square pictures: the least, about as many pixels as a frame of 720p and of 1080p, and the most.
SMALL_SIDE, FRAME_SIDE, PHOTO_SIDE, LARGE_SIDE = 64, 896, 1440, 4096


class _Aim(NamedTuple):
    context: int
    side: int
    accepts: Callable[[Plan], bool]


#: The first that memory allows is taken. Its context then grows as far as it can, and after that its picture.
AIMS = (
    _Aim(32_768, PHOTO_SIDE, lambda plan: plan.has_room),
    _Aim(8192, FRAME_SIDE, lambda plan: plan.fits and plan.graphs == plan.job.graphs),
    _Aim(2048, FRAME_SIDE, lambda plan: plan.fits),
    _Aim(2048, SMALL_SIDE, lambda plan: plan.fits),
)


@dataclass(frozen=True)
class LargestRequest:
    """It fills the context, has a picture with sides of `side` if that is not 0, and shares its steps with others."""

    case: Case
    context: int
    side: int

    def summary(self) -> str:
        whole, why = context_limit(self.case.family, replace(self.case.options, max_model_len=None))
        shorter = f" ({why} is {whole:,})" if self.context < whole else ""
        picture = f", with pictures and frames of {self.side}x{self.side} pixels" if self.side else ""
        replicas = self.case.target.layout.dp
        each = f", on each of {replicas} replicas" if replicas > 1 else ""
        return (
            f"Planned for requests of up to {self.context:,} tokens{shorter}{picture}. "
            f"{self.case.max_num_seqs:,} run at once, in a cache of up to {self.kv_capacity:,} tokens{each}."
        )

    @property
    def kv_capacity(self) -> int:
        planned = self.case.plan().kv_capacity
        return min(planned, self.case.options.max_total_tokens or planned)


def largest_request(empty: Case) -> LargestRequest:
    """If no aim is met, this is the smallest of them, whose plan says that it does not fit."""
    empty = replace(empty, request=replace(empty.request, max_tokens=1))
    limit, _ = context_limit(empty.family, empty.options)
    for aim in AIMS:
        shortest = empty.options.max_model_len or min(limit, aim.context)
        context = largest(shortest, limit, partial(sized, empty, side=aim.side), accepts=aim.accepts)
        if context:
            break
    context = context or shortest

    def is_admitted(plan: Plan) -> bool:
        return aim.accepts(plan) and all(visual.num_tokens < context for visual in plan.job.visuals)

    side = largest(SMALL_SIDE, LARGE_SIDE, partial(sized, empty, context), accepts=is_admitted) or SMALL_SIDE
    return LargestRequest(sized(empty, context, side), context, side if _takes_media(empty) else 0)


def ordinary_request(empty: Case) -> Case:
    """Return what an engine makes room for when it can choose how much to offload."""
    limit, _ = context_limit(empty.family, empty.options)
    empty = replace(empty, max_num_seqs=empty.max_num_seqs or USUAL_NUM_SEQS)
    return sized(empty, empty.options.max_model_len or min(limit, AIMS[0].context), AIMS[0].side)


def sized(empty: Case, context: int, side: int) -> Case:
    """Return a request that fills that context. Unless `side` is 0, it has a square picture if the model takes any."""
    pictures = (_picture(empty, side),) if side and _takes_media(empty) else ()
    return replace(empty, options=replace(empty.options, max_model_len=context), assumed_visuals=pictures)


def require_server_fit(empty: Case) -> LargestRequest:
    request = largest_request(empty)
    require_fit(request.case)
    return request


def admit(case: Case) -> Plan:
    """As `require_fit`, but with no search for remedies, which would keep other requests waiting."""
    plan = case.plan()
    if not plan.fits and not (case.options.skip_memory_check and plan.job.answer_tokens):
        remedy = ["Send smaller pictures, or lower --max-pixels."] if case.visuals else []
        raise refusal_of(case, plan, [*shortfalls(case, plan), *remedy])
    return plan


def _takes_media(case: Case) -> bool:
    prompter = case.family.prompter
    limits = case.options.limit_mm_per_prompt or {}
    if not prompter.placeholder_ids or not prompter.has_tokenizer or prompter.media_refusal():
        return False
    return limits.get("image") != 0 or (limits.get("video") != 0 and prompter.takes_video)


def _picture(case: Case, side: int) -> Visual:
    return describe_one(case.family.prompter, _Imagined(side), PartOptions.pick(vars(case.request)), pictures=1)


class _Imagined(Picture):
    def __init__(self, side: int) -> None:
        self.name = "a picture"
        self.width = side
        self.height = side
        self.sources = []
