"""Keeps fetched content in temporary files that have no name, so that nothing is left behind however the job ends.

Small items share a file, since a process may have few open and a video from memory has an item for each frame. A file
goes when the last of its items does.
"""

import io
import itertools
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import IO, BinaryIO, NamedTuple

from tpinfer.log import MIB

#: An item up to this size goes into a shared file, which takes no more once it has reached the second.
SMALL_BYTES = 32 * MIB
SHARED_FILE_BYTES = 256 * MIB


class _File:
    def __init__(self, file: BinaryIO | None = None) -> None:
        self.file = file or tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)

    def write_at(self, start: int, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[os.pwrite(self.file.fileno(), rest, start + len(content) - len(rest)) :]


class Spooled(NamedTuple):
    file: _File
    #: Where the item starts in a shared file, or None if the file is its own.
    start: int | None
    size: int

    def open(self) -> BinaryIO:
        """Return a reader with a position of its own."""
        descriptor = self.file.file.fileno()
        if self.start is None:
            return open(f"/proc/self/fd/{descriptor}", "rb")
        return io.BytesIO(os.pread(descriptor, self.size, self.start))


_lock = threading.Lock()
_shared_files: "weakref.WeakSet[_File]" = weakref.WeakSet()


def spool(content: Iterable[bytes]) -> Spooled:
    chunks = iter(content)
    head = bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) > SMALL_BYTES:
            return _in_own_file(itertools.chain([bytes(head)], chunks))
    return _in_shared_file(bytes(head))


def adopt(file: IO[bytes]) -> Spooled:
    descriptor = os.dup(file.fileno())
    file.flush()
    return Spooled(_File(open(descriptor, "rb")), None, os.fstat(descriptor).st_size)


def _in_own_file(chunks: Iterable[bytes]) -> Spooled:
    file = _File()
    for chunk in chunks:
        file.write_at(file.size, chunk)
        file.size += len(chunk)
    return Spooled(file, None, file.size)


def _in_shared_file(content: bytes) -> Spooled:
    with _lock:
        file = next((file for file in _shared_files if file.size < SHARED_FILE_BYTES), None) or _File()
        _shared_files.add(file)
        start = file.size
        file.size += len(content)
    file.write_at(start, content)
    return Spooled(file, start, len(content))
