"""The self-check: the set-up, a timed collective, and the first layers against stock Transformers."""

import json
import math
from dataclasses import asdict
from typing import Any, TextIO

from PIL import Image
from transformers.utils.logging import disable_progress_bar

from tpinfer import log
from tpinfer.cli.arguments import Arguments, GeneralOptions, VerifyOptions
from tpinfer.cli.start import join_ranks, set_up_job
from tpinfer.distributed import watchdog
from tpinfer.distributed.world import World
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.errors import EXIT_DISAGREES
from tpinfer.families.base import Family
from tpinfer.families.visuals import Library
from tpinfer.messages import single_turn
from tpinfer.options import MediaOptions, ModelOptions, RequestOptions
from tpinfer.place import current_place
from tpinfer.planner.prompting import HINT, Remarks
from tpinfer.verify import machine_checks
from tpinfer.verify.check import ALL_REDUCE, Checker, enough_layers
from tpinfer.verify.compare import Stage

QUESTION = "Say in a few plain sentences what can be seen here, and what is likely to happen next."
#: Small, since the reference runs in float32 on the CPU.
MEDIA = MediaOptions(max_frames=4, max_pixels=256 * 256)
TIMED_TOKENS = 8


class _Report:
    """Lines as they are found or, with --json, one object at the end, however early the end comes."""

    def __init__(self, out: TextIO, as_json: bool) -> None:
        self.out = out
        self.as_json = as_json
        self.finished = False
        self.fields: dict[str, Any] = {"setup": [], "speeds": {}, "agrees": False, "stages": []}

    def show(self, line: str) -> None:
        if not self.as_json:
            print(line, file=self.out, flush=True)

    def add_checks(self, checks: list[machine_checks.Check]) -> None:
        for check in checks:
            self.fields["setup"].append(asdict(check))
            self.show(f"{check.host}, {check.name}: {check.status}: {check.detail}")

    def finish(self, error: str | None = None) -> None:
        if self.as_json and not self.finished:
            self.finished = True
            print(json.dumps(self.fields | {"error": error}), file=self.out, flush=True)


def main(arguments: Arguments, out: TextIO) -> int:
    report = _Report(out, GeneralOptions.pick(arguments.values).json)
    watchdog.before_exit.append(report.finish)
    try:
        world = _check_setup(arguments, report)
        agrees = _check_model(arguments, _check_links(world, report), report)
    except Exception as error:
        report.finish(str(error))
        raise
    report.finish()
    return 0 if agrees else EXIT_DISAGREES


def _check_setup(arguments: Arguments, report: _Report) -> World:
    place = current_place()
    versions = report.fields["versions"] = machine_checks.versions()
    report.fields["environment"] = machine_checks.settings()
    report.show(", ".join(f"{name} {number}" for name, number in versions.items()))
    checks = (
        machine_checks.check_node(place, ModelOptions.pick(arguments.values).device) if place.local_rank == 0 else []
    )
    report.add_checks(checks)
    world = join_ranks(arguments)
    for other_node in world.all_gather_object(checks)[1:]:
        report.add_checks(other_node)
    devices = report.fields["devices"] = world.all_gather_object(machine_checks.describe_device(world))
    speeds = report.fields["speeds"]["memory_gb_per_second"] = world.all_gather_object(
        machine_checks.memory_speed(world.device)
    )
    for rank, (device, speed) in enumerate(zip(devices, speeds)):
        report.show(f"rank {rank}: {device}, copies {speed:,.0f} GB/s")
    return world


def _check_links(world: World, report: _Report) -> list[Stage]:
    wrong, microseconds = machine_checks.check_all_reduce(world)
    report.fields["all_reduce_microseconds"] = microseconds
    if world.size == 1:
        return []
    label, size, _ = machine_checks.ALL_REDUCES[-1]
    speed = report.fields["speeds"]["all_reduce_gb_per_second"] = size / microseconds[label] / 1e3
    times = ", ".join(f"{size} in {time:,.0f} us" for size, time in microseconds.items())
    report.show(f"all-reduce: {times} ({speed:.1f} GB/s)")
    return [Stage(ALL_REDUCE, wrong, 0.0)]


def _check_model(arguments: Arguments, stages: list[Stage], report: _Report) -> bool:
    values = arguments.values
    disable_progress_bar()
    whole = set_up_job(arguments)
    layers = VerifyOptions.pick(values).layers or max(enough_layers(whole.family), whole.layout.pp)
    if whole.model_options.speculate != "off":
        log.note("verify checks the model itself, and so leaves --speculate off.")
    short = whole.first_layers(layers, whole.model_options)
    layers = short.blueprint.layers
    report.fields |= {"model": whole.family.name, "dtype": short.blueprint.dtype_name, "layers": layers}
    turns = single_turn(arguments.inputs or _drawn_picture(short.family), QUESTION, None, MEDIA.updated(values))
    library = Library(short.model_options.timeout)
    remarks = Remarks(passed_over={"max_pixels", HINT})  # the small size is this command's own choice
    options = RequestOptions(max_tokens=TIMED_TOKENS, temperature=0)
    request = whole.world.on_first(lambda: RequestBuilder(short).build(turns, options, library, remarks))
    checker = Checker(whole, layers, request)
    stages = stages + checker.run(short, timed=True)

    report.show(f"{whole.family.name}, first {log.plural(layers, 'layer')}, against stock Transformers in float32:")
    for stage in stages:
        verdict = "ok" if stage.agrees else "DIFFERS"
        report.show(f"  {stage.name:<28}{stage.error:9.1e}  (at most {stage.tolerance:.0e})  {verdict}")
        error = stage.error if math.isfinite(stage.error) else None
        report.fields["stages"].append(asdict(stage) | {"agrees": stage.agrees, "error": error})
    report.fields["speeds"] |= checker.speeds
    for name, speed in checker.speeds.items():
        report.show(f"{name.partition('_')[0]} through these layers: {speed:,.0f} tokens/s")
    first = next((stage.name for stage in stages if not stage.agrees), None)
    advice = first and checker.advice(first)
    report.fields |= {"agrees": not first, "first_difference": first, "advice": advice}
    report.show(f"They differ, first at {first}. {advice}" if first else "They agree.")
    return not first


def _drawn_picture(family: Family) -> list[Any]:
    if not family.prompter.placeholder_ids or family.prompter.media_refusal():
        return []
    return [Image.effect_mandelbrot((256, 192), (-2, -1, 1, 1), 50)]
