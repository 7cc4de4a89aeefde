"""How every command that loads a model begins."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tpinfer import log
from tpinfer.cli.arguments import Arguments, RankOptions
from tpinfer.distributed.joining import join
from tpinfer.distributed.world import World
from tpinfer.engine.calling.local_ranks import LaunchedRanks, LocalRanks
from tpinfer.engine.client import Client
from tpinfer.engine.setup import Setup, set_up
from tpinfer.errors import InputError
from tpinfer.locations import require_writable_folder
from tpinfer.log import plural
from tpinfer.media import open_media
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    MediaOptions,
    ModelOptions,
    ParallelOptions,
    RequestOptions,
    TaskAnswerOptions,
)
from tpinfer.place import current_place
from tpinfer.planner.case import Case
from tpinfer.planner.comparison import faster_layout
from tpinfer.planner.job import context_limit

USUAL_PROMPT_TOKENS = 8192


def join_ranks(arguments: Arguments) -> World:
    gpus = RankOptions.pick(arguments.values).gpus
    place = current_place()
    advice = "Only the `tpinfer` script starts ranks."
    if gpus not in (None, place.local_size):
        raise InputError(f"--gpus {gpus} was given to {plural(place.local_size, 'rank')} on this node. {advice}")
    try:
        ParallelOptions.pick(arguments.values).layout(place.size)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    return join(ModelOptions.pick(arguments.values))


def set_up_job(arguments: Arguments, max_num_seqs: int | None = 1) -> Setup:
    values = arguments.values
    return set_up(ModelOptions.pick(values), EngineOptions.pick(values), ParallelOptions.pick(values), max_num_seqs)


@contextmanager
def started_for_recordings(
    arguments: Arguments, videos: Sequence[str], output: str | None
) -> Iterator[tuple[LocalRanks, list[Any], dict[str, Any]]]:
    """Yield the ranks, the videos as rank 0 has opened them, and the options of `find` or `timeline`."""
    world = join_ranks(arguments)
    values = arguments.values

    def open_all() -> list[Any]:  # first, so that a mistake does not wait for the model or the work
        if output:
            require_writable_folder(output)
        clips = [open_media(video, timeout=ModelOptions.pick(values).timeout) for video in videos]
        if output and any(source.path == os.path.realpath(output) for clip in clips for source in clip.sources):
            raise InputError(f"Writing {output} would overwrite an input.")
        return clips

    clips = world.together(lambda: open_all() if world.rank == 0 else [])
    setup = set_up_job(arguments, ConcurrencyOptions.pick(values).max_num_seqs)
    setup.prepare_for_engine()
    setup.require_weights_fit()
    options = {name: values[name] for name in (*MediaOptions.names(), *TaskAnswerOptions.names()) if name in values}
    with Client(setup) as client:
        yield LaunchedRanks(client) if world.size > 1 else LocalRanks(client), clips, options


def remark_on_faster_layout(arguments: Arguments, case: Case, is_busy: bool) -> None:
    """Someone who has chosen a layout is not told of another."""
    line = None if ParallelOptions.pick(arguments.values).given else faster_layout(case, is_busy)
    if line:
        log.note(line)


def remark_on_layout_for_many(arguments: Arguments, setup: Setup) -> None:
    """The jobs are not known yet, so they are taken to have prompts of a usual length."""
    if setup.world.rank == 0:
        tokens = min(USUAL_PROMPT_TOKENS, context_limit(setup.family, setup.options)[0] // 2)
        remark_on_faster_layout(arguments, replace(setup.empty_case(RequestOptions()), prompt=tokens), is_busy=True)


def remark_on_idle_replicas(setup: Setup) -> None:
    if setup.layout.dp > 1:
        log.note(f"One conversation uses one of the {setup.layout.dp} replicas. They speed up batch and serve.")
