"""Schemas, patterns and choices as llguidance's grammars. Checking one needs no tokenizer, so it comes first of all."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import GrammarFormat, LLMatcher, grammar_from

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.options.base import flag
from tpinfer.options.grammar_trial import try_grammar

#: Of a schema, a regex, the choices or the tools' parameters. `grammar_trial.py` has the limits on compiling them.
MOST_CHARACTERS = 4_000_000
#: One line, spaced as models write it. Free white space would let a model pad the answer for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: JSON Schema ignores keys that it does not know, so an object with none of these would allow anything.
SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "required"}


def from_json_schema(schema: Mapping[str, Any]) -> str:
    if schema and not schema.keys() & SCHEMA_KEYWORDS:
        raise InputError(
            f'--json-schema takes the schema itself, such as {{"type": "object", ...}}. '
            f"This has only the keys {', '.join(schema):.100}.",
            option="json_schema",
        )
    return _checked("json_schema", "json_schema", json.dumps(schema))


def from_regex(pattern: str) -> str:
    return _checked("regex", "regex", pattern)


def from_choices(choices: tuple[str, ...]) -> str:
    return _checked("choice", "choice", json.dumps(choices))


def from_functions(
    functions: Sequence[Mapping[str, Any]], tags: Sequence[str], parallel: bool, instead: Mapping[str, Any] | None
) -> str:
    """Calls whose arguments fit their functions' parameters, or else JSON that fits the schema `instead`.

    `tags` are what opens and closes a call, as Lark writes them.
    """
    calls = []
    for function in functions:
        head = f'\n{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise InputError(
                f"--tools: the parameters of {function['name']!r:.60} must be a JSON Schema.", option="tools"
            )
        calls.append(f"{json.dumps(head, ensure_ascii=False)} {_lark_json({**parameters, 'type': 'object'})}")
    start = 'call ("\\n" call)*' if parallel else "call"
    rules = [
        f"start: {start}" if instead is None else f"start: {start} | {_lark_json(instead)}",
        f"function: {' | '.join(calls)}",
    ]

    def with_tags(opening: str, closing: str) -> str:
        return "\n".join([*rules, f'call: {opening} function "}}\\n" {closing}'])

    _checked("tools", "lark", with_tags('"<"', '">"'))  # the trial has no tokenizer, and so none of its special tokens
    return grammar_from("lark", with_tags(*tags))


def _lark_json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': JSON_STYLE, **schema})}"


def _checked(option: str, kind: GrammarFormat, source: str) -> str:
    if len(source) > MOST_CHARACTERS:
        raise _refusal(option, f"it has {len(source):,} characters, and the limit is {MOST_CHARACTERS:,}")
    grammar, warnings = _tried(option, kind, source)
    for warning in warnings:
        log.note_once(f"{flag(option)}: {warning}")
    return grammar


@functools.lru_cache(maxsize=64)
def _tried(option: str, kind: GrammarFormat, source: str) -> tuple[str, list[str]]:
    try:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, defaults=JSON_STYLE)
        else:
            grammar = grammar_from(kind, source)
    except ValueError as error:
        raise _refusal(option, str(error)) from None
    verdict = try_grammar(grammar)
    if verdict.error:
        raise _refusal(option, verdict.error)
    return grammar, verdict.warnings


def _refusal(option: str, message: str) -> InputError:
    lines = message.splitlines()
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return InputError(f"{flag(option)} cannot be enforced: {cause.rstrip('.'):.300}.", option=option)
