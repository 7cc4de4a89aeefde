"""Runs one prompt both ways. Each stock stage is fed what the fast path had there, so that errors do not pile up."""

import re
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tpinfer.engine.runner import Runner
from tpinfer.engine.scheduler import Scheduler, Sequence
from tpinfer.engine.vision import VisionFeed
from tpinfer.families.base import Family
from tpinfer.families.prompt import Prompt
from tpinfer.parallel.blueprint import Blueprint

#: The prompt's last tokens go through the decode step, and the rest through prefill in chunks.
DECODED, CHUNK = 4, 96
#: Relative error allowed in one stage. A wrong slice or kernel gives tens of percent.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
#: The vision tower is one stage of many layers, so more rounding gathers in it.
VISION_FACTOR = 4
#: The share of choices of expert that may differ, since near ties round either way.
ROUTING_TOLERANCE = 0.25
LABELS = {"attention": "attention", "recurrent": "linear attention", "mlp": "MLP", "experts": "experts"}


@dataclass(frozen=True)
class Stage:
    name: str
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


@dataclass
class Trace:
    features: Tensor | None = None
    outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    routing: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=lambda: defaultdict(list))
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    graph_logits: Tensor | None = None


def _stage_names(blueprint: Blueprint) -> dict[str, str]:
    """For each module whose output is a sum over the ranks."""
    *layers, embedding, _ = blueprint.blocks
    names = {embedding.output: "the embedding"}
    for block in layers:
        names[block.output] = f"layer {re.findall(r'[.]([0-9]+)', block.output)[0]} {LABELS[block.kind]}"
    return names


@torch.inference_mode()
def trace_fast(runner: Runner, prompt: Prompt, graphs: bool) -> Trace:
    """On every rank."""
    trace = Trace()
    if prompt.visuals:
        with closing(VisionFeed(runner.family, runner.model, runner.group, prompt, 0)) as feed:
            trace.features = feed.take(int(prompt.is_media.sum())).float().cpu()
    with ExitStack() as hooks:
        for name in _stage_names(runner.family.blueprint):

            def record(_: Any, inputs: Any, output: Tensor, name: str = name) -> None:
                trace.outputs[name].append(output.flatten(0, -2).to("cpu", torch.float32, copy=True))
                if len(inputs) == 3:
                    trace.routing[name].append((inputs[1].cpu(), inputs[2].float().cpu()))

            hooks.enter_context(runner.model.get_submodule(name).register_forward_hook(record))
        trace.logits = _forced(runner, prompt, graphs=False)
    if graphs and runner.can_replay:  # hooks do not fire in a replay, so graphs are a stage of their own
        trace.graph_logits = _forced(runner, prompt, graphs=True)
    return trace


def _forced(runner: Runner, prompt: Prompt, graphs: bool) -> Tensor:
    """Logits at the end of prefill and after each decoded token."""
    split, positions = len(prompt) - DECODED, runner.family.positions(prompt)
    sequence = Sequence(prompt.keys()[:split], len(prompt), len(prompt))
    scheduler = Scheduler(1, CHUNK, recurrent=False, capacity=runner.cache.capacity)
    admission = scheduler.admit(sequence, 0)
    assert admission
    runner.admit(sequence, admission, graphs)
    with closing(VisionFeed(runner.family, runner.model, runner.group, prompt, 0)) as feed:
        while step := scheduler.next_prefill():
            rows = [runner.prefill(step, prompt, positions, feed if prompt.visuals else None).float().cpu()]
            sequence.filled = step.stop
    for index in range(split, len(prompt)):
        rows.append(
            runner.decode([sequence], [int(prompt.ids[index])], [int(positions[..., index].max())]).to(
                "cpu", torch.float32, copy=True
            )
        )
        sequence.filled += 1
    return torch.cat(rows)


@torch.inference_mode()
def compare(family: Family, reference: Any, prompt: Prompt, trace: Trace) -> list[Stage]:
    """On rank 0. The stages are in the order in which they run."""
    tolerance, stages = TOLERANCE[family.blueprint.dtype], []
    ids = torch.from_numpy(prompt.ids).long()[None]
    inputs = {"input_ids": ids}
    if trace.features is not None:
        stock = [
            family.encode(reference, visual, pixels)[:tokens]
            for visual in prompt.visuals
            for tokens, pixels in zip(visual.pieces, family.pixels(visual, range(len(visual.pieces))))
        ]
        stages.append(Stage("vision", _error(trace.features, torch.cat(stock)), tolerance * VISION_FACTOR))
    with ExitStack() as hooks:
        for name, label in _stage_names(family.blueprint).items():

            def check(_: Any, __: Any, output: Tensor, name: str = name, label: str = label) -> Tensor:
                fast, stock = torch.cat(trace.outputs[name]), output.flatten(0, -2)
                errors = [_error(fast[part], stock[part]) for part in (slice(-DECODED), slice(-DECODED, None))]
                stages.append(Stage(label, float(torch.tensor(errors).max()), tolerance))
                return fast.view_as(output)

            def route(_: Any, inputs: Any, name: str = name, label: str = label) -> Any:
                chosen, gains = map(torch.cat, zip(*trace.routing[name]))
                differing = 1 - (chosen[:, :, None] == inputs[1][:, None]).any(-1).float().mean()
                stages.append(Stage(f"{label} (routing)", float(differing), ROUTING_TOLERANCE))
                return inputs[0], chosen, gains

            hooks.enter_context(reference.get_submodule(name).register_forward_hook(check))
            if name in trace.routing:
                hooks.enter_context(reference.get_submodule(name).register_forward_pre_hook(route))
        if trace.features is not None:
            inputs = family.chunk_inputs(reference, ids, torch.from_numpy(prompt.is_media)[None], trace.features)
        output = family.language_model(reference)(
            **inputs, position_ids=family.positions(prompt), use_cache=False, logits_to_keep=DECODED + 1
        )
    stages.append(Stage("the head", _error(trace.logits, output.logits[0]), tolerance))
    if trace.graph_logits is not None:
        stages.append(Stage("graphs", _error(trace.graph_logits, trace.logits), tolerance))
    return stages


def _error(fast: Tensor, stock: Tensor) -> float:
    return float((fast.double() - stock).norm() / stock.double().norm().clamp(min=1e-30))
