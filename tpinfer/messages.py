"""Conversations in the style of qwen-vl-utils, OpenAI or Transformers, checked and brought to one form."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tpinfer import cancellation, log
from tpinfer.errors import InputError
from tpinfer.locations import is_upload_id, local_path, located
from tpinfer.options import MediaOptions, PartOptions, suggestion

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
LOCATION_KEYS = ("image", "video", "image_url", "video_url", "url", "path")
MEDIA_TYPES = ("image", "video", "image_url", "video_url", "input_image")
TEXT_TYPES = ("text", "input_text", "output_text")
#: The type of a part that stands for the model's usual request for a description.
DESCRIBE = "describe"
#: Keys with which a message can list its media beside its content, and what they hold.
MESSAGE_MEDIA_KEYS = {"image": "image", "images": "image", "video": "video", "videos": "video"}


@dataclass(frozen=True)
class MediaPart:
    location: Any
    options: PartOptions
    #: What the message calls it, "image" or "video". The content decides how it is read.
    kind: str = "image"

    @property
    def subtitle_file(self) -> str | None:
        return None if self.options.subtitles == "auto" else self.options.subtitles


@dataclass(frozen=True)
class Turn:
    role: str
    #: None stands for the model's usual request for a description.
    parts: tuple[str | MediaPart | None, ...]
    extra: Mapping[str, Any]  # such as tool calls, which go to the template as they are


def single_turn(media: Sequence[Any], prompt: str | None, system: str | None, defaults: MediaOptions) -> list[Turn]:
    if not media and not (prompt or "").strip():
        raise InputError("Nothing to answer: give a video, a picture or a prompt.")
    options = _for_parts(defaults)
    user = Turn("user", (*(MediaPart(location, options) for location in media), prompt and _text(prompt)), {})
    return with_system([user], system)


def _for_parts(defaults: MediaOptions) -> PartOptions:
    return defaults if isinstance(defaults, PartOptions) else PartOptions.pick(vars(defaults))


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
    options = _for_parts(defaults)
    for number, message in enumerate(messages, 1):
        cancellation.check()
        try:
            turns.append(_turn(message, options))
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from None
    return turns


def parse_with_media(messages: Any, media: Sequence[Any], defaults: MediaOptions) -> list[Turn]:
    """Put `media` at the start of the user's last message. With no messages, the model is asked to describe them."""
    if not media:
        return parse_messages(messages, defaults)
    if messages is None or isinstance(messages, str):
        return single_turn(media, messages, None, defaults)
    turns = parse_messages(messages, defaults)
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last is None:
        raise InputError("media goes into the user's last message, and the conversation has none.", option="media")
    parts = [MediaPart(location, _for_parts(defaults)) for location in media]
    turns[last] = replace(turns[last], parts=(*parts, *turns[last].parts))
    return turns


def to_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """The reverse of `parse_messages`, with absolute paths, so that it can be saved anywhere."""

    def as_part(part: str | MediaPart | None) -> dict[str, Any]:
        if not isinstance(part, MediaPart):
            return {"type": "text", "text": part} if part is not None else {"type": DESCRIBE}
        options = {key: value for key, value in vars(part.options).items() if value is not None and value is not False}
        if part.subtitle_file:
            options["subtitles"] = _absolute(part.subtitle_file)
        return {"type": part.kind, part.kind: _absolute(part.location), **options}

    def content(turn: Turn) -> Any:
        is_plain_text = len(turn.parts) == 1 and isinstance(turn.parts[0], str)
        return turn.parts[0] if is_plain_text else list(map(as_part, turn.parts))

    return [{"role": turn.role, "content": content(turn), **turn.extra} for turn in turns]


def _absolute(location: Any) -> Any:
    if isinstance(location, list | tuple):
        return list(map(_absolute, location))
    path = None if is_upload_id(location) and not os.path.exists(location) else local_path(location)
    return os.path.abspath(path) if path else location


def media_parts(turns: Sequence[Turn]) -> list[MediaPart]:
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


