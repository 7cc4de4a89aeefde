"""The self-check: versions, a timed collective, and the first layers against stock Transformers."""

import json
import time
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TextIO

import torch
from PIL import Image
from transformers.utils.logging import disable_progress_bar

from tpinfer import log
from tpinfer.cli.arguments import Arguments, GeneralOptions, VerifyOptions
from tpinfer.cli.start import join_ranks
from tpinfer.engine.engine import Engine
from tpinfer.engine.session import Session
from tpinfer.errors import EXIT_DISAGREES, DoesNotFit
from tpinfer.families.base import Family
from tpinfer.families.compose import Library
from tpinfer.families.messages import single_turn
from tpinfer.families.prompt import Prompt
from tpinfer.options import EngineOptions, MediaOptions, ModelOptions, Sampling
from tpinfer.parallel.group import Group
from tpinfer.verify.compare import Stage, compare, trace_fast
from tpinfer.verify.reference import load_reference

QUESTION = "Say in a few plain sentences what can be seen here, and what is likely to happen next."
#: Small, since the reference runs in float32 on the CPU.
MEDIA = MediaOptions(max_frames=4, max_pixels=256 * 256)


def main(arguments: Arguments, out: TextIO) -> int:
    values, group = arguments.values, join_ranks(arguments)
    as_json = GeneralOptions.pick(values).json
    disable_progress_bar()

    def show(line: str) -> None:
        if not as_json:
            print(line, file=out, flush=True)

    report: dict[str, Any] = {"versions": _versions(), "devices": group.gather(_device(group))}
    show(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    for rank, device in enumerate(report["devices"]):
        show(f"rank {rank}: {device}")
    collective, report["all_reduce_microseconds"] = _check_collective(group)
    if group.size > 1:
        show(
            "all-reduce: "
            + ", ".join(f"{size} in {time:,.0f} us" for size, time in report["all_reduce_microseconds"].items())
        )

    whole = Session(ModelOptions.pick(values), EngineOptions.pick(values))
    layers = VerifyOptions.pick(values).layers or _enough_layers(whole.family)
    session = whole.first_layers(layers, whole.model_options)
    media: Any = arguments.inputs or (
        [Image.effect_mandelbrot((256, 192), (-2, -1, 1, 1), 50)] if _sees(session.family) else []
    )
    turns = single_turn(media, QUESTION, None, MEDIA.updated(values))
    request = session.receive(
        lambda: session.request(turns, Sampling(max_tokens=1), Library(session.model_options.timeout))
    )
    checker = _Checker(request.prompt, request.graphs)
    stages = [collective] * (group.size > 1) + checker.run(session)
    show(
        f"{whole.family.name}, first {log.plural(session.blueprint.layers, 'layer')}, "
        "against stock Transformers in float32:"
    )
    for stage in stages:
        show(
            f"  {stage.name:<28}{stage.error:9.1e}  (at most {stage.tolerance:.0e})  "
            f"{'ok' if stage.agrees else 'DIFFERS'}"
        )
    first = next((stage.name for stage in stages if not stage.agrees), None)
    advice = first and _advice(first, whole, layers, checker)
    show(f"They differ, first at {first}. {advice}" if first else "They agree.")
    if as_json:
        rows = [
            asdict(stage) | {"agrees": stage.agrees, "error": stage.error if stage.error < torch.inf else None}
            for stage in stages
        ]
        print(
            json.dumps(report | {"agrees": not first, "stages": rows, "first_difference": first, "advice": advice}),
            file=out,
            flush=True,
        )
    return EXIT_DISAGREES if first else 0


class _Checker:
    def __init__(self, prompt: Prompt, graphs: bool) -> None:
        self.prompt, self.graphs = prompt, graphs
        self.reference: Any = None

    def run(self, session: Session) -> list[Stage]:
        with Engine.from_session(session) as engine:
            trace = trace_fast(engine.runner, self.prompt, self.graphs)

        def against_stock() -> list[Stage]:
            self.reference = self.reference or load_reference(session.blueprint)
            return compare(session.family, self.reference, self.prompt, trace)

        return session.group.on_first(against_stock)


def _advice(first: str, whole: Session, layers: int, checker: _Checker) -> str:
    """A flag is named only once a second check with it has passed."""
    if first == "graphs":
        return "--enforce-eager avoids it."
    if first == "the all-reduce":
        return "Try NCCL_P2P_DISABLE=1." if whole.target.cuda else "Try --kernels torch, which uses gloo."
    options = whole.model_options
    trials = [("kernels", "torch")] * (options.kernels != "torch")
    trials += [
        ("dtype", dtype)
        for dtype in ("bfloat16", "float32")
        if torch.finfo(getattr(torch, dtype)).max > torch.finfo(whole.blueprint.dtype).max
    ]
    for name, value in trials:
        log.note(f"Checking again with --{name} {value}")
        try:
            if all(stage.agrees for stage in checker.run(whole.first_layers(layers, options.updated({name: value})))):
                return f"--{name} {value} avoids it."
        except DoesNotFit as error:
            if not error.shared:
                raise
    other = "Try another rank count, with --gpus or --nproc_per_node" if whole.group.size > 1 else "Try --device cpu"
    return f"Neither the kernels nor the dtype is the cause, which leaves the slices or the device. {other}."


def _sees(family: Family) -> bool:
    return bool(family.placeholder_ids) and not family.media_refusal()


def _enough_layers(family: Family) -> int:
    types = getattr(family.config.get_text_config(), "layer_types", None) or [None]
    return max(2, *(types.index(kind) + 1 for kind in types))


def _versions() -> dict[str, str]:
    found = {}
    for name in ("tpinfer", "torch", "transformers", "triton", "av"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "absent"
    return found | ({"cuda": str(torch.version.cuda)} if torch.cuda.is_available() else {})


def _device(group: Group) -> str:
    if group.device.type == "cpu":
        threads = log.plural(torch.get_num_threads(), "thread")
        return f"{group.host}, CPU ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    card = torch.cuda.get_device_properties(group.device)
    return (
        f"{group.host}, {group.device}, {card.name} (sm_{card.major}{card.minor}), {log.size_text(card.total_memory)}"
    )


def _check_collective(group: Group) -> tuple[Stage, dict[str, float]]:
    """At the size of a decode step's sum, and of a prefill chunk's."""
    times, worst = {}, 0.0
    for label, count, repeats in (("4 KiB", 2**10, 200), ("8 MiB", 2**21, 5)):
        pattern = torch.arange(count, device=group.device).remainder(251).float()
        total = group.all_reduce(pattern * (group.rank + 1))
        worst = max(worst, float((total != pattern * sum(range(group.size + 1))).float().mean()))
        total.zero_()
        started = time.perf_counter()
        for _ in range(repeats):
            group.all_reduce(total)
        group.wait(total[0].item)
        times[label] = (time.perf_counter() - started) / repeats * 1e6
    return Stage("the all-reduce", max(group.gather(worst)), 0.0), times
