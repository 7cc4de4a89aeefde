"""Finds the calls in an answer, in whichever form the model writes them, and gives them in OpenAI's."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import parse_response

from tpinfer.families.markers import Field, Markers
from tpinfer.options.schemas import types_of

Tools = Sequence[Mapping[str, Any]]
#: What reading a malformed call can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
#: A character that no call holds. Transformers' parser needs something that opens and closes a field.
EDGE = "\0"


def split_tool_calls(text: str, markers: Markers, tools: Tools, seed: object) -> tuple[str, list[dict[str, Any]]]:
    """Return the text without its calls, and the calls. One that is malformed or cut off stays in the text.

    Their ids follow from `seed`, so that every rank gives the same ones.
    """
    calls: list[dict[str, Any]] = []
    typed_tools = list(map(_with_plain_types, tools)) if markers.call_opening in text else []

    def take(block: re.Match[str]) -> str:
        functions = _functions_in(block, markers, typed_tools)
        for function in functions:
            digest = hashlib.sha256(repr((seed, len(calls), function)).encode()).hexdigest()
            calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
        return "" if functions else block[0]

    opening = re.escape(markers.call_opening)
    if not markers.call_closing:
        return re.sub(rf"{opening}(.*?)(?={opening}|\Z)", take, text, flags=re.DOTALL), calls
    # The pattern would search to the end from every opening that is never closed.
    before, closing, after = text.rpartition(markers.call_closing)
    return re.sub(
        f"{opening}(.*?){re.escape(markers.call_closing)}", take, before + closing, flags=re.DOTALL
    ) + after, calls


def _functions_in(block: re.Match[str], markers: Markers, tools: Tools) -> list[dict[str, str]]:
    """Return the name and arguments of each call in a block, or nothing if it is malformed."""
    inside = block[1]
    for call_format in markers.call_formats:
        match = re.fullmatch(call_format.pattern, inside, re.DOTALL)
        if match:
            function = {"name": match["name"], "arguments": "{content}"}
            transform = {"type": "function", "function": function}
            field = {**call_format.arguments, "open": f"{EDGE}(", "close": f"){EDGE}", "transform": transform}
            with suppress(*MALFORMED):
                return _parse(f"{EDGE}({match['arguments']}){EDGE}", field, tools)
    with suppress(*MALFORMED):
        found = json.loads(inside)
        return [_checked(function) for function in (found if isinstance(found, list) else [found])]
    if markers.declared_calls:
        with suppress(*MALFORMED):
            return _parse(block[0], markers.declared_calls, tools)
    return []


def _parse(text: str, field: Field, tools: Tools) -> list[dict[str, str]]:
    """Read calls with Transformers' parser, which gives values in tags the types that the tool declares."""
    is_list = bool(field.get("transform_each"))
    template = {"start_anchor": EDGE * 2, "fields": {"tool_calls": {**field, "repeats": not is_list}}}
    calls = parse_response(text, template, prefix="", tools=list(map(dict, tools)))["tool_calls"]
    return [_checked(call["function"]) for call in calls]


def _checked(function: Mapping[str, Any]) -> dict[str, str]:
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError("A call needs a name and an object of arguments.")
    return {"name": function["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}


def _with_plain_types(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Give each argument a `type`, which is all that the parser reads. It may be declared by a $ref or an enum."""
    function = tool["function"]
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    if not isinstance(properties, dict):
        properties = {}
    typed = {name: {"type": types_of(schema, parameters)} for name, schema in properties.items()}
    return {"type": "function", "function": {"name": function["name"], "parameters": {"properties": typed}}}
