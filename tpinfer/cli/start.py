"""How every command that loads a model begins."""

from tpinfer.cli.arguments import Arguments, RankOptions
from tpinfer.distributed.joining import join
from tpinfer.distributed.world import World
from tpinfer.errors import InputError
from tpinfer.log import plural
from tpinfer.options import ModelOptions
from tpinfer.place import current_place


def join_ranks(arguments: Arguments) -> World:
    asked, place = RankOptions.pick(arguments.values), current_place()
    advice = "Only the `tpinfer` script starts ranks."
    if asked.gpus not in (None, place.local_size):
        raise InputError(f"--gpus {asked.gpus} was given to {plural(place.local_size, 'rank')} on this node. {advice}")
    if (total := asked.tensor_parallel_size) not in (None, place.size):
        raise InputError(f"--tensor-parallel-size {total} was given to {plural(place.size, 'rank')}. {advice}")
    return join(ModelOptions.pick(arguments.values))
