"""What is settled before any weights load: the ranks, the model's settings, and the memory that each rank may use."""

import time
from dataclasses import dataclass, field, replace

import torch

from tpinfer import log
from tpinfer.distributed import machine
from tpinfer.distributed.group import Group
from tpinfer.distributed.joining import group_of, join
from tpinfer.distributed.world import World
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.families import open_family
from tpinfer.families.base import Family
from tpinfer.layout import Layout, Position
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.cache import CacheSpec
from tpinfer.model.partition import ModelPart
from tpinfer.model.weights import hub
from tpinfer.options import EngineOptions, ModelOptions, ParallelOptions, RequestOptions
from tpinfer.planner import placement
from tpinfer.planner.advice import require_fit
from tpinfer.planner.case import Case
from tpinfer.planner.choose import choose_model, with_fastest_dtype
from tpinfer.planner.concurrency import default_max_num_seqs
from tpinfer.planner.hardware import local_hardware
from tpinfer.planner.job import max_num_batched_tokens
from tpinfer.planner.pool import pool_capacity
from tpinfer.planner.serving import ordinary_request
from tpinfer.planner.target import Target, card_limit, card_target, host_limit, host_memory, host_target
from tpinfer.speech.crew import Crew

#: An engine for several requests starts with a pool of this size if it fits, so that prefixes outlast their requests.
STARTING_POOL_TOKENS = 32_768
#: On CPU, where memory is shared with everything else, the pool starts no larger than this.
STARTING_POOL_HOST_BYTES = 256 * log.MIB


@dataclass
class Setup:
    world: World
    family: Family
    target: Target
    model_options: ModelOptions
    options: EngineOptions
    #: 0 until it has been decided.
    max_num_seqs: int
    has_bfloat16: bool
    #: The ranks of this one's pipeline stage, and those among them that divide its KV head's tokens.
    stage_group: Group
    dcp_group: Group
    speech_crew: Crew
    started: float = field(default_factory=time.perf_counter)

    @property
    def blueprint(self) -> Blueprint:
        return self.family.blueprint

    @property
    def layout(self) -> Layout:
        return self.target.layout

    @property
    def position(self) -> Position:
        return self.layout.position(self.world.rank)

    @property
    def part(self) -> ModelPart:
        return placement.parts(self.blueprint, self.target)[self.world.rank]

    @property
    def step_tokens(self) -> int:
        """The most tokens in one prefill step."""
        return max_num_batched_tokens(self.options, self.target.cuda)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.blueprint.cache_spec(self.part, self.max_num_seqs, self.options.kv_cache_dtype, self.step_tokens)

    def empty_case(self, request: RequestOptions) -> Case:
        """Return what the planner needs to know of a request on this engine, before it has a prompt."""
        return Case(self.family, self.target, self.options, request, 0, (), self.max_num_seqs)

    def plan_pool(self, capacity: int | None = None, fills_card: bool = False) -> PoolPlan:
        """Decide the pool's sizes. A command that has the cards to itself takes the whole capacity at once."""
        if self.max_num_seqs == 1 and not fills_card:
            return PoolPlan(self.options.max_model_len or 0)
        capacity = capacity or pool_capacity(self.empty_case(RequestOptions()))
        if capacity and (self.options.max_total_tokens or (fills_card and self.target.cuda)):
            return PoolPlan(capacity, capacity)
        if self.target.cuda:
            return PoolPlan(STARTING_POOL_TOKENS, capacity)
        spec = self.cache_spec
        affordable = STARTING_POOL_HOST_BYTES // spec.bytes_per_page * spec.page_size
        return PoolPlan(min(STARTING_POOL_TOKENS, affordable), capacity)

    def prepare_for_engine(self, has_one_job: bool = False) -> None:
        """Check that the engine can run this model, load its processor, and settle the stages.

        A command that `has_one_job` settles the offloading itself, once it knows that job.
        """
        self.world.together(lambda: self.family.check_runnable(self.options))
        self.world.together(lambda: self.family.prompter.processor)
        log.lap("Loading the processor")
        target = _measure_target(self.world, self.options, self.layout)
        self.target = replace(target, stages=self.world.on_first(lambda: placement.stages(self.blueprint, target)))
        if not has_one_job:
            self.settle_offloading()
        if not self.max_num_seqs:
            self.max_num_seqs = self.world.on_first(lambda: default_max_num_seqs(self.empty_case(RequestOptions())))

    def settle_offloading(self, job: Case | None = None) -> None:
        """Decide what --cpu-offload-gb auto means, for rank 0's `job` or for ordinary requests."""
        if self.target.offload_bytes is None:
            empty = self.empty_case(RequestOptions())
            settled = self.world.on_first(lambda: (job or ordinary_request(empty)).plan().target.offload_bytes)
            self.target = replace(self.target, offload_bytes=settled)

    def require_weights_fit(self) -> None:
        def check() -> None:
            smallest = replace(self.options, max_model_len=self.options.max_model_len or 2, max_total_tokens=None)
            require_fit(replace(self.empty_case(RequestOptions()), options=smallest))

        self.world.on_first(check)

    def limit_to_free_memory(self, held: int) -> None:
        """Plan from now on with what the card has free, of which `held` bytes of weights and cache are no part.

        After a warm-up, NCCL and the libraries have taken their memory, so that it need no longer be estimated.
        """
        torch.cuda.empty_cache()
        measured = torch.cuda.mem_get_info()[0] + held + self.target.reserve
        limits = tuple(map(min, self.target.limits, self.world.all_gather_object(measured)))
        self.target = replace(self.target, limits=limits)

    def safer_dtypes(self) -> list[str]:
        """Return the dtypes with a wider range than the model's, which these devices compute natively."""
        native = ("bfloat16", "float32") if self.has_bfloat16 else ("float32",)
        largest_value = torch.finfo(self.blueprint.dtype).max
        return [name for name in native if torch.finfo(getattr(torch, name)).max > largest_value]

    def first_layers(self, count: int, model_options: ModelOptions) -> "Setup":
        """Return the same checkpoint cut short, with other kernels or another dtype if asked."""
        dtype = self.blueprint.dtype if model_options.dtype == "auto" else getattr(torch, model_options.dtype)
        family = type(self.family)(self.blueprint.first_layers(count, dtype))
        self.world.together(lambda: placement.require_possible(family.blueprint, self.layout))
        shorter = replace(self, family=family, model_options=model_options)
        shorter.prepare_for_engine()
        return shorter


