"""Schemas, patterns and choices as llguidance's grammars. Checking one needs no tokenizer, so it comes first of all."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from tpinfer import log
from tpinfer.errors import InputError

#: One line, spaced as models write it. Free white space would let a model pad the answer for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: JSON Schema ignores keys that it does not know, so an object with none of these would allow anything.
SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "required"}


def from_json_schema(schema: Mapping[str, Any]) -> str:
    if schema and not schema.keys() & SCHEMA_KEYWORDS:
        raise InputError(
            f'--json-schema takes the schema itself, such as {{"type": "object", ...}}. '
            f"This has only the keys {', '.join(schema):.100}."
        )
    return _checked("--json-schema", json.dumps(schema))


def from_regex(pattern: str) -> str:
    return _checked("--regex", pattern)


def from_choices(choices: tuple[str, ...]) -> str:
    return _checked("--choice", json.dumps(choices))


@functools.lru_cache(maxsize=64)
def _checked(flag: str, source: str) -> str:
    try:
        if flag == "--json-schema":
            grammar = LLMatcher.grammar_from_json_schema(source, defaults=JSON_STYLE)
        else:
            grammar = grammar_from("regex" if flag == "--regex" else "choice", source)
        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        is_error, messages = True, [str(error)]
    if is_error:
        lines = messages[0].splitlines()
        cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
        raise InputError(f"{flag} cannot be enforced: {cause.rstrip('.'):.300}.")
    for warning in messages:
        log.note_once(f"{flag}: {warning}")
    return grammar
