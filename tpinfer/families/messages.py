"""Conversations in the style of qwen-vl-utils, OpenAI or Transformers, checked and brought to one form."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qwen_vl_utils import extract_vision_info

from tpinfer.errors import InputError
from tpinfer.media.source import is_url, local_path
from tpinfer.options import MediaOptions, PartOptions

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
LOCATION_KEYS = ("image", "video", "image_url", "video_url", "url", "path")


@dataclass(frozen=True)
class MediaPart:
    location: Any
    options: PartOptions
    #: What the message calls it, "image" or "video". The content decides how it is read.
    kind: str = "image"


@dataclass(frozen=True)
class Turn:
    role: str
    #: None stands for the model's usual request for a description.
    parts: tuple[str | MediaPart | None, ...]
    extra: Mapping[str, Any]  # such as tool calls, which go to the template as they are


def single_turn(media: Sequence[Any], prompt: str | None, system: str | None, defaults: MediaOptions) -> list[Turn]:
    if not media and not (prompt or "").strip():
        raise InputError("Nothing to answer: give a video, a picture or a prompt.")
    options = PartOptions.pick(vars(defaults))
    user = Turn("user", (*(MediaPart(location, options) for location in media), prompt and _text(prompt)), {})
    return with_system([user], system)


def with_system(turns: list[Turn], system: str | None) -> list[Turn]:
    if system is not None and turns and turns[0].role == "system":
        raise InputError("--system was given, and the messages have a system message already.")
    return turns if system is None else [Turn("system", (_text(system),), {}), *turns]


def parse_messages(messages: Any, defaults: MediaOptions) -> list[Turn]:
    if isinstance(messages, str):
        return single_turn([], messages, None, defaults)
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('Messages must be a list such as [{"role": "user", "content": "Hello"}].')
    turns = []
    for number, message in enumerate(messages, 1):
        try:
            turns.append(_turn(message, PartOptions.pick(vars(defaults))))
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from None
    return turns


def to_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """The reverse of `parse_messages`, with absolute paths, so that it can be saved anywhere."""

    def as_part(part: str | MediaPart | None) -> dict[str, Any]:
        if not isinstance(part, MediaPart):
            return {"type": "text", "text": part}
        options = {key: value for key, value in vars(part.options).items() if value is not None}
        return {"type": part.kind, part.kind: _absolute(part.location), **options}

    def content(turn: Turn) -> Any:
        is_plain_text = len(turn.parts) == 1 and isinstance(turn.parts[0], str)
        return turn.parts[0] if is_plain_text else list(map(as_part, turn.parts))

    return [{"role": turn.role, "content": content(turn), **turn.extra} for turn in turns]


def _absolute(location: Any) -> Any:
    if isinstance(location, list | tuple):
        return list(map(_absolute, location))
    path = local_path(location)
    return os.path.abspath(path) if path else location


def media_parts(turns: Sequence[Turn]) -> list[MediaPart]:
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


def _turn(message: Any, defaults: PartOptions) -> Turn:
    if not isinstance(message, Mapping) or str(message.get("role")) not in ROLES:
        raise InputError(f"it needs a role, one of {', '.join(ROLES)}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple) or not content:
        raise InputError("its content must be text or a list of parts.")
    _check_tool_calls(message.get("tool_calls") or [])
    extra = {key: value for key, value in message.items() if key not in ("role", "content")}
    return Turn(ROLES[message["role"]], tuple(_part(part, defaults) for part in content), extra)


def _check_tool_calls(calls: Any) -> None:
    for call in calls if isinstance(calls, list | tuple) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not {"name", "arguments"} <= function.keys():
            raise InputError('its tool_calls must be a list, and each needs a "name" and "arguments".')


def _part(part: Any, defaults: PartOptions) -> str | MediaPart:
    if isinstance(part, str):
        return _text(part)
    if not isinstance(part, Mapping):
        raise InputError(f"{part!r:.40} is neither text nor a part with a type.")
    part = {key: value for key, value in part.items() if value is not None}
    if extract_vision_info([{"content": [part]}]) or part.get("type") in ("video_url", "input_image"):
        location = next((part[key] for key in LOCATION_KEYS if key in part), None)
        location = location.get("url") if isinstance(location, Mapping) else location
        if location is None:
            raise InputError(f"a part of type {part.get('type')} needs a path or URL.")
        is_video = "video" in str(part.get("type")) or "video" in part
        return MediaPart(location, defaults.updated(part), "video" if is_video else "image")
    if part.get("type", "text") not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise InputError(f"a part must be text, an image or a video, not {part!r:.60}.")
    return _text(part["text"])


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start + 1}.") from None
    return text


def relative_to(folder: Path, turns: Sequence[Turn]) -> list[Turn]:
    """Paths in a file are relative to that file."""

    def located(location: Any) -> Any:
        if isinstance(location, list | tuple):
            return [located(frame) for frame in location]
        is_path = isinstance(location, str) and location and not is_url(location)
        return str(folder / os.path.expanduser(location)) if is_path else location

    def moved(part: Any) -> Any:
        return replace(part, location=located(part.location)) if isinstance(part, MediaPart) else part

    return [replace(turn, parts=tuple(map(moved, turn.parts))) for turn in turns]
