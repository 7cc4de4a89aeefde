"""Schemas, patterns and choices as llguidance's grammars. Checking one needs no tokenizer, so it comes first of all."""

import functools
import json
from collections.abc import Mapping, Sequence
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
    return _checked("--json-schema", "json_schema", json.dumps(schema))


def from_regex(pattern: str) -> str:
    return _checked("--regex", "regex", pattern)


def from_choices(choices: tuple[str, ...]) -> str:
    return _checked("--choice", "choice", json.dumps(choices))


def from_functions(
    functions: Sequence[Mapping[str, Any]], tags: Sequence[str], parallel: bool, instead: Mapping[str, Any] | None
) -> str:
    """Calls whose arguments fit their functions' parameters, or else JSON that fits the schema `instead`.

    `tags` are what opens and closes a call, as Lark writes them.
    """
    opening, closing = tags
    calls = []
    for function in functions:
        head = f'\n{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise InputError(f"--tools: the parameters of {function['name']!r:.60} must be a JSON Schema.")
        calls.append(f"{json.dumps(head, ensure_ascii=False)} {_lark_json({**parameters, 'type': 'object'})}")
    start = 'call ("\\n" call)*' if parallel else "call"
    rules = [
        f"start: {start}" if instead is None else f"start: {start} | {_lark_json(instead)}",
        f'call: {opening} function "}}\\n" {closing}',
        f"function: {' | '.join(calls)}",
    ]
    return _checked("--tools", "lark", "\n".join(rules))


def _lark_json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': JSON_STYLE, **schema})}"


@functools.lru_cache(maxsize=64)
def _checked(flag: str, kind: Any, source: str) -> str:
    try:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, defaults=JSON_STYLE)
        else:
            grammar = grammar_from(kind, source)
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
