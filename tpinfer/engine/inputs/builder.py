"""Builds requests. This runs on rank 0, on any number of threads at once, and holds no lock."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tpinfer import log
from tpinfer.engine.inputs.answer_settings import settle
from tpinfer.engine.inputs.call_grammar import call_grammar
from tpinfer.engine.request import Request
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.scheduling.sequence import PoolNeeds
from tpinfer.engine.setup import Setup
from tpinfer.errors import ContextTooLong
from tpinfer.families.choices import ROOT, Choices
from tpinfer.families.compose import refuse_long_text
from tpinfer.families.lines import LineReader
from tpinfer.families.prompt import Prompt
from tpinfer.families.visuals import Opener, describe
from tpinfer.messages import Turn
from tpinfer.model.coupling import internals
from tpinfer.options import RequestOptions, Sampling, flag
from tpinfer.planner.advice import require_fit
from tpinfer.planner.case import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan
from tpinfer.planner.prompting import Remarks, with_conversation, with_raw_prompt
from tpinfer.speech.transcription import transcribe

#: Requests that are prepared for a replica, beyond those that it can run.
PREPARED_AHEAD = 8
#: Options that act on one token at a time, and so have no meaning for a choice that is weighed as a whole.
NOT_FOR_CHOICES = (
    *("top_p", "top_k", "min_p", "logits_processors"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class RequestBuilder:
    def __init__(
        self, setup: Setup, pool_plan: PoolPlan | None = None, judge: Callable[[Case], Plan] = require_fit
    ) -> None:
        """`judge` returns a request's plan, or refuses it. There is no `pool_plan` before the model has loaded."""
        self.setup = setup
        self.prompter = setup.family.prompter
        self.pool_plan = pool_plan or PoolPlan()
        self.judge = judge
        self.grammars = GrammarCompiler(self.prompter)
        self.lines = LineReader(partial(transcribe, setup.speech_crew), setup.model_options.timeout)
        # A tokenizer's first call turns off any saved padding or truncation. Later calls change nothing.
        self.prompter.tokenizer.encode("")

    def build(
        self,
        turns: Sequence[Turn],
        options: RequestOptions,
        opener: Opener,
        remarks: Remarks | None = None,
        lines: LineReader | None = None,
    ) -> Request:
        """Build a conversation's request. A batch's requests share their `remarks`, so that no line is repeated."""
        return self._request(self.case_of(turns, options, opener, lines), remarks or Remarks())

    def case_of(
        self, turns: Sequence[Turn], options: RequestOptions, opener: Opener, lines: LineReader | None = None
    ) -> Case:
        """Return the conversation with its prompt, which has not been judged to fit."""
        limits = self.setup.options.limit_mm_per_prompt
        turns, visuals = describe(self.prompter, turns, opener, limits, lines or self.lines)
        return with_conversation(self.setup.empty_case(options), turns, visuals)

    def build_raw(self, content: str | Sequence[int], options: RequestOptions) -> Request:
        """Build a request from text or token ids, with no chat template."""
        return self._request(with_raw_prompt(self.setup.empty_case(options), content), Remarks())

    def build_scoring(
        self, turns: Sequence[Turn], answers: Sequence[str], options: RequestOptions, opener: Opener
    ) -> list[Request]:
        """Build a request for each answer, which reads the conversation and then scores the answer's tokens."""
        options = replace(options, max_tokens=1, prompt_logprobs=0)
        case = self.case_of(turns, options, opener)
        prompt = case.prompt
        assert isinstance(prompt, Prompt)
        if prompt.thinking:
            log.note_once("warning: the prompt opens the model's reasoning, so the answers are scored as reasoning.")
        self._remark_on_rereading("each answer")
        template = self.prompter.template(options.chat_template)
        remarks = Remarks(one_of_many=True)
        requests = []
        for answer in answers:
            refuse_long_text(self.prompter, answer, *context_limit(self.setup.family, self.setup.options))
            request = self._request(replace(case, prompt=prompt.followed_by(template.answer_ids(answer))), remarks)
            requests.append(replace(request, first_scored=len(prompt), only_reads=True))
        return requests

    def _request(self, case: Case, remarks: Remarks) -> Request:
        plan = self.judge(case)
        prompt = case.prompt
        options = case.request
        assert isinstance(prompt, Prompt)
        remarks.say(case)
        self._remark_on_plan(plan, options, remarks.one_of_many)

        planned_tokens = plan.job.answer_tokens
        most_pool_tokens = min(plan.kv_capacity, self.setup.options.max_total_tokens or plan.kv_capacity)
        longest_context, _ = context_limit(self.setup.family, self.setup.options)
        room = min(longest_context, most_pool_tokens, self.pool_plan.capacity or most_pool_tokens) - len(prompt)

        calls = call_grammar(self.prompter, options)
        grammar = calls or options.grammar()
        choices = None if grammar else self._choices(options, room)
        tools = options.offered_tools if calls else self._tools_to_parse(options)
        return Request(
            prompt=prompt,
            positions=self.prompter.positions(prompt).flatten(0, -2).numpy(),
            sampling=settle(self.prompter, prompt, options, bool(grammar or choices), planned_tokens, room),
            pool_needs=PoolNeeds(len(prompt) + max(planned_tokens, choices.depth if choices else 0), most_pool_tokens),
            graphs=plan.graphs,
            tools=list(map(dict, tools)) if tools else None,
            ends_after_call=bool(tools) and options.parallel_tool_calls == "off",
            grammar=grammar,
            choices=choices,
            first_scored=None if options.prompt_logprobs is None else 1,
            form=self.grammars.compile(grammar) if grammar else None,
            logits_processors=getattr(options, "logits_processors", None) or (),
        )

    def _choices(self, options: RequestOptions, room: int) -> Choices | None:
        if not options.choice:
            return None
        choices = Choices(tuple(dict.fromkeys(options.choice)), options.temperature or 0, options.logit_bias or {})
        choices.add_spellings(partial(internals.encode_piece, self.prompter.tokenizer, as_text=True))
        if choices.depth > room:
            message = f"A choice has {choices.depth:,} tokens, and the context has room for {room:,} after the prompt."
            raise ContextTooLong(message, needed=choices.depth, available=room)
        unused = [name for name in NOT_FOR_CHOICES if getattr(options, name, None)]
        if unused:
            log.note_once(f"{flag(unused[0])} applies only to any reasoning, and not to the choice itself.")
        if len(choices.children[ROOT]) + 1 < len(choices.children):
            self._remark_on_rereading("each likely choice of several tokens")
        return choices

    def _remark_on_rereading(self, what: str) -> None:
        if self.setup.blueprint.paging_obstacle:
            log.note_once(f"This model keeps its own cache, so it reads the prompt again for {what}.")

    def _tools_to_parse(self, options: RequestOptions) -> Sequence[Mapping[str, Any]] | None:
        if not options.offered_tools:
            return None
        if options.has_form:
            log.note_once("An answer held to a regex or a choice cannot call a tool, though the model is told of them.")
            return None
        template = self.prompter.template(options.chat_template)
        opening = self.prompter.markers.call_opening
        if "tools" in template.variables and opening not in template.source:
            log.note_once(f"Only calls that begin with {opening} are parsed. Any other kind stays in the text.")
        return options.offered_tools

    def _remark_on_plan(self, plan: Plan, sampling: Sampling, one_of_many: bool) -> None:
        options = self.setup.options
        if not plan.fits:
            log.note_once("The plan says that this does not fit; going on, as --skip-memory-check asks.")
        if plan.job.graphs and not plan.graphs:
            log.note_once("There is no room for graphs, so decoding will be slower.")
        if plan.kv_capacity < (options.max_total_tokens or 0):
            log.note_once("Memory holds fewer tokens than --max-total-tokens, so the KV cache stays below that.")
        room = plan.job.answer_tokens
        if room >= (sampling.max_tokens or 0):
            return
        if one_of_many:
            limit, why = context_limit(self.setup.family, options)
            log.note_once(f"Some answers have less room than --max-tokens, since {why} is {limit:,} with the prompt.")
        else:
            log.note(f"The context leaves room for {room:,} of the {sampling.max_tokens:,} tokens asked for.")
