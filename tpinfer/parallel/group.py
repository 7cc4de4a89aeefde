"""The ranks of a job: joining them, their collectives, and agreeing on what could differ between them."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from tpinfer import log
from tpinfer.errors import InputError, Stopped, TpinferError
from tpinfer.kernels import native
from tpinfer.log import MIB
from tpinfer.options import ModelOptions
from tpinfer.parallel import machine, nccl, shared_memory
from tpinfer.parallel.device_queue import DeviceQueue
from tpinfer.parallel.watchdog import JOIN_SECONDS, STALL_SECONDS, Peer, Watchdog, deadline
from tpinfer.place import Place, current_place, meeting_point

T = TypeVar("T")

#: torch's own timeout blames the rank that waits and cannot tell a download from a stall, so the watchdog decides.
NEVER = timedelta(days=7)
#: NCCL sends a small message by another protocol than a large one, and a broken link can pass the first.
TRIAL_BYTES = (4, 32 * MIB)


class Group:
    """One rank on its own, until `connect` joins it to the others. Every rank must make the same calls."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self.place, self.rank, self.size, self.device = place, place.rank, place.size, device
        self.host = socket.gethostname()
        self.ranks_on_host = 1
        cuda = device.type == "cuda"
        confined = cuda and place.local_size > 1 and torch.cuda.device_count() == 1
        self.links = nccl.Links(cuda, place.local_size == place.size, confined)
        self.queue: DeviceQueue | None = None
        self.watchdog: Watchdog | None = None
        self.memory: shared_memory.SharedMemory | None = None
        self.control: Any = None  # gloo, for Python objects, so that they never wait behind GPU work
        self.owns_default_group = False
        #: A signal handler sets this, and the ranks stop together at their next step.
        self.stop_signal = 0
        #: Holders of CUDA graphs. NCCL waits for every graph that uses it to go before it shuts down.
        self.graphs: WeakSet[Any] = WeakSet()

    def connect(self, timeout: float | None, use_shared_memory: bool) -> None:
        store = self._meet(timeout or JOIN_SECONDS) if self.size > 1 else None
        cpus = os.sched_getaffinity(0)
        space = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        peers, all_cpus = zip(*self.gather((Peer(self.host, os.getpid(), space), cpus)))
        neighbours = [own for peer, own in zip(peers, all_cpus) if peer.host == self.host]
        self.ranks_on_host = len(neighbours)
        if self.size == 1:
            return
        if not machine.thread_count_is_users():
            torch.set_num_threads(machine.core_share(cpus, neighbours))
        self.queue = DeviceQueue(self.device) if self.links.cuda else None
        self.watchdog = Watchdog(store, self.rank, peers, timeout or STALL_SECONDS, self.links, self.queue)
        if self.device.type == "cpu" and self.ranks_on_host == self.size and use_shared_memory:
            if not all(self.gather(self.together(native.builds))):
                return  # the note about slower kernels gives the cause
            self.memory, cause = shared_memory.connect(self.rank, self.size, self.gather)
            if cause:
                log.note(f"The ranks exchange sums over sockets, which is slower than shared memory: {cause}.")

    def _meet(self, seconds: float) -> Any:
        """Form the process group and prove it with a first collective, before any weights load."""
        where, store = "the script's own process group", None

        def complaint() -> str:
            what = "nothing answered, or not every rank arrived"
            advice = f"Check MASTER_ADDR, MASTER_PORT and that every node has started. {nccl.NETWORK_ADVICE}"
            with suppress(RuntimeError):
                if store:
                    absent = [str(rank) for rank in range(self.size) if not store.check([f"here{rank}"])]
                    what = f"rank {', '.join(absent)} never joined" if absent else "the first collective hung"
                    if self.links.cuda and not absent:
                        advice = self.links.diagnosis(nccl.last_warning())
            return f"The {self.size} ranks did not meet at {where} within {seconds:g} s: {what}. {advice}"

        with deadline(seconds + min(self.rank, 1), complaint):
            try:
                if dist.is_initialized():
                    base = dist.distributed_c10d._get_default_store()
                else:
                    host, port = meeting_point()
                    where = f"{host}:{port}"
                    hosts_it = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
                    base = dist.TCPStore(
                        host, port, self.size, hosts_it, NEVER, wait_for_workers=False, multi_tenant=True
                    )
                prefix = f"tpinfer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
                store = dist.PrefixStore(prefix, base.clone())  # a connection of its own, never blocked by torch's
                store.set(f"here{self.rank}", "")
                if not dist.is_initialized():
                    self._start_default_group(dist.PrefixStore(f"{prefix}/torch", base))
                self.control = dist.new_group(backend="gloo", timeout=NEVER)
                self._check_devices()
                for size in TRIAL_BYTES if self.links.cuda else TRIAL_BYTES[:1]:
                    self.all_reduce(torch.ones(size // 4, device=self.device))[-1].item()
            except RuntimeError as error:
                cause = self.links.diagnosis(nccl.last_warning(), error)
                raise TpinferError(f"The ranks could not meet at {where}: {cause}") from None
        return store

    def _start_default_group(self, store: Any) -> None:
        if self.links.cuda:
            nccl.keep_warnings()
        backend = "nccl" if self.links.cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=NEVER)
        self.owns_default_group = True

    def _check_devices(self) -> None:
        cards = self.gather(
            str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        )
        if any(cards) and (None in cards or len(set(cards)) < self.size):
            error = InputError(
                f"{self.size} ranks need a GPU each, and they have {len(set(cards) - {None})} between them."
            )
            error.shared = True
            raise error

    def close(self) -> None:
        with self.watchdog.closing() if self.watchdog else nullcontext():
            for graphs in self.graphs:
                graphs.clear()
            if self.owns_default_group and dist.is_initialized():
                dist.destroy_process_group()
        self.watchdog = self.queue = self.memory = self.control = None

    def wait(self, collective: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that blocks on other ranks, where the watchdog can see it."""
        if (watchdog := self.watchdog) is None:
            return collective(*args, **kwargs)
        watchdog.collectives += 1
        watchdog.waiting = True
        try:
            return collective(*args, **kwargs)
        except RuntimeError as error:
            if self.device.type == "cuda" and (
                isinstance(error, torch.OutOfMemoryError) or torch.cuda.is_current_stream_capturing()
            ):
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
        """Work that takes as long as it takes, such as a download: the others' wait for it is not a stall."""
        if watchdog := self.watchdog:
            watchdog.patient += 1
        try:
            yield
        finally:
            if watchdog:
                watchdog.patient -= 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place if `tensor` is contiguous."""
        if self.size > 1:
            tensor = tensor.contiguous()
            self.launch(
                self.memory.all_reduce if self.memory and tensor.dtype in native.FORMATS else dist.all_reduce, tensor
            )
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            self.launch(dist.broadcast, tensor, source)
        return tensor

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self.wait(dist.all_gather_object, values, value, group=self.control)
        return values

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            self.wait(dist.broadcast_object_list, box, 0, group=self.control)
        return box[0]

    def together(self, job: Callable[[], T]) -> T:
        """Run `job`, which uses no collective, on every rank. If it fails on any, every rank raises that error."""
        failure = None
        try:
            with self.patiently():
                result = job()
        except TpinferError as error:
            failure = error
        self.raise_any(failure)
        return result

    def on_first(self, job: Callable[[], T]) -> T:
        """Run `job` on rank 0, and give every rank its result or its error."""
        result: Any = self.together(lambda: job() if self.rank == 0 else None)
        return self.share(result)

    def raise_any(self, failure: TpinferError | None) -> None:
        """Raise, on every rank, the signal that any has had or else the first rank's failure."""
        signals, failures = zip(*self.gather((self.stop_signal, failure and (type(failure), failure.args, self.host))))
        if any(signals):
            raise Stopped(max(signals))
        for rank, failed in enumerate(failures):
            if failed:
                kind, args, host = failed
                error = kind(f"{args[0]} (Seen by rank {rank} on {host}.)") if rank else kind(*args)
                error.shared = True
                raise error


_joined: Group | None = None


def join(options: ModelOptions) -> Group:
    """The job's group, formed on first use and torn down at exit. A group that the script made itself is adopted."""
    global _joined
    if _joined is None:
        place = current_place()
        if dist.is_initialized() and place.size == 1:  # started by the script itself, with no launcher's variables
            card = torch.cuda.current_device() if machine.gpu_count(options.device) else 0
            place = Place(dist.get_rank(), dist.get_world_size(), card)
            log.silent = place.rank > 0
        device = machine.choose_device(place, options.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # before any other CUDA call, or every rank leaves a context on GPU 0
        _joined = Group(place, device)
        atexit.register(leave)
        _joined.connect(options.timeout, use_shared_memory=options.kernels == "auto")
    elif options.device not in ("auto", _joined.device.type):
        raise InputError(f"This process already runs on {_joined.device.type}, and cannot change to {options.device}.")
    elif options.timeout and _joined.watchdog:
        _joined.watchdog.timeout = options.timeout
    return _joined


def joined() -> Group | None:
    return _joined


def leave() -> None:
    global _joined
    if _joined is not None:
        _joined.close()
        _joined = None
