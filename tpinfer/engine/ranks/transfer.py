"""Sends media that only one rank has to others. It is for a thread of its own, so that steps go on meanwhile."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import IO

from tpinfer.distributed.channels import Channel
from tpinfer.errors import TpinferError
from tpinfer.media.source import Source, chunks


def send_sources(sources: list[Source], channels: Sequence[Channel]) -> None:
    """Returns once every receiver has them all."""
    failures = []
    for source in sources:
        try:
            with source.open() as file:
                for chunk in chunks(file):
                    _send_to_all(chunk, channels)
        except (OSError, TpinferError) as error:
            failures.append(f"{source.name} could not be read again: {error}")
        _send_to_all(b"", channels)
        failures += [channel.receive() for channel in channels]
    if failure := next(filter(None, failures), None):
        raise TpinferError(failure)


def receive_sources(sources: list[Source], channel: Channel) -> None:
    world = channel.world
    for source in sources:
        incoming, failure = iter(channel.receive, b""), None
        try:
            if source.spool is None:  # else a request that shares this source may be reading it
                source.spool = _spool(incoming)
        except OSError as error:
            failure = f"Rank {world.rank} on {world.host} could not keep {source.name} in TMPDIR: {error.strerror}."
        for _ in incoming:  # the rest is sent all the same
            pass
        channel.send(failure)


def _spool(content: Iterable[bytes]) -> IO[bytes]:
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    spool.writelines(content)
    spool.flush()
    return spool


def _send_to_all(chunk: bytes, channels: Sequence[Channel]) -> None:
    for channel in channels:
        channel.send(chunk)
