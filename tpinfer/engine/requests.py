"""From a conversation to a request that has been planned and found to fit. This runs on rank 0, on any thread."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tpinfer import log
from tpinfer.engine.sampling import with_checkpoint_defaults
from tpinfer.engine.setup import Setup
from tpinfer.families.compose import Opener, compose, describe, remark_on_sampling
from tpinfer.families.messages import Turn
from tpinfer.families.prompt import Prompt
from tpinfer.log import MIB
from tpinfer.media import Source
from tpinfer.options import Sampling
from tpinfer.planner.advice import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.memory import Plan

#: An engine for several requests starts with a pool of this size if it fits, so that prefixes outlast their requests.
STARTING_POOL_TOKENS = 32_768
#: On CPU, where memory is shared with everything else, it starts no larger than this.
STARTING_POOL_HOST_BYTES = 256 * MIB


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

    @property
    def sources(self) -> list[Source]:
        unique = {id(source): source for visual in self.prompt.visuals for source in visual.media.sources}
        return list(unique.values())


def require_visible(request: Request) -> None:
    """On every rank, since another node may not see a file that rank 0 does."""
    for visual in request.prompt.visuals:
        if (source := visual.media.sources[0]).path:
            source.open().close()


class RequestBuilder:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.starting_pool = setup, _starting_pool(setup)
        self.tokenizer_lock = threading.Lock()  # a tokenizer changes its own settings as it works

    def build(self, turns: Sequence[Turn], sampling: Sampling, opener: Opener, one_of_many: bool = False) -> Request:
        """For `one_of_many`, a note is given once and not for each request."""
        setup, prompter = self.setup, self.setup.family.prompter
        visuals = describe(prompter, turns, opener)
        with self.tokenizer_lock:
            prompt = compose(prompter, turns, visuals)
            case = Case(setup.family, setup.target, setup.options, sampling, prompt, turns, setup.max_num_seqs)
            plan = case.require_fit()
        for visual in visuals:
            remark_on_sampling(prompter, visual, each=not one_of_many)
        self._remark_on_plan(plan, sampling, one_of_many)
        kv_capacity = min(plan.kv_capacity, setup.options.max_total_tokens or plan.kv_capacity)
        sampling = replace(sampling, max_tokens=plan.job.answer_tokens)
        return Request(
            prompt=prompt,
            positions=prompter.positions(prompt).flatten(0, -2).numpy(),
            sampling=with_checkpoint_defaults(sampling, setup.blueprint.skeleton.generation_config),
            num_slots=max(plan.job.num_slots, min(self.starting_pool, kv_capacity)),
            kv_capacity=kv_capacity,
            graphs=plan.graphs,
        )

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
    spec = setup.blueprint.cache_spec(setup.world.size, 0, setup.max_num_seqs)
    return min(STARTING_POOL_TOKENS, STARTING_POOL_HOST_BYTES // spec.bytes_per_page * spec.page_size)
