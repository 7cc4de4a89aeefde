"""A batch's rows, all checked before any model loads."""

import glob
import hashlib
import json
import mimetypes
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpinfer import log
from tpinfer.batch.tables import SETTINGS, LineError, read_records
from tpinfer.errors import InputError
from tpinfer.families.messages import (
    MediaPart,
    Turn,
    media_parts,
    parse_messages,
    relative_to,
    single_turn,
    with_system,
)
from tpinfer.media.frames import natural_order
from tpinfer.options import RequestOptions, suggestion
from tpinfer.text import read_text

KEYS = ("id", "prompt", "media", "messages", "system", *SETTINGS)
#: The envelope of an OpenAI batch line. The job's --model answers, whatever model the line names.
OPENAI_KEYS = ("custom_id", "method", "url", "body", "model")


@dataclass(frozen=True)
class Defaults:
    prompt: str | None
    system: str | None
    options: RequestOptions


@dataclass(frozen=True, slots=True)
class Row:
    id: str | int
    turns: list[Turn]
    options: RequestOptions
    #: Of the conversation as it was written, so that moving the folder does not change it.
    digest: str

    @property
    def locations(self) -> list[str]:
        return [str(part.location) for part in media_parts(self.turns)]

    @property
    def settings(self) -> dict[str, Any]:
        """As they come back from JSON. What a file gave is known by its digest, so that lines stay short."""
        values = json.loads(json.dumps(_set_values(self.options)))
        return values | {name: _short_hash(values[name]) for name in RequestOptions.file_names() if name in values}


def read_rows(inputs: Sequence[str], defaults: Defaults) -> list[Row]:
    if not inputs:
        raise InputError("batch needs an INPUT: a JSONL or CSV file, a folder, or a glob.")
    if len(inputs) == 1 and os.path.exists(inputs[0]) and _is_table(inputs[0]):
        rows = _table_rows(Path(inputs[0]), defaults)
    else:
        rows = [_row({"id": name, "media": name}, folder, defaults) for folder, name in dict.fromkeys(_files(inputs))]
    if not rows:
        raise InputError(f"{inputs[0]}: there is nothing in it to answer.")
    return rows


def _is_table(name: str) -> bool:
    if os.path.isfile(name) and _is_media(name) is None:
        with open(name, "rb") as file:
            return b"\0" not in file.read(1024)
    return not os.path.isdir(name) and not _is_media(name)


def _is_media(name: str) -> bool | None:
    """None if the name does not say."""
    kind = mimetypes.guess_type(name)[0]
    if name.lower().endswith((".jsonl", ".log", ".out", ".md", ".db", ".srt", ".ini")):
        return False
    return (
        None if kind is None or name.lower().endswith((".ts", ".3gp", ".mts")) else kind.startswith(("image", "video"))
    )


def _files(inputs: Sequence[str]) -> Iterator[tuple[Path, str]]:
    """Each file's folder, and its path within it, which is its id."""
    for given in inputs:
        if os.path.isfile(given):
            yield Path(), given
            continue
        folder = Path(given) if os.path.isdir(given) and len(inputs) == 1 else Path()
        pattern = given if not os.path.isdir(given) else "**" if len(inputs) == 1 else f"{glob.escape(given)}/**"
        names = [name for name in glob.glob(pattern, root_dir=folder, recursive=True) if (folder / name).is_file()]
        if not names and not os.path.isdir(given):
            raise InputError(f"{given}: no such file, and no file matches it.")
        kept = [name for name in names if _is_media(name) is not False]
        if len(kept) < len(names):
            log.note(f"{given}: left out {log.plural(len(names) - len(kept), 'file')} of text or other data.")
        yield from ((folder, name) for name in sorted(kept, key=lambda name: natural_order(Path(name))))


def _table_rows(path: Path, defaults: Defaults) -> list[Row]:
    text, rows, lines, unused = read_text(path), [], dict[str, int](), dict[str, None]()
    try:
        for line, record in read_records(text) if text.strip() else ():
            try:
                record = _from_openai(record)
                rows.append(row := _row(record, path.parent, defaults))
            except InputError as error:
                raise LineError(line, str(error).removeprefix("--")) from None
            if (first := lines.setdefault(str(row.id), line)) != line:
                raise LineError(line, f"the id {row.id!r} is repeated from line {first}.")
            for key in record.keys() - {*KEYS, *OPENAI_KEYS} - unused.keys():
                if key in ("image", "video", "images", "videos"):
                    raise LineError(line, f"{key!r} is not read. Pictures and videos go under 'media'.")
                unused[key] = None
    except LineError as error:
        raise InputError(f"{path}, {error}") from None
    for key in unused:
        log.note(f"{path}: {key!r} is not used.{suggestion(key, list(KEYS))}")
    return rows


def _from_openai(record: dict[str, Any]) -> dict[str, Any]:
    if "body" not in record and "custom_id" not in record:
        return record
    body = record.get("body")
    if not isinstance(body, dict) or "messages" not in body:
        raise InputError("an OpenAI batch line needs a body with messages.")
    renamed = {("max_tokens" if key == "max_completion_tokens" else key): value for key, value in body.items()}
    return renamed | {"id": record.get("custom_id")}


def _row(record: Mapping[str, Any], folder: Path, defaults: Defaults) -> Row:
    name, media = record.get("id"), record.get("media") or []
    if not isinstance(name, str | int) or isinstance(name, bool) or not str(name).strip():
        raise InputError("it needs an id, as text or a whole number.")
    prompt, system = (
        default if record.get(key) in (None, "") else record[key]
        for key, default in (("prompt", defaults.prompt), ("system", defaults.system))
    )
    media = [media] if isinstance(media, str) else media
    if not isinstance(media, list) or not all(isinstance(text, str) for text in (prompt or "", system or "", *media)):
        raise InputError("prompt and system must be text, and media a path or a list of paths.")
    options = defaults.options
    if record.keys() & SETTINGS:  # otherwise all rows share the one object
        options = options.updated_from_file(record, folder)
    if record.get("messages") is None:
        turns = single_turn(media, prompt, system, options)
    elif media or record.get("prompt"):
        raise InputError("messages is the whole conversation, so it goes without prompt and media.")
    else:
        turns = parse_messages(record["messages"], options)
        turns = turns if turns[0].role == "system" and not record.get("system") else with_system(turns, system)
    return Row(name, relative_to(folder, turns), options, _digest(turns))


def _digest(turns: Sequence[Turn]) -> str:
    """Results files keep this, so what goes into it must not change between releases."""

    def plain(part: Any) -> Any:
        return [part.location, _set_values(part.options)] if isinstance(part, MediaPart) else part

    content = [[turn.role, list(map(plain, turn.parts)), dict(turn.extra)] for turn in turns]
    return _short_hash(content)


def _short_hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _set_values(options: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(options).items() if value is not None and value is not False}
