"""How an option is declared, and what a group of them can do."""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from tpinfer.errors import InputError
from tpinfer.options.parsers import Parser, boolean

#: How alike two names must be for one to be offered in place of the other.
CLOSE = 0.8
LONGEST_NAME = 100
_SHORT = reprlib.Repr()
_SHORT.maxstring = 100


def option(parse: Parser, metavar: str, help: str, default: Any = None, alias: str | None = None) -> Any:
    """`alias` is a second flag for it.

    A metavar of FILE marks a path, which in a file is relative to that file. One that ends in "..." takes several
    words. JSON can also be given a key at a time, as in `--name.key value`.
    """
    metadata = {"parse": parse, "metavar": metavar, "help": help, "alias": alias}
    return dataclasses.field(default=default, metadata=metadata)


def switch(help: str) -> Any:
    return option(boolean, "", help, False)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    word = word[:LONGEST_NAME].lower()
    names = list(known)
    plain = [name for name in names if name == word] or [name for name in names if name.endswith(f"_{word}")]
    return "".join(f" Did you mean {match}?" for match in plain[:1] or get_close_matches(word, names, 1, CLOSE))


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                object.__setattr__(self, field.name, field.default if value is None else field.metadata["parse"](value))
            except InputError:  # from a file that the value names
                raise
            except ValueError as wanted:
                message = f"{flag(field.name)} takes {wanted}, not {_SHORT.repr(value)}."
                raise InputError(message, option=field.name) from None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        return cls().updated(values)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """As it would be after taking from `values` the keys that are its own and are set."""
        own = {key: values[key] for key in self.__dataclass_fields__ if values.get(key) is not None}
        return dataclasses.replace(self, **own) if own else self


def refuse_unknown(values: Mapping[str, Any], *groups: type[Options]) -> None:
    known = [field for group in groups for field in group.names()]
    for key in values:
        if key not in known:
            raise InputError(f"Unknown option {key!r}.{suggestion(key, known)}")