def set_up(
    model_options: ModelOptions, options: EngineOptions, parallel: ParallelOptions, max_num_seqs: int | None = 1
) -> Setup:
    """With no `max_num_seqs`, `prepare_for_engine` decides it."""
    started = time.perf_counter()
    world = join(model_options)
    log.lap("Joining the ranks")
    layout = world.together(lambda: parallel.layout(world.size))
    computes_bfloat16 = world.device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    has_bfloat16 = all(world.all_gather_object(computes_bfloat16))
    target = _measure_target(world, options, layout)
    name = world.on_first(lambda: choose_model(model_options, target))
    model_options = replace(
        model_options, dtype=world.on_first(lambda: with_fastest_dtype(model_options, target).dtype)
    )
    files = _fetch_settings(world, name, model_options)
    family = world.together(lambda: open_family(files, model_options, has_bfloat16))
    world.together(lambda: placement.require_possible(family.blueprint, layout))
    world.together(lambda: family.blueprint.adapter)  # a wrong one is refused before the model is downloaded
    world.on_first(family.blueprint.untie_if_different)
    stage_group = group_of(world, layout.tp, model_options)
    dcp_group = group_of(world, layout.dcp, model_options)
    crew = Crew(world, model_options.speech_model)
    log.lap("Reading the config")
    count = max_num_seqs or 0
    return Setup(
        world, family, target, model_options, options, count, has_bfloat16, stage_group, dcp_group, crew, started
    )


def _measure_target(world: World, options: EngineOptions, layout: Layout) -> Target:
    options = world.together(lambda: options.of_rank(world.rank, world.size))
    memory = host_memory(running=world.ranks_on_host)
    if world.device.type == "cuda":
        target = card_target(lambda caps: world.all_gather_object(card_limit(world.device.index, caps)), options)
        hardware = world.on_first(lambda: local_hardware(world.device.index, options.interconnect))
        target = replace(target, hardware=hardware, host_bytes=min(world.all_gather_object(memory))[0])
    else:
        limit = host_limit(memory, world.ranks_on_host, options)
        limits, resident, memories = zip(*world.all_gather_object((limit, machine.settled_bytes(), memory)))
        target = host_target(limits, max(resident), min(memories), options)
    return replace(target, nodes=len(set(world.hosts))).with_layout(layout)


def _fetch_settings(world: World, name: str, options: ModelOptions) -> hub.ModelFiles:
    """Rank 0 fixes the commit, one rank on each node downloads it, and the others read that node's copy."""
    files = world.on_first(lambda: hub.fetch_settings(name, options))
    leads_node = world.place.local_rank == 0
    downloads = leads_node and world.rank > 0
    local_files = world.together(lambda: hub.fetch_settings(name, options, files) if downloads else files)
    copies = world.all_gather_object((world.host, local_files) if leads_node else None)
    # Nodes can share a host name, as containers do. A rank's own node is the nearest one before it.
    for host, node_files in filter(None, reversed(copies[: world.rank + 1])):
        if host == world.host:
            return node_files
    return files
