"""Finds the calls in an answer, in Qwen3-VL's JSON or Qwen3.5's XML, and gives them in OpenAI's form."""

import hashlib
import json
import re
from typing import Any

from transformers.utils.chat_parsing import parse_response

OPENING, CLOSING = "<tool_call>", "</tool_call>"
BLOCK = re.compile(f"{OPENING}.*?{CLOSING}", re.DOTALL)

#: Fields of a response template, for Transformers' parser. It gives XML's values the types that the tool declares.
JSON_CALL = {
    "open": OPENING,
    "close": CLOSING,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
XML_CALL = {
    "open_pattern": rf"{OPENING}\s*<function=(?P<name>[^<>\s]+)>",
    "close_pattern": rf"</function>\s*{CLOSING}",
    "content": "xml-inline",
    # One line end on each side belongs to the markup. Any other white space is the value's.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
WHOLE_XML_CALL = re.compile(
    rf"{OPENING}\s*<function=[^<>]+>\s*(?:<parameter=[^<>\n]+>(?:(?!<parameter=).)*?</parameter>\s*)*</function>\s*{CLOSING}",
    re.DOTALL,
)


def split_tool_calls(text: str, tools: list[dict[str, Any]], seed: object) -> tuple[str, list[dict[str, Any]]]:
    """The text without its calls, and the calls. One that is malformed or cut off stays in the text.

    Their ids follow from `seed`, so that every rank gives the same ones.
    """
    calls: list[dict[str, Any]] = []

    def take(block: re.Match[str]) -> str:
        if (function := _function(block[0], tools)) is None:
            return block[0]
        digest = hashlib.sha256(repr((seed, len(calls), function)).encode()).hexdigest()
        calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
        return ""

    return BLOCK.sub(take, text), calls


def _function(block: str, tools: list[dict[str, Any]]) -> dict[str, str] | None:
    field = XML_CALL if WHOLE_XML_CALL.fullmatch(block) else JSON_CALL
    template = {"start_anchor": "\0", "fields": {"tool_calls": {**field, "repeats": True}}}
    try:
        [call] = parse_response(block, template, prefix="", tools=tools)["tool_calls"]
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
