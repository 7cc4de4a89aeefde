"""All the ranks of a job: agreeing on what could differ between them, and failing together."""

import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist

from tpinfer import log
from tpinfer.distributed import nccl
from tpinfer.distributed.communicator import Communicator
from tpinfer.distributed.device_queue import DeviceQueue
from tpinfer.distributed.watchdog import Watchdog
from tpinfer.errors import Stopped, TpinferError, explained
from tpinfer.place import Place

T = TypeVar("T")


class World:
    """One rank on its own, until `joining.join` connects it to the others. Every rank must make the same calls."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self.place, self.rank, self.size, self.device = place, place.rank, place.size, device
        self.host = socket.gethostname()
        self.ranks_on_host = 1
        cuda = device.type == "cuda"
        confined = cuda and place.local_size > 1 and torch.cuda.device_count() == 1
        self.links = nccl.Links(cuda, place.local_size == place.size, confined)
        #: The tensor-parallel ranks, which are all of them.
        self.tp = Communicator(self.rank, self.size, self.launch)
        self.queue: DeviceQueue | None = None
        self.watchdog: Watchdog | None = None
        #: A gloo group for Python objects, so that they never wait behind GPU work.
        self.control_group: Any = None
        self.owns_default_group = False
        #: A signal handler sets this, and the ranks stop together at their next step.
        self.stop_signal = 0
        #: Holders of CUDA graphs. NCCL waits for every graph that uses it to go before it shuts down.
        self.graphs: WeakSet[Any] = WeakSet()

    def close(self) -> None:
        with self.watchdog.closing() if self.watchdog else nullcontext():
            for graphs in self.graphs:
                graphs.clear()
            if self.owns_default_group and dist.is_initialized():
                dist.destroy_process_group()
        self.watchdog = self.queue = self.control_group = self.tp.shared_memory = None

    # Waiting, where the watchdog can see it

    def wait(self, collective: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that blocks on other ranks."""
        if (watchdog := self.watchdog) is None:
            return collective(*args, **kwargs)
        watchdog.collectives += 1
        watchdog.waiting = True
        try:
            return collective(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.links.cuda and torch.cuda.is_current_stream_capturing():
                raise
            watchdog.explain(error)
        finally:
            watchdog.waiting = False

    def launch(self, collective: Callable[..., T], *args: Any) -> T:
        """As `wait`, for a call on tensors, which on CUDA only joins the GPU's queue."""
        result = self.wait(collective, *args)
        if self.queue:
            self.queue.mark()
        return result

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For what takes as long as it takes, such as a download or a user's next question. It is not a stall."""
        if watchdog := self.watchdog:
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
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            self.wait(dist.broadcast_object_list, box, 0, group=self.control_group)
        return box[0]

    def together(self, job: Callable[[], T]) -> T:
        """Run `job`, which uses no collective, on every rank. If it fails on any, every rank raises that error."""
        failure = None
        try:
            with self.patiently():
                result = job()
        except Exception as error:
            failure = error
        self.raise_any(failure)
        return result

    def on_first(self, job: Callable[[], T]) -> T:
        """Run `job` on rank 0, and give every rank its result or its error."""
        result: Any = self.together(lambda: job() if self.rank == 0 else None)
        return self.broadcast_object(result)

    def raise_any(self, failure: Exception | None, heed_signals: bool = True) -> None:
        """Raise, on every rank, the signal that any has had or else the first rank's failure."""
        own = explained(failure) if failure else None
        if failure and own is not failure and log.verbose:
            traceback.print_exception(failure)
        reports = self.all_gather_object((self.stop_signal, own, self.host))
        if heed_signals and (number := max(signal for signal, _, _ in reports)):
            raise Stopped(number)
        for rank, (_, error, host) in enumerate(reports):
            if error:
                raise _shared(error, rank, host) from failure


def _shared(error: TpinferError, rank: int, host: str) -> TpinferError:
    shared = type(error)(f"{error} (Seen by rank {rank} on {host}.)" if rank else str(error))
    shared.shared = True
    return shared
