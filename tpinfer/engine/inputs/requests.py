"""From a conversation to a request that has been planned and found to fit. This runs on rank 0, on any thread."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher

from tpinfer import log
from tpinfer.engine.inputs.answer_settings import settle
from tpinfer.engine.outputs import tool_calls
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.engine.setup import Setup
from tpinfer.families.messages import Turn
from tpinfer.families.prompt import Prompt
from tpinfer.families.visuals import Opener, describe
from tpinfer.log import MIB
from tpinfer.media import Source
from tpinfer.options import RequestOptions, Sampling
from tpinfer.planner.advice import require_fit
from tpinfer.planner.case import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan
from tpinfer.planner.prompting import Remarks, with_conversation, with_raw_prompt

#: An engine for several requests starts with a pool of this size if it fits, so that prefixes outlast their requests.
STARTING_POOL_TOKENS = 32_768
#: On CPU, where memory is shared with everything else, it starts no larger than this.
STARTING_POOL_HOST_BYTES = 256 * MIB
#: Requests that are prepared for a replica, beyond those that it can run.
PREPARED_AHEAD = 8


@dataclass(frozen=True)
class Request:
    """Sent to every rank, so that all of them work from the same decisions."""

    prompt: Prompt
    positions: np.ndarray  # [axes, tokens]
    sampling: Sampling  # with every default filled in
    #: While it runs, the pool has at least `num_slots` tokens. Above `kv_capacity`, its activations would not fit.
    num_slots: int
    kv_capacity: int
    graphs: bool
    show_progress: bool = False
    #: Tokens to take in place of sampled ones. The logits before each are then kept.
    forced_token_ids: tuple[int, ...] = ()
    #: Those whose calls are looked for in the answer.
    tools: list[dict[str, Any]] | None = None
    ends_after_call: bool = False
    #: That the answer is held to.
    grammar: str | None = None
    #: The one that is to answer it, if that matters.
    replica: int | None = None
    #: These two cannot be sent, and only a replica's first rank, which samples, needs them.
    matcher: LLMatcher | None = None
    logits_processors: tuple[Callable[..., Any], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "matcher": None, "logits_processors": ()}

    @property
    def sources_to_send(self) -> list[Source]:
        """Downloads and media from memory, which at first only rank 0 has."""
        unique = {id(source): source for visual in self.prompt.visuals for source in visual.media.sources}
        return [source for source in unique.values() if source.path is None]


def require_visible(request: Request) -> None:
    """On every rank, since another node may not see a file that rank 0 does."""
    for visual in request.prompt.visuals:
        if (source := visual.media.sources[0]).path:
            source.open().close()


class RequestBuilder:
    def __init__(self, setup: Setup, judge: Callable[[Case], Plan] = require_fit) -> None:
        """`judge` gives a request's plan, or refuses it."""
        self.setup, self.judge, self.starting_pool = setup, judge, _starting_pool(setup)
        self.grammars = GrammarCompiler(setup.family.prompter)
        self.tokenizer_lock = threading.Lock()  # a tokenizer changes its own settings as it works
        setup.family.prompter.after_thinking  # noqa: B018 (encoded now, since steps read it without the lock)

    def build(
        self, turns: Sequence[Turn], options: RequestOptions, opener: Opener, remarks: Remarks | None = None
    ) -> Request:
        """The requests of a batch share their `remarks`, so that a line is not repeated for each."""
        visuals = describe(self.setup.family.prompter, turns, opener, self.setup.options.limit_mm_per_prompt)
        with self.tokenizer_lock:
            return self._request(with_conversation(self._empty_case(options), turns, visuals), remarks or Remarks())

    def build_raw(self, content: str | Sequence[int], options: RequestOptions) -> Request:
        """From text or token ids, with no chat template."""
        with self.tokenizer_lock:
            return self._request(with_raw_prompt(self._empty_case(options), content), Remarks())

    def _empty_case(self, options: RequestOptions) -> Case:
        setup = self.setup
        return Case(setup.family, setup.target, setup.options, options, 0, (), setup.max_num_seqs)

    def _request(self, case: Case, remarks: Remarks) -> Request:
        setup, prompter, options = self.setup, self.setup.family.prompter, case.request
        plan, prompt = self.judge(case), case.prompt
        assert isinstance(prompt, Prompt)
        remarks.say(case)
        self._remark_on_plan(plan, options, remarks.one_of_many)
        kv_capacity = min(plan.kv_capacity, setup.options.max_total_tokens or plan.kv_capacity)
        room = min(kv_capacity, context_limit(setup.family, setup.options)[0]) - len(prompt)
        call_grammar = tool_calls.call_grammar(prompter, options)
        grammar = call_grammar or options.grammar()
        tools = options.offered_tools if call_grammar else self._tools_to_parse(options)
        # A pool for several requests grows as they need it, so it need not start at --max-model-len.
        own_slots = plan.job.num_slots if setup.max_num_seqs == 1 else len(prompt) + plan.job.answer_tokens
        return Request(
            prompt=prompt,
            positions=prompter.positions(prompt).flatten(0, -2).numpy(),
            sampling=settle(prompter, prompt, options, grammar is not None, plan.job.answer_tokens, room),
            num_slots=max(own_slots, min(self.starting_pool, kv_capacity)),
            kv_capacity=kv_capacity,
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
        template = self.setup.family.prompter.template(options.chat_template)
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
        if plan.job.answer_tokens >= (sampling.max_tokens or 0):
            return
        if one_of_many:
            limit, why = context_limit(self.setup.family, options)
            log.note_once(f"Some answers have less room than --max-tokens, since {why} is {limit:,} with the prompt.")
        else:
            room, asked = plan.job.answer_tokens, sampling.max_tokens
            log.note(f"The context leaves room for {room:,} of the {asked:,} tokens asked for.")


def _starting_pool(setup: Setup) -> int:
    if setup.max_num_seqs == 1:
        return 0
    if setup.options.max_total_tokens:
        return setup.options.max_total_tokens
    if setup.target.cuda:
        return STARTING_POOL_TOKENS
    spec = setup.cache_spec
    return min(STARTING_POOL_TOKENS, STARTING_POOL_HOST_BYTES // spec.bytes_per_page * spec.page_size)
