"""Whether a job would fit, from the config and the files' headers."""

import mimetypes
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from tpinfer import log
from tpinfer.batch.formats import is_table
from tpinfer.batch.job import KEPT_MEDIA
from tpinfer.batch.shards import which_shard
from tpinfer.batch.survey import survey
from tpinfer.cli import inputs
from tpinfer.cli.arguments import Arguments, BatchOptions, ColumnOptions, GeneralOptions, RankOptions
from tpinfer.cli.verdict import Verdict
from tpinfer.distributed import machine
from tpinfer.errors import InputError
from tpinfer.families import open_family
from tpinfer.families.messages import Turn, media_parts
from tpinfer.families.visuals import Library, describe
from tpinfer.log import GIB
from tpinfer.model import hub
from tpinfer.model.prepare import check_runnable
from tpinfer.options import ConcurrencyOptions, EngineOptions, ModelOptions, RequestOptions, ServerOptions
from tpinfer.place import current_place
from tpinfer.planner.advice import advise
from tpinfer.planner.case import Case
from tpinfer.planner.choose import choose_model
from tpinfer.planner.job import context_limit
from tpinfer.planner.prompting import Remarks, with_conversation
from tpinfer.planner.serving import largest_request
from tpinfer.planner.target import Target, capped, card_limit, card_target, host_limit, host_target

#: Planned when there is neither a prompt nor --max-model-len.
DEFAULT_CONTEXT = 8192
#: What a tokenizer holds for each token of its vocabulary, for when there is none to load.
TOKENIZER_BYTES = 900


def main(arguments: Arguments, out: TextIO) -> int:
    values, is_batch = arguments.values, _is_batch(arguments)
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
    question = inputs.question(arguments) if is_asked else inputs.Question([], RequestOptions.pick(values))
    for part in media_parts(question.turns):
        library(part)
    is_server = arguments.has_model_first or values.keys() & {*ServerOptions.names(), *ConcurrencyOptions.names()}
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs if is_server else question.max_num_seqs
    case = _empty_case(values, question.options, max_num_seqs)
    if is_server and not question.turns:
        request = largest_request(case)
        return Verdict(request.case, [request.summary()] if request.case.plan().fits else advise(request.case))
    case = _with_turns(case, question.turns, library) if question.turns else _with_usual_context(case)
    inputs.save_frames(arguments, case.family, case.prompt)
    return Verdict(case, advise(case))


def _of_batch(arguments: Arguments, library: Library) -> Verdict:
    values = arguments.values
    shard = BatchOptions.pick(values).shard
    rows = inputs.batch_rows(arguments, which_shard(shard) if shard else (0, 1))
    empty = _empty_case(values, RequestOptions.pick(values), ConcurrencyOptions.pick(values).max_num_seqs)
    empty.family.prompter.processor  # noqa: B018 (a model with no tokenizer is one error, and not one for each row)
    found = survey(rows, empty, library)
    case = found.shown or _with_usual_context(empty)
    return Verdict(case, [] if case.plan().fits else advise(case), found)


def _empty_case(values: Mapping[str, Any], request: RequestOptions, max_num_seqs: int) -> Case:
    model_options, options = ModelOptions.pick(values), EngineOptions.pick(values)
    target = _target(model_options, options, _ranks(RankOptions.pick(values)))
    name = choose_model(model_options, target)
    files = hub.fetch_settings(name, model_options.revision, model_options.trust_remote_code, model_options.tokenizer)
    family = open_family(files, model_options)
    check_runnable(family.blueprint)
    family.blueprint.untie_if_different()
    if not target.cuda:
        is_loaded = family.prompter.has_tokenizer and family.prompter.processor
        absent = 0 if is_loaded else TOKENIZER_BYTES * family.config.get_text_config().vocab_size
        target = replace(target, resident=machine.settled_bytes() + absent)
    return Case(family, target, options, request, 0, (), max_num_seqs)


def _ranks(asked: RankOptions) -> int | None:
    if asked.gpus and asked.tensor_parallel_size and asked.tensor_parallel_size % asked.gpus:
        raise InputError(f"--tensor-parallel-size {asked.tensor_parallel_size} is no multiple of --gpus {asked.gpus}.")
    return asked.tensor_parallel_size or asked.gpus


def _target(model_options: ModelOptions, options: EngineOptions, ranks: int | None) -> Target:
    here = machine.gpu_count("cpu" if model_options.device == "cpu" else "auto")
    ranks = ranks or (current_place().size if current_place().size > 1 else here or 1)
    if options.gpu_memory and model_options.device != "cpu":
        size = int(options.gpu_memory * GIB)
        return card_target(lambda own: (capped(size, size, own),) * ranks, options)
    if here:
        cards = card_target(lambda own: [card_limit(index, own) for index in range(min(here, ranks))], options)
        return cards if ranks <= here else cards.with_ranks(ranks)
    if model_options.device == "cuda":
        raise InputError("This machine has no GPU to measure. Give the cards' size with --gpu-memory GIB.")
    return host_target((host_limit(ranks, 1, options),) * ranks, 0, options)


def _with_usual_context(case: Case) -> Case:
    context = case.options.max_model_len or min(DEFAULT_CONTEXT, context_limit(case.family, case.options)[0])
    return replace(case, options=replace(case.options, max_model_len=context))


def _with_turns(case: Case, turns: list[Turn], library: Library) -> Case:
    prompter = case.family.prompter
    if not prompter.has_tokenizer and not media_parts(turns):
        log.note(f"{prompter.name} has no tokenizer, so the prompt is estimated at a token for every three bytes.")
        return replace(case, prompt=32 + sum(len(str(part).encode()) for turn in turns for part in turn.parts) // 3)
    case = with_conversation(case, turns, describe(prompter, turns, library, case.options.limit_mm_per_prompt))
    Remarks().say(case)
    return case
