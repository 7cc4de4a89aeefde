"""Chooses a request's replica: the one that has its prefix, or else the least busy. It uses no torch."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from tpinfer.engine.scheduling.page_pool import ROOT, block_hash

#: Prompts are compared in blocks of this many tokens.
BLOCK = 16
#: A request more on a replica is worth reading this much text again on another.
TOKENS_PER_REQUEST = 128


class _Prefix(NamedTuple):
    name: bytes
    num_tokens: int
    num_media_tokens: int


class Router:
    """It goes by what it has sent where, and does not ask what a replica has since evicted."""

    def __init__(self, num_replicas: int, crowded: int) -> None:
        """A replica with `crowded` requests gets no more while another has fewer, whatever its cache holds."""
        self.crowded = crowded
        self.num_unfinished = [0] * num_replicas
        #: For each replica, the names of its prefixes, least recently used first.
        self.prefixes: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(num_replicas)]

    def choose(self, cache_keys: np.ndarray, kv_capacity: int, replica: int | None = None) -> int:
        """Return the replica for a prompt with these cache keys, or `replica` if that is given, and note the choice."""
        prefixes = _prefixes(cache_keys)
        if replica is None:
            replica = max(range(len(self.prefixes)), key=lambda candidate: self._merit(candidate, prefixes))
        known = self.prefixes[replica]
        for prefix in reversed(prefixes):  # so that the end is forgotten first, as the cache does
            known[prefix.name] = None
            known.move_to_end(prefix.name)
        while len(known) * BLOCK > kv_capacity:
            known.popitem(last=False)
        self.num_unfinished[replica] += 1
        return replica

    def finish(self, replica: int) -> None:
        self.num_unfinished[replica] -= 1

    def _merit(self, replica: int, prefixes: list[_Prefix]) -> tuple[bool, int, int]:
        """Rate a replica for a prompt. Pictures and video cost far more than text, so they come first."""
        known = self.prefixes[replica]
        num_unfinished = self.num_unfinished[replica]
        found = next((prefix for prefix in reversed(prefixes) if prefix.name in known), _Prefix(ROOT, 0, 0))
        saved = found.num_tokens - num_unfinished * TOKENS_PER_REQUEST
        return num_unfinished < self.crowded, found.num_media_tokens, saved


def _prefixes(cache_keys: np.ndarray) -> list[_Prefix]:
    prefixes = []
    name = ROOT
    num_media = np.cumsum(cache_keys < 0)
    for stop in range(BLOCK, len(cache_keys) + 1, BLOCK):
        name = block_hash(name, cache_keys[stop - BLOCK : stop].tobytes())
        prefixes.append(_Prefix(name, stop, int(num_media[stop - 1])))
    return prefixes