def _turn(message: Any, defaults: PartOptions) -> Turn:
    if not isinstance(message, Mapping) or str(message.get("role")) not in ROLES:
        raise InputError(f"it needs a role, one of {', '.join(ROLES)}.")
    content = message.get("content")
    listed = _listed_media(message)
    is_empty = content is None or (isinstance(content, list) and not content)
    if is_empty and (listed or ROLES[message["role"]] in ("assistant", "tool")):
        content = message.get("refusal") or ""
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple) or not content:
        raise InputError("its content must be text or a list of parts.")
    parts = tuple(part for given in (*listed, *content) for part in _parts(given, defaults))
    used = ("role", "content", *(MESSAGE_MEDIA_KEYS if listed else ()))
    extra = {key: value for key, value in message.items() if key not in used}
    if extra.get("function_call"):  # OpenAI's older form of one call
        extra["tool_calls"] = [{"type": "function", "function": extra.pop("function_call")}]
    _check_tool_calls(extra.get("tool_calls") or [])
    return Turn(ROLES[message["role"]], parts, extra)


def _listed_media(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    parts = []
    for key, kind in MESSAGE_MEDIA_KEYS.items():
        value = message.get(key)
        if value is not None:
            is_several = isinstance(value, list | tuple) and key != "video"  # one video can be a list of frames
            parts += [{"type": kind, kind: location} for location in (value if is_several else [value])]
    return parts


def _check_tool_calls(calls: Any) -> None:
    for call in calls if isinstance(calls, list | tuple) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not {"name", "arguments"} <= function.keys():
            raise InputError('its tool_calls must be a list, and each needs a "name" and "arguments".')


def _parts(part: Any, defaults: PartOptions) -> list[str | MediaPart | None]:
    """One, unless it holds both media and text."""
    if isinstance(part, str):
        return [_text(part)]
    if not isinstance(part, Mapping):
        raise InputError(f"{part!r:.40} is neither text nor a part with a type.")
    part = {key: value for key, value in part.items() if value is not None}
    if part.get("type") == "refusal" and isinstance(part.get("refusal"), str):
        return [_text(part["refusal"])]
    if part.get("type") == DESCRIBE:
        return [None]
    if part.get("type") == "file":
        part = _from_file_part(part)
    is_media = part.get("type") in MEDIA_TYPES or any(key in part for key in MEDIA_TYPES[:4])
    is_text = isinstance(part.get("text"), str) and (is_media or part.get("type", "text") in TEXT_TYPES)
    if not is_text and (not is_media or "text" in part):
        raise InputError(f"a part must be text, an image or a video, not {part!r:.60}.")
    if not is_media:
        name_unused(part, ("type", "text"), "a text part")
        return [_text(part["text"])]
    return [_media_part(part, defaults), *([_text(part["text"])] if is_text else [])]


def _from_file_part(part: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's part for a document or an upload. As ever, the content decides how it is read."""
    file = part.get("file")
    location = (file.get("file_id") or file.get("file_data")) if isinstance(file, Mapping) else file
    if not location:
        raise InputError("a part of type file needs a file_id or file_data.")
    return {key: value for key, value in part.items() if key != "file"} | {"type": "image", "url": location}


def _media_part(part: Mapping[str, Any], defaults: PartOptions) -> MediaPart:
    keys = [key for key in LOCATION_KEYS if key in part]
    if len(keys) > 1:
        log.note_once(f"A part holds one picture or video, so its {keys[0]!r} is used and its {keys[1]!r} is not.")
    location = part[keys[0]] if keys else None
    if isinstance(location, Mapping):
        name_unused({key: value for key, value in location.items() if value != "auto"}, ("url",), keys[0])
        location = location.get("url")
    if location is None:
        raise InputError(f"a part of type {part.get('type')} needs a path or URL.")
    name_unused(part, ("type", "text", *LOCATION_KEYS, *PartOptions.names()), "a picture or video")
    is_video = "video" in str(part.get("type")) or keys[0].startswith("video")
    return MediaPart(location, defaults.updated(part), "video" if is_video else "image")


def name_unused(given: Mapping[Any, Any], known: Sequence[str], where: str) -> None:
    for key in given:
        if key not in known and not log.has_collected_enough():
            log.note_once(f"{key!r:.60} in {where} is not used.{suggestion(str(key), known)}")


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start + 1}.") from None
    return text


def relative_to(folder: Path, turns: Sequence[Turn]) -> list[Turn]:
    """Paths in a file are relative to that file."""

    def moved(part: Any) -> Any:
        if not isinstance(part, MediaPart):
            return part
        options = part.options.updated({"subtitles": located(folder, part.subtitle_file)})
        return replace(part, location=located(folder, part.location), options=options)

    return [replace(turn, parts=tuple(map(moved, turn.parts))) for turn in turns]
