"""Turns running out of memory into a message that says where, and what to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tpinfer.errors import DoesNotFit
from tpinfer.parallel.group import Group


@contextmanager
def stage(name: str, lower: str, group: Group) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch has no class of its own for a failed allocation on the host.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        remedy = f"Lower {lower}, or use more ranks." if lower else "Use more ranks, or a smaller or quantised model."
        raise DoesNotFit(f"Out of memory on rank {group.rank} ({group.host}) in {name}. {remedy}") from None
