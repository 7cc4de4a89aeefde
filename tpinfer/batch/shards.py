"""Splitting one input between jobs."""

import os
from pathlib import Path

from tpinfer.errors import InputError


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
