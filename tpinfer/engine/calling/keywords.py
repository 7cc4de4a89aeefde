"""Errors are written for the command line. This names each flag in one by the keyword that Python takes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from tpinfer.errors import TpinferError
from tpinfer.options import CallOptions, ConcurrencyOptions, EngineOptions, ModelOptions, ParallelOptions, flag

GROUPS = (ModelOptions, EngineOptions, ParallelOptions, ConcurrencyOptions, CallOptions)
LAYOUT_ALIASES = {field.metadata["alias"]: field.name for field in fields(ParallelOptions)}
KEYWORDS = {flag(name): name for group in GROUPS for name in group.names()} | LAYOUT_ALIASES
#: A flag, and then its value if that is a number.
FLAG = re.compile(r"(?<!\S)(--?[a-z]+(?:-[a-z]+)*)(?: (\d[\d.]*))?(?![\w/])")


def with_keywords(error: TpinferError) -> TpinferError:
    def keyword(found: re.Match[str]) -> str:
        if found[1] not in KEYWORDS:
            return found[0]
        return f"{KEYWORDS[found[1]]}={found[2]}" if found[2] else KEYWORDS[found[1]]

    message = FLAG.sub(keyword, str(error))
    if message != str(error):
        error.args = (message,)
    return error


@contextmanager
def errors_with_keywords() -> Iterator[None]:
    try:
        yield
    except TpinferError as error:
        with_keywords(error)
        raise
