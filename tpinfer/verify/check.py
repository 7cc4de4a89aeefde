"""Checks a checkpoint's first layers against stock, and finds the flag that avoids a difference."""

from dataclasses import replace
from typing import Any

import torch

from tpinfer import log
from tpinfer.engine.client import Client
from tpinfer.engine.request import Request
from tpinfer.engine.setup import Setup
from tpinfer.errors import DoesNotFit
from tpinfer.families.base import Family
from tpinfer.verify.compare import Stage, compare, run_stock
from tpinfer.verify.reference import load_reference
from tpinfer.verify.trace import Trace, trace_fast

ALL_REDUCE = "the all-reduce"


def enough_layers(family: Family) -> int:
    """To have one of each kind."""
    types = getattr(family.config.get_text_config(), "layer_types", None) or [None]
    return max(2, *(types.index(kind) + 1 for kind in types))


def _worst(by_replica: list[list[Stage]]) -> list[Stage]:
    return [max(same, key=lambda stage: (not stage.agrees, stage.error)) for same in zip(*by_replica)]


class Checker:
    def __init__(self, whole: Setup, layers: int, request: Request) -> None:
        self.whole = whole
        self.layers = layers
        self.request = request
        self.reference: Any = None
        #: Tokens a second through the first layers alone, from the first run.
        self.speeds: dict[str, float] = {}

    def run(self, setup: Setup, timed: bool = False) -> list[Stage]:
        with Client(setup) as client:
            traces = [trace_fast(client, replace(self.request, replica=own)) for own in range(setup.layout.dp)]
            if timed and setup.world.broadcast_object(bool(traces[0].logits.isfinite().all())):
                self._time(client)
        return setup.world.on_first(lambda: _worst([self._against_stock(setup, trace) for trace in traces]))

    def _against_stock(self, setup: Setup, trace: Trace) -> list[Stage]:
        family = setup.family
        dtype = setup.blueprint.dtype
        has_fp8_cache = setup.options.kv_cache_dtype == "fp8"
        self.reference = self.reference or load_reference(setup.blueprint, torch.float32)
        exact = run_stock(family, self.reference, self.request.prompt, trace)
        stages = compare(family, trace, exact, None, has_fp8_cache)
        if dtype == torch.float32 or all(stage.agrees for stage in stages):
            return stages
        log.note(f"Measuring how far stock Transformers itself strays in {setup.blueprint.dtype_name}")
        rounded = run_stock(family, load_reference(setup.blueprint, dtype), self.request.prompt, trace)
        return compare(family, trace, exact, rounded, has_fp8_cache)

    def _time(self, client: Client) -> None:
        endless = replace(self.request, sampling=replace(self.request.sampling, ignore_eos=True, temperature=0))
        *_, last = client.stream(endless)
        assert last.result
        seconds = last.result.seconds
        count = len(last.result.token_ids)
        self.speeds["prefill_tokens_per_second"] = last.result.prompt_tokens / seconds["first_token"]
        if count > 1:
            self.speeds["decode_tokens_per_second"] = (count - 1) / seconds["decode"]

    def advice(self, first_difference: str) -> str:
        """A kernel or dtype flag is named only once a second check with it has passed."""
        whole = self.whole
        if first_difference == "graphs":
            return "--enforce-eager avoids it."
        if first_difference == ALL_REDUCE:
            return whole.world.links.advice() if whole.target.cuda else "Try --kernels torch, which uses gloo."
        trials = [("dtype", dtype) for dtype in whole.safer_dtypes()]
        if whole.model_options.kernels != "torch":
            trials.insert(0, ("kernels", "torch"))
        for name, value in trials:
            log.note(f"Checking again with --{name} {value}")
            if self._agrees_with({name: value}):
                return f"--{name} {value} avoids it."
        other = (
            "Try another rank count, with --gpus or --nproc_per_node" if whole.world.size > 1 else "Try --device cpu"
        )
        return f"Neither the kernels nor the dtype is the cause, which leaves the slices or the device. {other}."

    def _agrees_with(self, change: dict[str, str]) -> bool:
        try:
            setup = self.whole.first_layers(self.layers, self.whole.model_options.updated(change))
            return all(stage.agrees for stage in self.run(setup))
        except DoesNotFit as error:
            if not error.shared:
                raise
            return False
