"""All-reduce between CPU ranks on one host: microseconds, where gloo's sockets take hundreds of them."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tpinfer.errors import first_line
from tpinfer.kernels import native

MAILBOX_BYTES = 256 * 1024


class SharedMemory:
    def __init__(self, path: str, rank: int, ranks: int) -> None:
        self.kernel = native.library().all_reduce
        with open(path, "r+b") as file:
            file.truncate(_size(ranks))
            self.memory = mmap.mmap(file.fileno(), _size(ranks))
        self.fixed = (ctypes.addressof(ctypes.c_char.from_buffer(self.memory)), MAILBOX_BYTES, rank, ranks)

    def all_reduce(self, tensor: Tensor) -> None:
        native.call(self.kernel, *self.fixed, native.FORMATS[tensor.dtype], tensor.data_ptr(), tensor.numel())


def _size(ranks: int) -> int:
    return ranks * (128 + 2 * MAILBOX_BYTES)  # as all_reduce in native.c lays it out


def connect(rank: int, ranks: int, gather: Callable[[Any], list[Any]]) -> tuple[SharedMemory | None, str | None]:
    """Either every rank gets the memory, or every rank gets the reason why not."""
    # An anonymous file, reached through rank 0's descriptor, leaves nothing behind however the job ends.
    label = f"tpinfer-{os.urandom(8).hex()}"
    with open(os.memfd_create(label), "r+b") as file:
        label, path = gather((label, f"/proc/{os.getpid()}/fd/{file.fileno()}"))[0]
        try:
            # In another container, the same path is another process's file.
            if label not in os.readlink(path):
                raise OSError("the ranks do not see each other's processes")
            memory = SharedMemory(path, rank, ranks)
            cause = None
        except OSError as error:
            memory = None
            cause = first_line(error)
        cause = next(filter(None, gather(cause)), None)
    return (None, cause) if cause else (memory, None)
