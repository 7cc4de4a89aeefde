"""Loads each rank's share of the weights, and chooses the kernels that all of them can run."""

import torch
from transformers import PreTrainedModel

from tpinfer import kernels, log
from tpinfer.distributed.out_of_memory import naming_out_of_memory
from tpinfer.engine.setup import Setup
from tpinfer.model.load import load_shard
from tpinfer.model.weights import hub
from tpinfer.planner.offloading import why_nothing_is_offloaded

#: Norms and routers are always whole. More than this is worth saying.
UNSPLIT_SHARE = 0.02


def load_weights(setup: Setup) -> PreTrainedModel:
    """Load this rank's shard of the model, which `prepare_model` then joins to the others'."""
    world = setup.world
    blueprint = setup.blueprint
    world.together(lambda: None if world.place.local_rank else hub.fetch_weights(blueprint.files))
    if world.broadcast_object(world.together(blueprint.untie_if_different)):  # it took the download to show it
        setup.require_weights_fit()
    log.note(f"{setup.family.name} in {blueprint.dtype_name} on {setup.layout.described('rank')} ({world.device.type})")
    if setup.layout.pp > 1:
        log.note(f"Layers on each stage: {', '.join(str(len(layers)) for layers in setup.target.stages)}")
    for remark in filter(None, [setup.family.route_remark(), *blueprint.remarks()]):
        log.note_once(remark)
    if setup.layout.tp > 1 and (whole := blueprint.unsplit_share()) > UNSPLIT_SHARE:
        log.note_once(
            f"{whole:.0%} of the language weights are in layers that are not split, so every rank holds them."
        )

    on_host = blueprint.offloaded(setup.part, setup.target.offload_bytes or 0)
    if on_host.modules:
        layers = log.plural(len(on_host.modules), "layer")
        log.note(f"Rank 0 keeps the experts of {layers} in the host's memory, {log.size_text(on_host.bytes)}.")
    elif setup.options.cpu_offload_gb:
        why = why_nothing_is_offloaded(blueprint, setup.target, setup.options.cpu_offload_gb)
        log.note_once(f"--cpu-offload-gb moves nothing, since {why}.")

    def load() -> PreTrainedModel:
        with naming_out_of_memory("loading weights", "", world):
            model = load_shard(blueprint, setup.part, world.device, setup.target.offload_bytes or 0)
        if setup.target.cuda:
            torch.cuda.synchronize()
        return model

    return world.together(load)


def choose_kernels(setup: Setup) -> kernels.Kernels:
    world = setup.world
    chosen = kernels.Kernels()
    if setup.model_options.kernels != "torch":
        fastest, local_cause = world.together(lambda: kernels.select(world.device, setup.blueprint.dtype))
        cause = next(filter(None, world.all_gather_object(local_cause)), None)
        if cause:
            graphs = ", without CUDA graphs" if setup.target.cuda else ""
            log.note_once(f"Using the slower torch kernels{graphs}: {cause}.")
        else:
            chosen = fastest
    log.detail(f"Kernels: {chosen.name}; {log.plural(torch.get_num_threads(), 'thread')} a rank.")
    return chosen
