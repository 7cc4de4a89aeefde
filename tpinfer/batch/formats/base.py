"""What the readers of every format share."""

import functools
import re
from typing import Any

from tpinfer.errors import InputError

#: Its line or row, from 1, and its cells by column.
Record = tuple[int, dict[str, Any]]


class RecordError(InputError):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


@functools.lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Max tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())
