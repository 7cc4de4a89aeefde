"""This rank's device, its share of the cores, and its memory."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tpinfer.distributed import driver
from tpinfer.errors import InputError
from tpinfer.log import plural
from tpinfer.place import Place, under_srun

PR_SET_TIMERSLACK = 29


def gpu_count(wanted: str) -> int:
    """The GPUs to use. Counting them creates no CUDA context."""
    count = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cuda" and not count:
        raise InputError("--device cuda was given, and torch sees no GPU.")
    return count


def choose_device(place: Place, wanted: str) -> torch.device:
    gpus = gpu_count(wanted)
    if not gpus:
        return torch.device("cpu")
    driver.require_match()
    # With srun's --gpus-per-task=1 or torchrun's --virtual-local-rank, every rank sees its own card as the only one.
    is_virtual = os.environ.get("LOCAL_RANK") == "0" and "TORCHELASTIC_RUN_ID" in os.environ and _was_given_one_card()
    if gpus == 1 and (is_virtual or (under_srun() and "RANK" not in os.environ)):
        return torch.device("cuda", 0)
    check_enough_gpus(place.local_size, gpus)
    return torch.device("cuda", place.local_rank)


def _was_given_one_card() -> bool:
    """By the launcher, and not by the user."""
    with suppress(psutil.Error):
        return psutil.Process(os.getppid()).environ().get("CUDA_VISIBLE_DEVICES") != os.environ.get(
            "CUDA_VISIBLE_DEVICES"
        )
    return False


def check_enough_gpus(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise InputError(
            f"{ranks} ranks need a GPU each, and this node has {plural(gpus, 'GPU')}. Start at most {gpus}."
        )


def thread_count_is_users() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 when the user has not, which shows in the environment that it began with."""
    value = os.environ.get("OMP_NUM_THREADS")
    if value == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    return value is not None or "MKL_NUM_THREADS" in os.environ


def core_share(own: set[int], neighbours: list[set[int]]) -> int:
    """`neighbours` holds the CPUs of every rank on the host. Second hardware threads add no bandwidth or arithmetic."""
    per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    return max(1, len(own) // max(1, per_core) // sum(bool(own & other) for other in neighbours))


@contextmanager
def timer_slack(seconds: float) -> Iterator[None]:
    """Threads that start inside the block may wake this late from a timeout. An event still wakes them at once."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(int(seconds * 1e9)))
    try:
        yield
    finally:
        prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(0))  # this thread's default


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within the limit of the container or SLURM job if there is one."""
    memory = psutil.virtual_memory()
    free = memory.available
    total = memory.total
    with suppress(OSError):
        own = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no limit reads "max"
                limit = int((folder / "memory.max").read_text())
                used = int((folder / "memory.stat").read_text().split()[1])  # anonymous pages; the rest is cache
                free = min(free, limit - used)
                total = min(total, limit)
    return free, total


def return_free_memory() -> None:
    """glibc keeps what has been freed, where it still counts against the process."""
    ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def settled_bytes() -> int:
    """What this process holds, less what is only waiting to be reused."""
    return_free_memory()
    return resident_bytes()


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # Not getrusage, whose figure starts at what the parent process held.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
