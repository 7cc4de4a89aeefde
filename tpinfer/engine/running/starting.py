"""Brings a rank from its settings to a runner that is ready for its first batch."""

from tpinfer import log
from tpinfer.distributed.watchdog import JOIN_SECONDS
from tpinfer.engine.loading import choose_kernels, load_weights
from tpinfer.engine.request import Request
from tpinfer.engine.running.graphs import try_link_in_graph
from tpinfer.engine.running.pixels import PixelFeed
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.running.stock_runner import StockRunner
from tpinfer.engine.setup import Setup
from tpinfer.planner.job import context_limit


def start_decoding(setup: Setup, request: Request) -> PixelFeed | None:
    """Start on the request's first frames, if this rank is sure to encode them and already has their bytes."""
    encodes = setup.layout.dp == 1 and setup.position.stage == 0
    is_at_hand = setup.world.size == 1 or not request.sources_to_send
    if not (encodes and is_at_hand and request.prompt.visuals):
        return None
    return PixelFeed(setup.family.encoder, setup.stage_group, request.prompt, num_cached=0, first_rank=0)


def start_runner(setup: Setup) -> Runner:
    if setup.target.cuda and setup.layout.tp > 1 and not setup.options.enforce_eager:
        try_link_in_graph(setup.stage_group, setup.model_options.timeout or JOIN_SECONDS)
    model = load_weights(setup)
    log.lap("Loading the weights")
    runner_type = StockRunner if setup.blueprint.paging_obstacle else Runner
    runner = runner_type(setup, model, choose_kernels(setup))
    runner.rehearse()
    if setup.target.cuda and setup.max_num_seqs > 1:  # its pool may fill the card, so what is free is measured
        longest_context, _ = context_limit(setup.family, setup.options)
        runner.warm_up(min(setup.step_tokens, longest_context))
        staging_bytes = setup.blueprint.offloaded(setup.part, setup.target.offload_bytes or 0).staging_bytes
        setup.limit_to_free_memory(runner.weight_bytes + runner.cache.bytes + staging_bytes)
    return runner
