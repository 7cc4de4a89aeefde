"""How every command that loads a model begins."""

from tpinfer.cli.arguments import Arguments, GeneralOptions
from tpinfer.distributed.joining import join
from tpinfer.distributed.world import World
from tpinfer.errors import InputError
from tpinfer.log import plural
from tpinfer.options import ModelOptions
from tpinfer.place import current_place


def join_ranks(arguments: Arguments) -> World:
    gpus, size = GeneralOptions.pick(arguments.values).gpus, current_place().local_size
    if gpus not in (None, size):
        raise InputError(
            f"--gpus {gpus} was given to {plural(size, 'rank')} on this node. Only the `tpinfer` script starts ranks."
        )
    return join(ModelOptions.pick(arguments.values))
