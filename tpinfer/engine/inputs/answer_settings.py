"""How a request is to be answered: its options, with the model's defaults and the room that the plan leaves."""

from dataclasses import replace

from tpinfer import log
from tpinfer.engine.sampling.defaults import with_checkpoint_defaults
from tpinfer.errors import InputError
from tpinfer.families.prompt import Prompt
from tpinfer.families.prompter import Prompter
from tpinfer.options import RequestOptions, Sampling, flag
from tpinfer.planner.job import ANSWER_TOKENS


def settle(
    prompter: Prompter, prompt: Prompt, options: RequestOptions, is_structured: bool, planned: int, room: int
) -> Sampling:
    """Fill in every sampling setting. `planned` tokens are sure to fit in the answer, and it can grow to `room`."""
    sampling = with_checkpoint_defaults(options, prompter.blueprint.skeleton.generation_config)
    _check_token_ids(prompter, sampling)
    if not sampling.temperature and not options.choice:
        _remark_on_greedy(prompter, prompt, options)
    if sampling.ignore_eos and is_structured:
        log.note_once("A structured answer ends when it is complete, so --ignore-eos has no effect.")
        sampling = replace(sampling, ignore_eos=False)
    if sampling.min_tokens and is_structured:
        log.note_once("A structured answer ends when it is complete, so --min-tokens has no effect.")
        sampling = replace(sampling, min_tokens=None)
    max_tokens = planned if options.max_tokens else _default_max_tokens(prompter, prompt, options, planned, room)
    budget = _thinking_budget(prompter, prompt, options.thinking_budget, max_tokens)
    return replace(sampling, max_tokens=max_tokens, thinking_budget=budget)


def _check_token_ids(prompter: Prompter, sampling: Sampling) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        highest = max(getattr(sampling, name) or [0])
        if highest >= prompter.vocab_size:
            message = f"{flag(name)} has the token id {highest}, and the model's end at {prompter.vocab_size - 1}."
            raise InputError(message, option=name)


def _remark_on_greedy(prompter: Prompter, prompt: Prompt, options: RequestOptions) -> None:
    if (options.n or 1) > 1:
        log.note_once("Decoding is greedy, so all --n samples are the same. Give --temperature.")
    if options.temperature == 0 and (options.top_p or options.top_k or options.min_p):
        log.note_once("At --temperature 0, --top-p, --top-k and --min-p have no effect.")
    advised = prompter.advised_sampling(prompt.thinking)
    if options.temperature is None and advised and not prompter.blueprint.has_generation_config:
        log.note_once(
            f"{prompter.name} has no generation_config.json, so decoding is greedy, which can loop. "
            f"Its publisher advises {advised}."
        )


def _default_max_tokens(prompter: Prompter, prompt: Prompt, options: RequestOptions, planned: int, room: int) -> int:
    if not prompt.may_think:
        return planned
    wanted = max(prompter.thinking_tokens, (options.thinking_budget or 0) + ANSWER_TOKENS)
    if room < wanted:
        log.note_once(f"Memory or the context ends a long answer before the {wanted:,} tokens that thinking may take.")
    return max(planned, min(wanted, room))


def _thinking_budget(prompter: Prompter, prompt: Prompt, budget: int | None, max_tokens: int) -> int | None:
    if budget is None:
        return None
    if not (prompt.may_think and prompter.think_ids):
        log.note_once("The model is not thinking here, so --thinking-budget has no effect.")
        return None
    num_markers = len(prompter.after_thinking) + (1 if prompt.thinking else 2)
    if budget + num_markers < max_tokens:
        return budget
    lowered = max(0, max_tokens - num_markers) // 2
    log.note_once(f"--thinking-budget is lowered to {lowered:,}, to leave an answer room in {max_tokens:,} tokens.")
    return lowered
