"""Splitting one input between jobs, and the files that they write."""

import fcntl
import glob
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from tpinfer.batch.ledger import Ledger
from tpinfer.batch.results import Busy, ResultsFile
from tpinfer.errors import InputError
from tpinfer.locations import natural_order


def which_shard(given: str | None) -> tuple[int, int]:
    """This job's number from 0, and how many there are."""
    if given:
        index, count = map(int, given.split("/"))
        return index, count
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    task = int(os.environ["SLURM_ARRAY_TASK_ID"])
    first, step, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", usual))
        for name, usual in (("MIN", 0), ("STEP", 1), ("COUNT", 1))
    )
    tasks = range(first, first + count * step, step)
    if task not in tasks or int(os.environ.get("SLURM_ARRAY_TASK_MAX", tasks[-1])) != tasks[-1]:
        raise InputError(
            "This array's task ids are not evenly spaced, so they cannot number the shards. Give --shard I/N."
        )
    return tasks.index(task), count


def shard_path(output: str, index: int, count: int) -> Path:
    path = Path(output)
    return path if count == 1 else path.with_name(f"{path.stem}.{index}-of-{count}{path.suffix}")


def is_sibling(output: str, path: Path) -> bool:
    """Whether some shard of a job with this --output would write it."""
    own = Path(output)
    pattern = rf"{re.escape(own.stem)}(\.\d+-of-\d+)?{re.escape(own.suffix)}"
    return path.parent.resolve() == own.parent.resolve() and bool(re.fullmatch(pattern, path.name))


def siblings(output: str) -> list[Path]:
    """The files that are there, of any shard count."""
    folder = Path(output).parent
    found = folder.glob(f"{glob.escape(Path(output).stem)}*")
    return sorted((path for path in found if is_sibling(output, path) and path.is_file()), key=natural_order)


def read_ledger(output: str, own: Path | None = None) -> Ledger:
    """Beside shards, the plain name may be anything, such as a merge that the user has made."""
    paths = siblings(output)
    plain = Path(output)
    if not paths:
        raise InputError(f"{output}: no such file, and no shards of it.")
    return Ledger(paths, optional=plain if own != plain and paths != [plain] else None)


@contextmanager
def one_shard_at_a_time(output: str) -> Iterator[None]:
    """For opening or tidying the files, so that a shard never takes another's brief hold for a running job."""
    with ExitStack() as stack:
        with suppress(OSError):  # not every file system locks a folder
            if siblings(output) not in ([], [Path(output)]):
                folder = os.open(Path(output).parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def tidy(output: str) -> None:
    """Remove superseded lines. A file that a job still has is left to that job, which does this when it ends."""
    with one_shard_at_a_time(output), closing(read_ledger(output)) as ledger:
        superseded = ledger.entries[["file", "line"]][ledger.superseded()]
        for number in np.unique(superseded["file"]):
            with suppress(Busy), closing(ResultsFile(ledger.paths[number])) as results:
                if ledger.is_unchanged(number, results.file):
                    lines = superseded["line"][superseded["file"] == number]
                    results.drop(np.append(lines, ledger.void_lines[number]))
