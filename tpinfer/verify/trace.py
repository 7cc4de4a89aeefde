"""Feeds a prompt through the engine's core, and keeps what each stage gave."""

import re
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpinfer.engine.client import Client
from tpinfer.engine.core import Core
from tpinfer.engine.requests import Request
from tpinfer.engine.sequence import RequestId
from tpinfer.engine.vision import VisionFeed
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.layers import KINDS

#: The prompt's last tokens go through the decode step, and the rest through prefill in chunks.
DECODED, CHUNK = 4, 96


@dataclass
class Trace:
    #: [axes, tokens], as the engine gave them.
    positions: np.ndarray
    features: Tensor | None = None
    outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    #: For experts: which were chosen, and their weights.
    routing: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=lambda: defaultdict(list))
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    graph_logits: Tensor | None = None

    def record(self, name: str, _: Any, inputs: Any, output: Tensor) -> None:
        self.outputs[name].append(output.flatten(0, -2).to("cpu", torch.float32, copy=True))
        if len(inputs) == 3:
            self.routing[name].append((inputs[1].cpu(), inputs[2].float().cpu()))


def stage_names(blueprint: Blueprint) -> dict[str, str]:
    """For each module whose output is a sum over the ranks."""
    *layers, embedding, _ = blueprint.blocks
    names = {embedding.output: "the embedding"}
    for block in layers:
        names[block.output] = f"layer {re.findall(r'[.]([0-9]+)', block.output)[0]} {KINDS[block.kind].label}"
    return names


def trace_fast(client: Client, request: Request) -> Trace:
    """On every rank. Only rank 0 gets the logits."""
    runner, prompt, forced = client.core.runner, request.prompt, _forcing_the_end(request)
    decoded = forced.positions.max() + 1 + np.arange(DECODED)
    trace = Trace(np.hstack([forced.positions, np.tile(decoded, (len(forced.positions), 1))]))
    with ExitStack() as hooks:
        for name in stage_names(runner.family.blueprint):
            hooks.enter_context(runner.model.get_submodule(name).register_forward_hook(partial(trace.record, name)))
        trace.logits = _logits(client, replace(forced, graphs=False))
    if request.graphs and runner.can_replay:  # hooks do not fire in a replay, so graphs are a stage of their own
        trace.graph_logits = _logits(client, forced)
    if prompt.visuals:
        with torch.inference_mode(), closing(VisionFeed(runner.family, runner.model, runner.world, prompt, 0)) as feed:
            trace.features = feed.take(int(prompt.is_media.sum())).float().cpu()
    return trace


def _forcing_the_end(request: Request) -> Request:
    """The same prompt, with its last tokens as the answer. One more is forced, for the logits after them."""
    prompt = request.prompt
    return replace(
        request,
        prompt=replace(prompt, ids=prompt.ids[:-DECODED], is_media=prompt.is_media[:-DECODED]),
        positions=request.positions[:, :-DECODED],
        sampling=replace(request.sampling, max_tokens=DECODED + 1, ignore_eos=True),
        forced_token_ids=(*prompt.ids[-DECODED:].tolist(), 0),
    )


def _logits(client: Client, request: Request) -> Tensor:
    """From a core of its own, which has no prefix to reuse."""
    with closing(Core(client.core.runner, CHUNK, safer_dtypes=[])) as core:
        core.add(RequestId(0, 0), request)
        while not core.outbox or not core.outbox[-1].is_last:
            core.step()
    last = core.outbox[-1]
    if last.error:
        raise last.error
    rows = last.completions[0].forced_logits
    return torch.stack(rows) if rows else torch.empty(0)
