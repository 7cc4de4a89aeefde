"""A conversation and its options as a chat request, and the server's stream as deltas."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from tpinfer import log
from tpinfer.engine.outputs.results import Answer, Delta, Result
from tpinfer.errors import InputError
from tpinfer.locations import local_path, subtitles_beside
from tpinfer.messages import MediaPart, Turn, media_parts, to_messages
from tpinfer.options import MediaOptions, RequestOptions, flag
from tpinfer.remote.connection import Connection

#: Options that a request has under another name. The rest of sampling and of the template keeps its own.
FIELD_NAMES = {
    "thinking_budget": "thinking_token_budget",
    "json_schema": "guided_json",
    "regex": "guided_regex",
    "choice": "guided_choice",
}
#: A server keeps these to itself.
REFUSED = ("chat_template", "parse_special_tokens")


def chat_body(
    connection: Connection, model: str | None, turns: Sequence[Turn], options: RequestOptions
) -> dict[str, Any]:
    """Return the request, once the server has the conversation's files."""
    given = {name: value for name, value in vars(options).items() if value is not None and value is not False}
    for name in given.keys() & REFUSED:
        raise InputError(f"{flag(name)} is set where the server is started, and not by a client.", option=name)
    body = {FIELD_NAMES.get(name, name): value for name, value in given.items() if name not in MediaOptions.names()}
    for name in body.keys() & {"skip_special_tokens", "parallel_tool_calls"}:
        body[name] = body[name] == "on"
    if "top_logprobs" in body:
        body["logprobs"] = True
    if "thinking" in body:
        body["chat_template_kwargs"] = {
            **body.get("chat_template_kwargs", {}),
            "enable_thinking": body.pop("thinking") == "on",
        }
    if body.get("tool_choice") not in (None, "auto", "none", "required"):
        body["tool_choice"] = {"type": "function", "function": {"name": body["tool_choice"]}}
    sent = [replace(turn, parts=tuple(_sent(connection, part) for part in turn.parts)) for turn in turns]
    return body | {"model": model, "messages": to_messages(sent), "stream": True, "return_result": True}


def _sent(connection: Connection, part: str | MediaPart | None) -> str | MediaPart | None:
    if not isinstance(part, MediaPart):
        return part
    subtitles = part.options.subtitles
    path = local_path(part.location)
    if subtitles == "auto" and path:
        subtitles = next(iter(subtitles_beside(path)), "auto")
    if subtitles and subtitles != "auto":
        part = replace(part, options=replace(part.options, subtitles=connection.reachable(subtitles)))
    return replace(part, location=connection.reachable(part.location))


def deltas(connection: Connection, body: dict[str, Any], turns: Sequence[Turn]) -> Iterator[Delta]:
    """The last has the result. After `Connection.stop`, that holds only the text so far."""
    text = ""
    for event in connection.events("/v1/chat/completions", body):
        for note in event.get("notes", ()):
            log.note_once(note)
        for choice in event.get("choices", ()):
            added = Delta(
                choice["delta"].get("content") or "", choice["delta"].get("reasoning") or "", sample=choice["index"]
            )
            text += "" if added.sample else added.text
            yield added
        if "result" in event:
            yield Delta(result=_result(event["result"], turns))
            return
    yield Delta(result=Result(text, None, "abort", 0, [], [], [], {}, []))


def _result(values: dict[str, Any], turns: Sequence[Turn]) -> Result:
    """The server knows a file by its last name alone. A newer server may send keys that this client lacks."""

    def known(kind: Any, given: dict[str, Any]) -> Any:
        return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})

    entries = iter(values["media"])
    entry = next(entries, None)
    for part in media_parts(turns):
        seen_pages = set()
        name = entry and entry["path"]
        while entry and entry["path"] == name and entry.get("page") not in seen_pages:
            seen_pages.add(entry.get("page"))
            if isinstance(part.location, str) and os.path.exists(local_path(part.location) or ""):
                entry["path"] = part.location
            entry = next(entries, None)
    samples = values["samples"] and [known(Answer, sample) for sample in values["samples"]]
    return known(Result, values | {"samples": samples})
