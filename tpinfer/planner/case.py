"""A job on a target, which can be varied and planned again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tpinfer import cancellation
from tpinfer.errors import InputError
from tpinfer.families.base import Family
from tpinfer.families.compose import compose
from tpinfer.families.prompt import Prompt, Visual
from tpinfer.families.visuals import describe_one
from tpinfer.layout import Layout
from tpinfer.messages import Turn
from tpinfer.options import EngineOptions, RequestOptions
from tpinfer.planner.job import Job, size_job
from tpinfer.planner.memory import Plan, make_plan
from tpinfer.planner.offloading import least_offloading
from tpinfer.planner.target import Target
from tpinfer.speech import whisper


@dataclass(frozen=True)
class Case:
    family: Family
    target: Target
    options: EngineOptions
    request: RequestOptions
    #: Or a bare length.
    prompt: Prompt | int
    turns: Sequence[Turn] = ()
    max_num_seqs: int = 1
    #: With a bare length, media that is planned for all the same.
    assumed_visuals: tuple[Visual, ...] = ()

    def job(self) -> Job:
        job = size_job(self.family, self.prompt, self.request, self.options, self.target.cuda, self.max_num_seqs)
        return replace(job, visuals=job.visuals or self.assumed_visuals, speech_bytes=self._speech_bytes())

    def plan(self) -> Plan:
        plan_on = partial(make_plan, self.family, self.job())
        if self.target.offload_bytes is None:
            return plan_on(least_offloading(self.family.blueprint, self.target, plan_on))
        return plan_on(self.target)

    def _speech_bytes(self) -> int:
        """Room is kept if the engine was started with a speech model, since any request may then use it."""
        name = self.family.blueprint.options.speech_model
        return whisper.needed_bytes(name, self.target.cuda) if name else 0

    @property
    def visuals(self) -> list[Visual]:
        return [] if isinstance(self.prompt, int) else self.prompt.visuals

    @property
    def videos(self) -> list[Visual]:
        return [visual for visual in self.visuals if visual.samples]

    def with_layout(self, layout: Layout) -> "Case":
        return replace(self, target=self.target.with_layout(layout))

    def with_context(self, tokens: int) -> "Case":
        """Return a request of text that fills such a context."""
        return replace(self, prompt=0, options=replace(self.options, max_model_len=tokens, max_total_tokens=None))

    def with_media(self, changed: Sequence[Visual], change: Callable[[Visual], tuple[Any, Any]]) -> "Case":
        """`change` gives the new media and options for each of `changed`. The rest are not described again."""
        prompter = self.family.prompter
        pictures = len(self.visuals) - len(self.videos)
        new = {id(visual): describe_one(prompter, *change(visual), pictures) for visual in changed}
        visuals = [new.get(id(visual), visual) for visual in self.visuals]
        return replace(self, prompt=compose(prompter, self.turns, visuals, self.request))

    def with_media_option(self, changed: Sequence[Visual], **values: Any) -> "Case":
        return self.with_media(changed, lambda visual: (visual.media, visual.options.updated(values)))


def largest(
    low: float,
    high: float,
    vary: Callable[[Any], Case],
    whole: bool = True,
    accepts: Callable[[Plan], bool] = lambda plan: plan.fits,
) -> Any:
    """The largest value found to fit, to two digits unless it is `high` itself, or None."""

    def fits(value: float) -> bool:
        cancellation.check()
        try:
            return accepts(vary(value).plan())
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
