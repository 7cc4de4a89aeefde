"""Whether a job would fit, from the config and the files' headers."""

import math
import mimetypes
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from tpinfer import log
from tpinfer.batch.formats import is_table
from tpinfer.batch.job import KEPT_MEDIA
from tpinfer.batch.shards import which_shard
from tpinfer.batch.survey import survey
from tpinfer.cli import inputs
from tpinfer.cli.arguments import Arguments, BatchOptions, ColumnOptions, GeneralOptions, PlanOptions, RankOptions
from tpinfer.cli.prompts import Question, read_question
from tpinfer.cli.verdict import Verdict
from tpinfer.distributed import machine
from tpinfer.errors import InputError
from tpinfer.families import open_family
from tpinfer.families.lines import LineReader
from tpinfer.families.visuals import Library, describe
from tpinfer.log import GIB
from tpinfer.messages import Turn, media_parts
from tpinfer.model.weights import hub
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    ModelOptions,
    ParallelOptions,
    RequestOptions,
    ServerOptions,
)
from tpinfer.place import current_place
from tpinfer.planner.advice import advise
from tpinfer.planner.case import Case
from tpinfer.planner.choose import choose_model, with_fastest_dtype
from tpinfer.planner.concurrency import default_max_num_seqs
from tpinfer.planner.hardware import assumed_hardware, local_hardware
from tpinfer.planner.job import context_limit
from tpinfer.planner.placement import require_possible
from tpinfer.planner.prompting import Remarks, with_conversation
from tpinfer.planner.serving import largest_request, ordinary_request
from tpinfer.planner.target import Target, capped, card_limit, card_target, host_limit, host_memory, host_target
from tpinfer.speech.transcription import assumed_lines

#: Planned when there is neither a prompt nor --max-model-len.
DEFAULT_CONTEXT = 8192
#: What a tokenizer holds for each token of its vocabulary, for when there is none to load.
TOKENIZER_BYTES = 900
#: By a card's label, what its driver leaves for programs.
USABLE_GIB: dict[float, float] = {8: 7.6, 12: 11.6, 16: 15.5, 24: 23.5, 32: 31.3, 40: 39.4, 48: 44, 80: 79}


def main(arguments: Arguments, out: TextIO) -> int:
    values = arguments.values
    is_batch = _is_batch(arguments)
    library = Library(ModelOptions.pick(values).timeout, KEPT_MEDIA if is_batch else None)
    verdict = _of_batch(arguments, library) if is_batch else _of_one_job(arguments, library)
    text = verdict.as_json() if GeneralOptions.pick(values).json else log.printable(verdict.as_table(), out)
    with suppress(BrokenPipeError):  # the exit code is the verdict
        print(text, file=out, flush=True)
    return verdict.exit_code


def _is_batch(arguments: Arguments) -> bool:
    """A folder of pictures is a video's frames, unless a flag of a batch's says otherwise."""
    if arguments.values.keys() & {*BatchOptions.names(), *ColumnOptions.names()}:
        return True
    if len(arguments.inputs) != 1:
        return False
    [name] = arguments.inputs
    if os.path.isdir(name):
        kinds = (mimetypes.guess_type(path)[0] or "" for path in Path(name).rglob("*"))
        return any(kind.startswith("video") for kind in kinds)
    return is_table(name)


def _of_one_job(arguments: Arguments, library: Library) -> Verdict:
    values = arguments.values
    is_asked = arguments.inputs or values.keys() & {"prompt", "prompt_file", "messages"}
    question = read_question(arguments) if is_asked else Question([], RequestOptions.pick(values))
    for part in media_parts(question.turns):
        library(part)
    is_server = arguments.has_model_first or values.keys() & {*ServerOptions.names(), *ConcurrencyOptions.names()}
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs if is_server else question.max_num_seqs
    case = _empty_case(values, question.options, max_num_seqs, bool(is_server))
    if is_server and not question.turns:
        request = largest_request(case)
        lines = [request.summary()] if request.case.plan().fits else advise(request.case)
        return Verdict(request.case, lines, is_server=True)
    case = _with_turns(case, question.turns, library) if question.turns else _with_usual_context(case)
    inputs.save_frames(arguments, case.family, case.prompt)
    return Verdict(case, advise(case))


def _of_batch(arguments: Arguments, library: Library) -> Verdict:
    values = arguments.values
    shard = BatchOptions.pick(values).shard
    rows = inputs.batch_rows(arguments, which_shard(shard) if shard else (0, 1))
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs
    empty = _empty_case(values, RequestOptions.pick(values), max_num_seqs, has_many_jobs=True)
    empty.family.prompter.processor  # noqa: B018 (a model with no tokenizer is one error, and not one for each row)
    found = survey(rows, empty, library)
    case = found.shown or _with_usual_context(empty)
    return Verdict(case, [] if case.plan().fits else advise(case), found)


