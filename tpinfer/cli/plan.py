"""Whether a job would fit, from the config and the files' headers."""

import json
from dataclasses import asdict, replace
from typing import TextIO

from tpinfer import log
from tpinfer.cli import inputs
from tpinfer.cli.arguments import Arguments, GeneralOptions, RankOptions
from tpinfer.distributed import machine
from tpinfer.errors import DoesNotFit, InputError
from tpinfer.families import open_family
from tpinfer.families.base import Family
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
from tpinfer.planner.memory import Plan
from tpinfer.planner.prompting import Remarks, with_conversation
from tpinfer.planner.serving import largest_request
from tpinfer.planner.target import Target, capped, card_limit, host_limit, host_target

#: Planned when there is neither a prompt nor --max-model-len.
DEFAULT_CONTEXT = 8192
#: What a tokenizer holds for each token of its vocabulary, for when there is none to load.
TOKENIZER_BYTES = 900
BAR = 20


def main(arguments: Arguments, out: TextIO) -> int:
    if current_place().rank:
        return 0
    values = arguments.values
    model_options, options, general = ModelOptions.pick(values), EngineOptions.pick(values), GeneralOptions.pick(values)
    is_asked = arguments.inputs or values.keys() & {"prompt", "prompt_file", "messages"}
    question = inputs.question(arguments) if is_asked else inputs.Question([], RequestOptions.pick(values))
    turns = question.turns
    library = Library(model_options.timeout)
    for part in media_parts(turns):
        library(part)
    target = _target(model_options, options, _ranks(RankOptions.pick(values)))
    name = choose_model(model_options, target)
    files = hub.fetch_settings(name, model_options.revision, model_options.trust_remote_code, model_options.tokenizer)
    family = open_family(files, model_options)
    check_runnable(family.blueprint)
    family.blueprint.untie_if_different()
    if not target.cuda:
        absent = (
            0
            if family.prompter.has_tokenizer and family.prompter.processor
            else TOKENIZER_BYTES * family.config.get_text_config().vocab_size
        )
        target = replace(target, resident=machine.settled_bytes() + absent)
    is_server = arguments.has_model_first or values.keys() & {*ServerOptions.names(), *ConcurrencyOptions.names()}
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs if is_server else question.max_num_seqs
    case = Case(family, target, options, question.options, 0, (), max_num_seqs)
    if is_server and not turns:
        request = largest_request(case)
        case = request.case
        advice = [request.summary()] if case.plan().fits else advise(case)
    else:
        case = _with_turns(case, turns, library) if turns else _with_usual_context(case)
        advice = advise(case)
    inputs.save_frames(arguments, family, case.prompt)
    plan = case.plan()
    print(_as_json(case, plan, advice) if general.json else _as_table(family, plan, advice), file=out, flush=True)
    return 0 if plan.fits else DoesNotFit.exit_code


def _ranks(asked: RankOptions) -> int | None:
    if asked.gpus and asked.tensor_parallel_size and asked.tensor_parallel_size % asked.gpus:
        raise InputError(f"--tensor-parallel-size {asked.tensor_parallel_size} is no multiple of --gpus {asked.gpus}.")
    return asked.tensor_parallel_size or asked.gpus


def _target(model_options: ModelOptions, options: EngineOptions, ranks: int | None) -> Target:
    here = machine.gpu_count("cpu" if model_options.device == "cpu" else "auto")
    ranks = ranks or (current_place().size if current_place().size > 1 else here or 1)
    if options.gpu_memory and model_options.device != "cpu":
        size = int(options.gpu_memory * GIB)
        return Target(True, (capped(size, size, options),) * ranks)
    if here:
        cards = tuple(card_limit(index, options) for index in range(min(here, ranks)))
        return Target(True, cards) if ranks <= here else Target(True, cards).with_ranks(ranks)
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


def _as_json(case: Case, plan: Plan, advice: list[str]) -> str:
    return json.dumps({
        "fits": plan.fits,
        "model": case.family.name,
        "device": "cuda" if plan.target.cuda else "cpu",
        "prompt_tokens": plan.job.prompt_tokens,
        "context_tokens": plan.job.num_slots,
        "media": [visual.summary() for visual in case.visuals],
        "advice": advice,
        "ranks": [asdict(rank) | {"peak_bytes": rank.peak_bytes} for rank in plan.ranks],
    })  # fmt: skip


def _as_table(family: Family, plan: Plan, advice: list[str]) -> str:
    rows = [
        ["rank", "heads", "experts", "weights", "KV", "~activ.", "~vision", "~graphs", "~reserve", "~peak", "limit", ""]
    ]
    for number, rank in enumerate(plan.ranks):
        sizes = (
            rank.weight_bytes,
            rank.kv_bytes,
            rank.activation_bytes,
            rank.vision_bytes,
            rank.graph_bytes,
            rank.reserve_bytes,
        )
        share = rank.peak_bytes / max(1, rank.limit_bytes)
        bar = f"[{'#' * min(BAR, round(share * BAR)):.<{BAR}}]{'>' if share > 1 else ' '}{share:4.0%}"
        experts = f"{rank.experts}x{rank.expert_width}" if rank.experts else "-"
        figures = [f"{size / GIB:.2f}" for size in (*sizes, rank.peak_bytes, rank.limit_bytes)]
        rows.append([str(number), f"{rank.heads}/{rank.kv_heads}", experts, *figures, bar])
    widths = [max(map(len, column)) for column in zip(*rows)]
    where = log.plural(plan.target.ranks, "GPU" if plan.target.cuda else "CPU rank")
    prompt = f"a prompt of {plan.job.prompt_tokens:,} tokens in " if plan.job.prompt_tokens else ""
    return "\n".join([
        f"{family.name} in {family.blueprint.dtype_name} on {where}, "
 f"with {prompt}a context of {plan.job.num_slots:,} tokens",
        "",
        *("  ".join(cell.rjust(width) for cell, width in zip(row, widths)).rstrip() for row in rows),
        "",
        "GiB. Columns with ~ are estimates; the others are exact. Heads are query/KV, and experts are count x width.",
        *(["It fits."] if plan.fits else []),
        *advice,
    ])  # fmt: skip
