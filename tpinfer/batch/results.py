"""Writes a results file: a line for each row, appended as it finishes, and safe to resume after any kind of death."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tpinfer import log
from tpinfer.errors import InputError, TpinferError


class Busy(InputError):
    pass


class ResultsFile:
    """Locked from opening to closing. The lock goes with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.resolve()
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.name}: --output must be a regular file.")
        with self._writing(InputError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self._locked(self.path)
            # The holder before us may have replaced the file between our opening and locking it.
            while not os.path.samestat(os.fstat(self.file.fileno()), self.path.stat()):
                self.file.close()
                self.file = self._locked(self.path)
        self.size = self.file.seek(0, os.SEEK_END)

    def close(self) -> None:
        self.file.close()

    def append(self, record: Mapping[str, Any]) -> None:
        # Half of a surrogate pair, from a file name that is not UTF-8, becomes its JSON escape.
        line = (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        self.require_untouched()
        with self._writing(TpinferError):
            try:
                unwritten = line
                while unwritten:
                    unwritten = unwritten[self.file.write(unwritten) :]
                os.fsync(self.file.fileno())  # a network file system reports a full disk only now
            except OSError:
                with suppress(OSError):
                    self.file.truncate(self.size)
                raise
        self.size += len(line)

    def require_untouched(self) -> None:
        """An editor saves a new file under the old name, and answers would then go to one that nobody can open."""
        with suppress(FileNotFoundError):
            found = os.stat(self.name)
            if os.path.samestat(found, os.fstat(self.file.fileno())) and found.st_size == self.size:
                return
        raise TpinferError(
            f"{self.name} was replaced, edited or removed while this job was writing it, so the job has stopped. "
            "Run the same command again, and the rows that are not in it will be answered."
        )

    def drop(self, numbers: np.ndarray) -> None:
        """These lines go, and the last gets its line end.

        It is written beside the file and then moved over it, so that a kill at any moment leaves one of them whole.
        """
        if not len(numbers) and os.pread(self.file.fileno(), 1, max(0, self.size - 1)) in (b"", b"\n"):
            return
        is_dropped = np.bincount(numbers.astype(np.int64)).astype(bool).tobytes()
        draft = self.path.with_name(f".{self.path.name}.new")
        with self._writing(TpinferError):
            draft.unlink(missing_ok=True)
            new = self._locked(draft)
            try:
                with (
                    open(self.file.fileno(), "rb", closefd=False) as reader,
                    open(new.fileno(), "ab", closefd=False) as writer,
                ):
                    reader.seek(0)
                    for number, line in enumerate(reader, 1):
                        if number >= len(is_dropped) or not is_dropped[number]:
                            writer.write(line.rstrip(b"\n") + b"\n")
                os.fsync(new.fileno())
                shutil.copymode(self.path, draft)
                self.require_untouched()
                draft.replace(self.path)
            except (OSError, TpinferError):
                new.close()
                draft.unlink()
                raise
        self.file.close()
        self.file = new
        self.size = new.seek(0, os.SEEK_END)

    def _locked(self, path: Path) -> BinaryIO:
        file = open(path, "a+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise Busy(f"{self.name}: another job is writing it. Use another --output, or --shard.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.note_once(f"{self.name}: this file system has no locks, so a second writer would go unnoticed.")
        return file

    @contextmanager
    def _writing(self, kind: type[TpinferError]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = (
                " The answers so far are intact: free some disk space and run the same command again." if full else ""
            )
            raise kind(f"{self.name} cannot be written: {error.strerror}.{advice}") from None
