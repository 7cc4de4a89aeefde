"""Sends media that only rank 0 has to the other ranks, from a thread of its own.

gloo matches point-to-point messages apart from collectives, so these can share a group with the steps' agreements.
"""

import tempfile
from collections.abc import Iterable
from typing import IO, Any

import torch.distributed as dist

from tpinfer.distributed.world import World
from tpinfer.errors import TpinferError
from tpinfer.media.source import Source, chunks


def send_sources(sources: list[Source], world: World) -> None:
    """On rank 0. Returns once every rank has them all."""
    failures = []
    for source in sources:
        try:
            with source.open() as file:
                for chunk in chunks(file):
                    _send_to_all(chunk, world)
        except (OSError, TpinferError) as error:
            failures.append(f"{source.name} could not be read again: {error}")
        _send_to_all(b"", world)
        failures += [_receive(rank, world) for rank in range(1, world.size)]
    if failure := next(filter(None, failures), None):
        raise TpinferError(failure)


def receive_sources(sources: list[Source], world: World) -> None:
    """On the other ranks."""
    for source in sources:
        incoming, failure = iter(lambda: _receive(0, world), b""), None
        try:
            if source.spool is None:  # else a request that shares this source may be reading it
                source.spool = _spool(incoming)
        except OSError as error:
            failure = f"Rank {world.rank} on {world.host} could not keep {source.name} in TMPDIR: {error.strerror}."
        for _ in incoming:  # rank 0 sends the rest all the same
            pass
        dist.send_object_list([failure], 0, group=world.control_group)


def _spool(content: Iterable[bytes]) -> IO[bytes]:
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    spool.writelines(content)
    spool.flush()
    return spool


def _send_to_all(chunk: bytes, world: World) -> None:
    for rank in range(1, world.size):
        dist.send_object_list([chunk], rank, group=world.control_group)


def _receive(rank: int, world: World) -> Any:
    box = [None]
    dist.recv_object_list(box, rank, group=world.control_group)
    return box[0]
