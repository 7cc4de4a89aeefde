"""Checks a checkpoint's first layers against stock, and finds the flag that avoids a difference."""

from dataclasses import replace
from typing import Any

from tpinfer import log
from tpinfer.engine.engine import Engine
from tpinfer.engine.session import Request, Session
from tpinfer.errors import DoesNotFit
from tpinfer.families.base import Family
from tpinfer.verify.compare import Stage, compare, trace_fast
from tpinfer.verify.reference import load_reference

ALL_REDUCE = "the all-reduce"


def enough_layers(family: Family) -> int:
    """To have one of each kind."""
    types = getattr(family.config.get_text_config(), "layer_types", None) or [None]
    return max(2, *(types.index(kind) + 1 for kind in types))


class Checker:
    def __init__(self, whole: Session, layers: int, request: Request) -> None:
        self.whole, self.layers, self.request = whole, layers, request
        self.reference: Any = None
        #: Tokens a second through the first layers alone, from the first run.
        self.speeds: dict[str, float] = {}

    def run(self, session: Session, timed: bool = False) -> list[Stage]:
        prompt = self.request.prompt
        with Engine.from_session(session) as engine:
            trace = trace_fast(engine.runner, prompt, self.request.graphs)
            if timed and all(session.group.gather(bool(trace.logits.isfinite().all()))):
                self._time(engine)

        def against_stock() -> list[Stage]:
            self.reference = self.reference or load_reference(session.blueprint)
            return compare(session.family, self.reference, prompt, trace)

        return session.group.on_first(against_stock)

    def _time(self, engine: Engine) -> None:
        endless = replace(self.request, sampling=replace(self.request.sampling, ignore_eos=True, temperature=0))
        result = next(delta.result for delta in engine.answer(endless) if delta.result)
        self.speeds["prefill_tokens_per_second"] = result.prompt_tokens / result.seconds["first_token"]
        if len(result.token_ids) > 1:
            self.speeds["decode_tokens_per_second"] = (len(result.token_ids) - 1) / result.seconds["decode"]

    def advice(self, first_difference: str) -> str:
        """A kernel or dtype flag is named only once a second check with it has passed."""
        whole = self.whole
        if first_difference == "graphs":
            return "--enforce-eager avoids it."
        if first_difference == ALL_REDUCE:
            return whole.group.links.advice() if whole.target.cuda else "Try --kernels torch, which uses gloo."
        trials = [("dtype", dtype) for dtype in whole.safer_dtypes()]
        if whole.model_options.kernels != "torch":
            trials.insert(0, ("kernels", "torch"))
        for name, value in trials:
            log.note(f"Checking again with --{name} {value}")
            if self._agrees_with({name: value}):
                return f"--{name} {value} avoids it."
        other = (
            "Try another rank count, with --gpus or --nproc_per_node" if whole.group.size > 1 else "Try --device cpu"
        )
        return f"Neither the kernels nor the dtype is the cause, which leaves the slices or the device. {other}."

    def _agrees_with(self, change: dict[str, str]) -> bool:
        try:
            session = self.whole.first_layers(self.layers, self.whole.model_options.updated(change))
            return all(stage.agrees for stage in self.run(session))
        except DoesNotFit as error:
            if not error.shared:
                raise
            return False
