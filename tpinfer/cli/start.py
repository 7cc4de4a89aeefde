"""How every command that loads a model begins."""

from tpinfer import log
from tpinfer.cli.arguments import Arguments, RankOptions
from tpinfer.distributed.joining import join
from tpinfer.distributed.world import World
from tpinfer.engine.setup import Setup, set_up
from tpinfer.errors import InputError
from tpinfer.log import plural
from tpinfer.options import EngineOptions, ModelOptions, ParallelOptions
from tpinfer.place import current_place


def join_ranks(arguments: Arguments) -> World:
    gpus = RankOptions.pick(arguments.values).gpus
    place = current_place()
    advice = "Only the `tpinfer` script starts ranks."
    if gpus not in (None, place.local_size):
        raise InputError(f"--gpus {gpus} was given to {plural(place.local_size, 'rank')} on this node. {advice}")
    try:
        ParallelOptions.pick(arguments.values).layout(place.size)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    return join(ModelOptions.pick(arguments.values))


def set_up_job(arguments: Arguments, max_num_seqs: int = 1) -> Setup:
    values = arguments.values
    return set_up(ModelOptions.pick(values), EngineOptions.pick(values), ParallelOptions.pick(values), max_num_seqs)


def remark_on_idle_replicas(setup: Setup) -> None:
    if setup.layout.dp > 1:
        log.note(f"One conversation uses one of the {setup.layout.dp} replicas. They speed up batch and serve.")
