"""Limits on one request's text and media. They are far beyond any context, and are checked before the work."""

from collections.abc import Mapping
from typing import Any

from tpinfer.errors import ContextTooLong, InputError

MOST_CHARACTERS = 16_000_000
MOST_MEDIA_TOKENS = 2**22


def refuse_too_much_text(value: Any) -> None:
    """Count all the text in `value`, and in the lists and mappings inside it."""
    count = _count_characters(value)
    if count > MOST_CHARACTERS:
        raise ContextTooLong(f"The request has {count:,} characters of text, and the limit is {MOST_CHARACTERS:,}.")


def refuse_too_many_media_tokens(name: str, count: int) -> None:
    if count > MOST_MEDIA_TOKENS:
        raise InputError(
            f"{name}: the media would take {count:,} tokens, and the limit is {MOST_MEDIA_TOKENS:,}. "
            "Ask for fewer frames or a smaller size."
        )


def _count_characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return _count_characters(list(value.items()))
    return sum(map(_count_characters, value)) if isinstance(value, list | tuple) else 0
