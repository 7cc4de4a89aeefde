"""Turns running out of memory into a message that says where, and what to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tpinfer.distributed.world import World
from tpinfer.errors import OutOfMemory


@contextmanager
def naming_out_of_memory(activity: str, flags: str, world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch has no class of its own for a failed allocation on the host.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        remedy = f"Lower {flags}, or use more ranks." if flags else "Use more ranks, or a smaller or quantised model."
        raise OutOfMemory(f"Out of memory on rank {world.rank} ({world.host}) in {activity}. {remedy}") from None
