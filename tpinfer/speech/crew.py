"""Shares utterances among the ranks. Each has a thread that waits for them, whatever else the rank is doing."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from tpinfer import log
from tpinfer.distributed.channels import Channel, Connection, has_left
from tpinfer.distributed.world import World
from tpinfer.errors import TpinferError, explained
from tpinfer.media.base import Line
from tpinfer.speech.whisper import Whisper, find_model, needed_bytes


class Order(NamedTuple):
    #: An utterance, or None when the model is no longer needed.
    sound: np.ndarray | None


class _Listener:
    """One rank's part. It loads the model for the first utterance."""

    def __init__(self, name: str | None, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.whisper: Whisper | None = None

    def answer(self, order: Order) -> list[Line] | TpinferError:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            if order.sound is not None:
                self.whisper = self.whisper or Whisper(find_model(self.name, self.device.type == "cuda"), self._place())
                return self.whisper.hear(order.sound)
            self.whisper = None
            gc.collect()
            return []
        except Exception as error:
            return explained(error)

    def _place(self) -> torch.device:
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            if torch.cuda.mem_get_info(self.device)[0] + unused < needed_bytes(self.name, True):
                log.note_once("The GPU has no room for the speech model, so it runs slowly on the CPU.")
                return torch.device("cpu")
        return self.device


class Crew:
    """Every rank makes one at the same point. Without a `name`, rank 0 works alone, and no thread is started."""

    def __init__(self, world: World, name: str | None) -> None:
        self.world = world
        self.name = name
        self.listener = _Listener(name, world.device)
        self.connections: dict[int, Connection] = {}
        if name and world.size > 1:
            [tag] = world.take_tags(1)
            if world.rank == 0:
                self.connections = {rank: Connection(Channel(world, rank, tag)) for rank in range(1, world.size)}
            else:
                self.connections = {0: Connection(Channel(world, 0, tag), self._answer_first_rank)}
        self.size = world.size if name else 1
        self.idle_ranks: SimpleQueue[int] = SimpleQueue()
        for rank in range(self.size):
            self.idle_ranks.put(rank)
        self.has_loaded = False
        self.num_users = 0
        self.lock = threading.Lock()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Keep the model loaded inside this block. `hear` must have returned before it ends."""
        with self.lock:
            self.num_users += 1
        try:
            yield
        finally:
            with self.lock:
                self.num_users -= 1
                if self.has_loaded and not self.num_users:
                    self.has_loaded = False
                    for rank in range(self.size):
                        self._ask(rank, Order(None))

    def hear(self, sound: np.ndarray) -> list[Line]:
        """Have the next idle rank transcribe an utterance. Any thread of rank 0 may call this."""
        self.has_loaded = True
        rank = self.idle_ranks.get()
        try:
            answer = self._ask(rank, Order(sound))
        finally:
            self.idle_ranks.put(rank)
        if isinstance(answer, TpinferError):
            raise answer
        log.detail(f"Rank {rank} has transcribed {log.plural(len(answer), 'line')}.")
        return answer

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()

    def _ask(self, rank: int, order: Order) -> list[Line] | TpinferError:
        if rank == 0:
            return self.listener.answer(order)
        connection = self.connections[rank]
        connection.send(order)
        answer = connection.arrived.get()
        if answer is None:
            connection.arrived.put(None)  # for whoever asks next
            return has_left(rank)
        return answer

    def _answer_first_rank(self, order: Order | None) -> None:
        if order:
            self.connections[0].send(self.listener.answer(order))
