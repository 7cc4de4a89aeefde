"""The results file: one line for each row, appended as it finishes, and safe to resume after any kind of death."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tpinfer import log
from tpinfer.batch.rows import Row
from tpinfer.errors import InputError, TpinferError
from tpinfer.media.source import local_path

FORMAT_VERSION = 1
LINE_START = b'{"id": '


class ResultsFile:
    """Locked from opening to closing. The lock goes with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.resolve()
        self.model: Mapping[str, Any] = {}
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.name}: --output must be a regular file.")
        with self._writing(InputError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self._locked(self.path)
            # The holder before us may have replaced the file between our opening and locking it.
            while not os.path.samestat(os.fstat(self.file.fileno()), self.path.stat()):
                self.file.close()
                self.file = self._locked(self.path)

    def close(self) -> None:
        self.file.close()

    def resume(self, rows: list[Row], model: Mapping[str, Any]) -> list[Row]:
        """The rows still to answer. Their old errors and a torn last line go, once the whole file has passed."""
        self.model = model
        by_id, answered, dropped, whole = {str(row.id): row for row in rows}, set(), set(), True
        for number, line in self._lines():
            whole = line.endswith(b"\n")
            record = self._parse(number, line)
            row = record and by_id.get(str(record["id"]))
            if record is None or (row and "error" in record):
                dropped.add(number)
            elif "error" not in record:
                self._check_same_job(number, record, row or None)
                answered.add(str(record["id"]))
        if dropped or not whole:
            self._rewrite(dropped)
        return [row for row in rows if str(row.id) not in answered]

    def append(self, row: Row, outcome: Mapping[str, Any]) -> None:
        made_from = {"settings": {**self.model, **row.settings}, "row": row.digest, "media_bytes": _sizes(row)}
        record = {"id": row.id, **outcome, "format_version": FORMAT_VERSION, "made_from": made_from}
        # Half of a surrogate pair, from a file name that is not UTF-8, becomes its JSON escape.
        data, end = (
            (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace"),
            self.file.seek(0, os.SEEK_END),
        )
        with self._writing(TpinferError):
            try:
                while data:
                    data = data[self.file.write(data) :]
                os.fsync(self.file.fileno())  # a network file system reports a full disk only now
            except OSError:
                with suppress(OSError):
                    self.file.truncate(end)
                raise

    def _locked(self, path: Path) -> BinaryIO:
        file = open(path, "a+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"{self.name}: another job is writing it. Use another --output, or --shard.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.note_once(f"{self.name}: this file system has no locks, so a second writer would go unnoticed.")
        return file

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with open(self.file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from enumerate(reader, 1)

    def _parse(self, number: int, line: bytes) -> dict[str, Any] | None:
        """None for a line that can go: a blank one, or the start of one that was being written."""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            begun = line.rstrip(b"\0")[: len(LINE_START)]  # a crash of the machine can leave zeros
            if not line.strip() or (not line.endswith(b"\n") and (number > 1 or LINE_START.startswith(begun))):
                return None
            record = None
        if not isinstance(record, dict) or not {"id", "format_version", "made_from"} <= record.keys():
            raise InputError(f"{self.name}, line {number}: not a line of tpinfer results. The file is left as it is.")
        if record["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{self.name}, line {number}: format version {record['format_version']} needs a newer tpinfer."
            )
        return record

    def _check_same_job(self, number: int, record: dict[str, Any], row: Row | None) -> None:
        made_from = record["made_from"]
        then, now = made_from["settings"], {**self.model, **(row.settings if row else {})}
        # A model is known by its content and not by its name, so that its folder can move.
        keys = sorted((then.keys() | now.keys() if row else now.keys()) - {"model", "weights"})
        if then["weights"] != now["weights"]:
            problem = f"another model, {then['model']} at {then['weights']}"
        elif changed := [
            f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in keys
            if then.get(key) != now.get(key)
        ]:
            problem = f"other settings ({'; '.join(changed)})"
        elif row and made_from["row"] != row.digest:
            problem = "a row whose prompt or media has since changed"
        elif row and any(
            None not in pair and pair[0] != pair[1] for pair in zip(made_from["media_bytes"], _sizes(row))
        ):
            problem = "a media file that has since changed"
        else:
            return
        raise InputError(
            f"{self.name}, line {number}: the answer to {record['id']!r} came from {problem}. "
            "Use another --output, or delete the lines that should be answered again."
        )

    def _rewrite(self, dropped: set[int]) -> None:
        """Beside the file and then over it, so that a kill at any moment leaves one or the other whole."""
        draft = self.path.with_name(f".{self.path.name}.new")
        with self._writing(TpinferError):
            draft.unlink(missing_ok=True)
            new = self._locked(draft)
            try:
                with open(new.fileno(), "ab", closefd=False) as writer:
                    writer.writelines(
                        line.rstrip(b"\n") + b"\n" for number, line in self._lines() if number not in dropped
                    )
                os.fsync(new.fileno())
                shutil.copymode(self.path, draft)
                draft.replace(self.path)
            except OSError:
                new.close()
                draft.unlink()
                raise
        self.file.close()
        self.file = new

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


def _sizes(row: Row) -> list[int | None]:
    return [os.path.getsize(path) if path and os.path.isfile(path) else None for path in map(local_path, row.locations)]
