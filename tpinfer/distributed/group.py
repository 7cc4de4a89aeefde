"""Ranks that make the same calls: agreeing on what could differ between them, and failing together."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from tpinfer import log
from tpinfer.distributed.communicator import Communicator
from tpinfer.errors import TpinferError, explained

if TYPE_CHECKING:
    from tpinfer.distributed.world import World

T = TypeVar("T")


class Group:
    """Consecutive ranks of the world, such as one pipeline stage's. Its own `rank` counts from its first."""

    def __init__(self, world: "World", ranks: range) -> None:
        self.world = world
        self.ranks = ranks
        self.device: torch.device = world.device
        self.rank = ranks.index(world.place.rank)
        self.size = len(ranks)
        self.name = f"{ranks.start} to {ranks.stop - 1}"
        self.communicator = Communicator(self.rank, self.size, self.launch)
        #: A gloo group for Python objects, so that they never wait behind GPU work.
        self.control_group: Any = None

    def disconnect(self) -> None:
        self.control_group = self.communicator.process_group = self.communicator.shared_memory = None

    @property
    def uses_gloo(self) -> bool:
        """For its tensors."""
        return self.size > 1 and self.device.type == "cpu" and self.communicator.shared_memory is None

    # Waiting, where the watchdog can see it

    def wait(self, collective: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that blocks on the group's other ranks."""
        return self.world.wait_for(self.name, self.ranks, collective, *args, **kwargs)

    def launch(self, collective: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """As `wait`, for a call on tensors, which on CUDA only joins the GPU's queue."""
        result = self.wait(collective, *args, **kwargs)
        if self.world.queue:
            self.world.queue.mark()
        return result

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For what takes as long as it takes, such as a download or a user's next question. It is not a stall."""
        watchdog = self.world.watchdog
        if watchdog:
            watchdog.patient += 1
        try:
            yield
        finally:
            if watchdog:
                watchdog.patient -= 1

    # Agreeing

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self.wait(dist.all_gather_object, values, value, group=self.control_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            self.wait(dist.broadcast_object_list, box, self.ranks.start, group=self.control_group)
        return box[0]

    def together(self, job: Callable[[], T]) -> T:
        """Run `job`, which uses no collective, on every rank. If it fails on any, every rank raises that error."""
        failure = None
        try:
            with self.patiently():
                result = job()
        except Exception as error:
            failure = error
        shared_error = self.first_error(failure)
        if shared_error:
            raise shared_error from failure
        return result

    def on_first(self, job: Callable[[], T]) -> T:
        """Run `job` on the first rank, and give every rank its result or its error."""
        result: Any = self.together(lambda: job() if self.rank == 0 else None)
        return self.broadcast_object(result)

    def first_error(self, failure: Exception | None) -> TpinferError | None:
        """Give every rank the failure of the first rank that has one."""
        errors = self.all_gather_object(self.sendable(failure) if failure else None)
        return next(filter(None, errors), None)

    def sendable(self, failure: Exception) -> TpinferError:
        """Return this rank's failure as an error for every rank to raise."""
        error = explained(failure)
        if error is not failure and log.verbose:
            traceback.print_exception(failure)
        where = f" (Seen by rank {self.world.rank} on {self.world.host}.)" if self.world.rank else ""
        shared = error.reworded(f"{error}{where}")
        shared.shared = True
        return shared
