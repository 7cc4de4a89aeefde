"""All the ranks of a job, and what this process has once: its device, its watchdog and its signal."""

import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist

from tpinfer.distributed import nccl
from tpinfer.distributed.device_queue import DeviceQueue
from tpinfer.distributed.group import Group
from tpinfer.distributed.signals import Signals
from tpinfer.distributed.watchdog import Watchdog
from tpinfer.place import Place

T = TypeVar("T")


class World(Group):
    """One rank on its own, until `joining.join` connects it to the others."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self.place = place
        self.device = device
        super().__init__(self, range(place.size))
        self.host = socket.gethostname()
        #: Of every rank.
        self.hosts = [self.host]
        cuda = device.type == "cuda"
        confined = cuda and place.local_size > 1 and torch.cuda.device_count() == 1
        self.links = nccl.Links(cuda, place.local_size == place.size, confined)
        self.queue: DeviceQueue | None = None
        self.watchdog: Watchdog | None = None
        self.owns_default_group = False
        #: The groups that this rank is in, by their size.
        self.groups: dict[int, Group] = {self.size: self}
        self.next_tag = 1
        self.signals = Signals()
        #: Holders of CUDA graphs. NCCL waits for every graph that uses it to go before it shuts down.
        self.graphs: WeakSet[Any] = WeakSet()
        #: Connections whose threads are inside gloo, which must leave it before it shuts down.
        self.connections: list[Any] = []

    @property
    def ranks_on_host(self) -> int:
        return self.hosts.count(self.host)

    def take_tags(self, count: int) -> range:
        """For new channels. Every rank takes them in the same order."""
        self.next_tag += count
        return range(self.next_tag - count, self.next_tag)

    def close(self) -> None:
        with self.watchdog.closing() if self.watchdog else nullcontext():
            for connection in list(self.connections):
                connection.close()
            for graphs in self.graphs:
                graphs.clear()
            if self.owns_default_group and dist.is_initialized():
                dist.destroy_process_group()
        self.watchdog = self.queue = None
        for group in self.groups.values():
            group.disconnect()

    def wait_for(self, name: str, ranks: range, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that blocks on those ranks. Calls are counted by `name`, which shows a rank that is behind."""
        watchdog = self.watchdog
        if watchdog is None:
            return call(*args, **kwargs)
        watchdog.begin_wait(name, ranks)
        try:
            return call(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.links.cuda and torch.cuda.is_current_stream_capturing():
                raise
            watchdog.explain(error)
        finally:
            watchdog.waiting = False
