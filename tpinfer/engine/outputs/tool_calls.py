"""Finds the calls in an answer, in Qwen3-VL's JSON or Qwen3.5's XML, and gives them in OpenAI's form."""

import hashlib
import json
import re
from typing import Any

from transformers.utils.chat_parsing import parse_response

from tpinfer import log
from tpinfer.families.prompter import Prompter
from tpinfer.options import RequestOptions, grammars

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


def call_grammar(prompter: Prompter, options: RequestOptions) -> str | None:
    """Return the grammar of an answer that must be calls, or that must be either calls or JSON to a schema.

    The calls are in JSON for every model, since that is what a schema can be held to.
    """
    functions = options.required_functions()
    instead = None
    if functions and options.grammar():
        log.note_once("--tool-choice asks for a call, so the answer's schema, regex or choice has no effect.")
    elif options.offered_tools and options.json_schema is not None:
        functions = [tool["function"] for tool in options.offered_tools]
        instead = options.json_schema
    if not functions:
        return None
    added = prompter.tokenizer.get_added_vocab()
    # A special token would be left out of the text, so such a tag is spelt out.
    tags = [
        f"<[{added[tag]}]>" if tag in added and added[tag] not in prompter.special_tokens else json.dumps(tag)
        for tag in (OPENING, CLOSING)
    ]
    return grammars.from_functions(functions, tags, options.parallel_tool_calls != "off", instead)


def split_tool_calls(text: str, tools: list[dict[str, Any]], seed: object) -> tuple[str, list[dict[str, Any]]]:
    """Return the text without its calls, and the calls. One that is malformed or cut off stays in the text.

    Their ids follow from `seed`, so that every rank gives the same ones.
    """
    calls: list[dict[str, Any]] = []

    def take(block: re.Match[str]) -> str:
        function = _function(block[0], tools)
        if function is None:
            return block[0]
        digest = hashlib.sha256(repr((seed, len(calls), function)).encode()).hexdigest()
        calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
        return ""

    # The pattern would search to the end from every opening tag that is never closed.
    before, closing, after = text.rpartition(CLOSING)
    return BLOCK.sub(take, before + closing) + after, calls


def _function(block: str, tools: list[dict[str, Any]]) -> dict[str, str] | None:
    field = XML_CALL if WHOLE_XML_CALL.fullmatch(block) else JSON_CALL
    template = {"start_anchor": "\0", "fields": {"tool_calls": {**field, "repeats": True}}}
    try:
        [call] = parse_response(block, template, prefix="", tools=tools)["tool_calls"]
        name = call["function"]["name"]
        arguments = call["function"].get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
