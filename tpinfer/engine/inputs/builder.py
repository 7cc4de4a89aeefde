"""Builds requests. This runs on rank 0, on any number of threads at once, and holds no lock."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tpinfer import log
from tpinfer.engine.inputs.answer_settings import settle
from tpinfer.engine.outputs import tool_calls
from tpinfer.engine.request import Request
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.scheduling.sequence import PoolNeeds
from tpinfer.engine.setup import Setup
from tpinfer.families.messages import Turn
from tpinfer.families.prompt import Prompt
from tpinfer.families.visuals import Opener, describe
from tpinfer.options import RequestOptions, Sampling
from tpinfer.planner.advice import require_fit
from tpinfer.planner.case import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan
from tpinfer.planner.prompting import Remarks, with_conversation, with_raw_prompt

#: Requests that are prepared for a replica, beyond those that it can run.
PREPARED_AHEAD = 8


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
        # A tokenizer's first call turns off any saved padding or truncation. Later calls change nothing.
        self.prompter.tokenizer.encode("")

    def build(
        self, turns: Sequence[Turn], options: RequestOptions, opener: Opener, remarks: Remarks | None = None
    ) -> Request:
        """Build a conversation's request. A batch's requests share their `remarks`, so that no line is repeated."""
        visuals = describe(self.prompter, turns, opener, self.setup.options.limit_mm_per_prompt)
        case = with_conversation(self.setup.empty_case(options), turns, visuals)
        return self._request(case, remarks or Remarks())

    def build_raw(self, content: str | Sequence[int], options: RequestOptions) -> Request:
        """Build a request from text or token ids, with no chat template."""
        return self._request(with_raw_prompt(self.setup.empty_case(options), content), Remarks())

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

        call_grammar = tool_calls.call_grammar(self.prompter, options)
        grammar = call_grammar or options.grammar()
        tools = options.offered_tools if call_grammar else self._tools_to_parse(options)
        return Request(
            prompt=prompt,
            positions=self.prompter.positions(prompt).flatten(0, -2).numpy(),
            sampling=settle(self.prompter, prompt, options, grammar is not None, planned_tokens, room),
            pool_needs=PoolNeeds(len(prompt) + planned_tokens, most_pool_tokens),
            graphs=plan.graphs,
            tools=list(map(dict, tools)) if tools else None,
            ends_after_call=bool(tools) and options.parallel_tool_calls == "off",
            grammar=grammar,
            matcher=self.grammars.compile(grammar) if grammar else None,
            logits_processors=getattr(options, "logits_processors", None) or (),
        )

    def _tools_to_parse(self, options: RequestOptions) -> Sequence[Mapping[str, Any]] | None:
        if not options.offered_tools:
            return None
        if options.grammar():
            log.note_once("An answer held to a regex or a choice cannot call a tool, though the model is told of them.")
            return None
        template = self.prompter.template(options.chat_template)
        if "tools" in template.variables and tool_calls.OPENING not in template.source:
            log.note_once(f"Only calls inside {tool_calls.OPENING} are parsed. Any other kind stays in the text.")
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