def _empty_case(
    values: Mapping[str, Any], request: RequestOptions, max_num_seqs: int | None, has_many_jobs: bool
) -> Case:
    model_options = ModelOptions.pick(values)
    options = EngineOptions.pick(values)
    target = _target(values)
    name = choose_model(model_options, target)
    model_options = with_fastest_dtype(model_options, target)
    files = hub.fetch_settings(name, model_options)
    family = open_family(files, model_options)
    family.check_runnable(options)
    require_possible(family.blueprint, target.layout)
    family.blueprint.adapter  # noqa: B018 (it is checked as it is opened)
    family.blueprint.untie_if_different()
    if not target.cuda:
        is_loaded = family.prompter.has_tokenizer and family.prompter.processor
        absent = 0 if is_loaded else TOKENIZER_BYTES * family.config.get_text_config().vocab_size
        target = replace(target, resident=machine.settled_bytes() + absent)
    case = Case(family, target, options, request, 0)
    engine = replace(case, request=RequestOptions(), max_num_seqs=max_num_seqs or 0)
    if has_many_jobs and target.offload_bytes is None:
        engine = replace(engine, target=ordinary_request(engine).plan().target)
    return replace(case, target=engine.target, max_num_seqs=max_num_seqs or default_max_num_seqs(engine))


def _target(values: Mapping[str, Any]) -> Target:
    device = ModelOptions.pick(values).device
    options = EngineOptions.pick(values)
    here = machine.gpu_count("cpu" if device == "cpu" else "auto")
    per_node, nodes = _ranks_and_nodes(values, here)
    layout = ParallelOptions.pick(values).layout(per_node * nodes)

    def each_rank(limit: Callable[[int, EngineOptions], int], options: EngineOptions) -> tuple[int, ...]:
        return tuple(limit(rank % per_node, options.of_rank(rank, layout.size)) for rank in range(layout.size))

    def card_here(index: int, own: EngineOptions) -> int:
        """Cards that this machine lacks are taken to be like its smallest."""
        return min(card_limit(card, own) for card in ([index] if per_node <= here else range(here)))

    given_host = int((PlanOptions.pick(values).host_memory or 0) * GIB)
    memory = (given_host, given_host) if given_host else host_memory(running=1)
    if options.gpu_memory and device != "cpu":
        _warn_of_labels(options.gpu_memory)
        target = card_target(partial(each_rank, _card_as_given), options)
        hardware = assumed_hardware(min(target.limits), options.interconnect)
        target = replace(target, hardware=hardware, host_bytes=given_host or None)
    elif here:
        target = card_target(partial(each_rank, card_here), options)
        target = replace(target, hardware=local_hardware(0, options.interconnect), host_bytes=memory[0])
    elif device == "cuda":
        raise InputError("This machine has no GPU to measure. Give the cards' size with --gpu-memory GIB.")
    else:
        target = host_target(each_rank(lambda _, own: host_limit(memory, per_node, own), options), 0, memory, options)
        if max(options.gpu_memory or [0]) * GIB * per_node > memory[0] and not given_host:
            log.note(
                f"warning: this host has {log.size_text(memory[0])} free, which is less than --gpu-memory asks. "
                "--host-memory plans for another machine."
            )
    return replace(target, nodes=nodes).with_layout(layout)


def _warn_of_labels(sizes: tuple[float, ...]) -> None:
    for size in sorted(set(sizes) & USABLE_GIB.keys()):
        usable = USABLE_GIB[size]
        log.note(f"warning: a card sold as {size:g} GB offers about {usable:g} GiB. Plan with --gpu-memory {usable:g}.")


def _card_as_given(_: int, own: EngineOptions) -> int:
    [size] = (int(gibibytes * GIB) for gibibytes in own.gpu_memory or ())
    return capped(size, size, own)


def _ranks_and_nodes(values: Mapping[str, Any], gpus_here: int) -> tuple[int, int]:
    """The ranks on each node, and the nodes."""
    per_node = RankOptions.pick(values).gpus
    nodes = PlanOptions.pick(values).nodes
    parallel = ParallelOptions.pick(values)
    num_sizes = len(EngineOptions.pick(values).gpu_memory or ())
    if not per_node and num_sizes > 1:
        per_node = num_sizes
    if per_node:
        return per_node, nodes or math.ceil(parallel.fewest_ranks / per_node)
    place = current_place()
    if place.size > 1 and not nodes and not parallel.tensor_parallel_size:
        return (place.size, 1) if place.size % place.local_size else (place.local_size, place.size // place.local_size)
    return parallel.ranks_on_each_node(nodes or 1, gpus_here), nodes or 1


def _with_usual_context(case: Case) -> Case:
    context = case.options.max_model_len or min(DEFAULT_CONTEXT, context_limit(case.family, case.options)[0])
    return replace(case, options=replace(case.options, max_model_len=context))


def _with_turns(case: Case, turns: list[Turn], library: Library) -> Case:
    prompter = case.family.prompter
    if not prompter.has_tokenizer and not media_parts(turns):
        log.note(f"{prompter.name} has no tokenizer, so the prompt is estimated at a token for every three bytes.")
        return replace(case, prompt=32 + sum(len(str(part).encode()) for turn in turns for part in turn.parts) // 3)
    lines = LineReader(assumed_lines, library.timeout)
    case = with_conversation(case, *describe(prompter, turns, library, case.options.limit_mm_per_prompt, lines))
    Remarks().say(case)
    return case
