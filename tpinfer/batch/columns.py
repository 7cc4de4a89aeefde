"""From a table's own columns to the fields of a row, each with an id. It imports no torch."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpinfer import log
from tpinfer.batch import cells
from tpinfer.batch.formats import Record, RecordError, Table, open_table
from tpinfer.batch.formats.base import plain_name
from tpinfer.errors import InputError
from tpinfer.options import suggestion

CONTENT = ("prompt", "media", "messages")
FIELDS = ("id", *CONTENT, "system", *sorted(cells.SETTINGS))
#: An OpenAI batch line. The job's --model answers, whatever model the line names.
OPENAI_KEYS = ("custom_id", "body")
UNREMARKABLE = re.compile(r"method|url|model|unnamed:_\d+|__index_level_\d+__")
#: Columns without which the rows would be answered, and wrongly.
LOOKALIKES = {
    "media": re.compile(
        r"(video|image|img|clip|photo|picture|file|media)s?(_?(path|url|uri|file|name)s?)?|paths?|urls?"
    ),
    "prompt": re.compile(r"(question|query|instruction|prompt)s?|user_prompt|prompt_text"),
}
TEMPLATE_FIELD = re.compile(r"\{\{([\w][\w .-]*)\}\}|\{([\w][\w .-]*)\}")


@dataclass(frozen=True)
class _Layout:
    """For records with the same keys."""

    #: Pairs of a field and the key that holds it.
    fields: list[tuple[str, str]]
    #: By plain name.
    keys: dict[str, str]


class Columns:
    """`texts` has the prompt and the system message, if they are to be filled in from each row.

    Unless it is `strict`, only the ids are of interest, and nothing is said of the other columns.
    """

    def __init__(
        self,
        mapping: Sequence[str],
        keep: Sequence[str],
        texts: Mapping[str, str | None] | None,
        strict: bool = True,
        split: Callable[[dict[str, Any], Path], Iterable[dict[str, Any]]] = lambda fields, folder: [fields],
    ) -> None:
        """`split` makes the rows of one record, whose paths are relative to that folder."""
        self.split = split
        templates = {field: text for field, text in (texts or {}).items() if text and TEMPLATE_FIELD.search(text)}
        self.mapping = list(map(_parse_mapping, mapping))
        self.keep = keep
        self.templates = templates
        self.strict = strict
        self.filled = sorted(
            {plain_name(own[2]) for text in templates.values() for own in TEMPLATE_FIELD.finditer(text) if own[2]}
        )
        if texts is not None and not self.filled:
            raise InputError("--prompt-fields needs a {column} in --prompt or --system.")
        self.named = {*(column for _, column in self.mapping if column), *self.filled, *map(plain_name, keep)}
        self._layout = functools.lru_cache(maxsize=1024)(self._make_layout)
        self.seen: set[str] = set()
        self.unused: dict[str, None] = {}
        self.counts: Counter[str] = Counter()

    def open(self, inputs: Sequence[str]) -> Table:
        return open_table(inputs, self._header_score, self._is_wanted)

    def rows(self, table: Table) -> Iterator[Record]:
        """Fields that are empty are left out. Kept columns are under `columns`, and an OpenAI line has `body`."""
        has_ids = None
        repeats = dict[int, int]()
        for number, record in table.records:
            try:
                fields = self._fields(record, table)
            except InputError as error:
                raise RecordError(number, str(error)) from None
            if has_ids is None:
                has_ids = any(field == "id" for field, _ in self._layout(tuple(record)).fields) or "body" in fields
            if "id" not in fields and not has_ids:
                own = _derived_id(fields)
                count = repeats[hash(own)] = repeats.get(hash(own), 0) + 1
                fields["id"] = own if count == 1 else f"{own}#{count}"
            fields["id"] = _checked_id(number, fields.get("id"))
            fields.pop("cells", None)
            self.counts["rows"] += 1
            yield from ((number, row) for row in self.split(fields, table.folder))
        self._finish(table)

    def _header_score(self, names: list[str]) -> int:
        plain = {plain_name(name) for name in names if len(name) < 100}
        is_likely = any(pattern.fullmatch(name) for name in plain for pattern in LOOKALIKES.values())
        if not (is_likely or plain & {*CONTENT, *self.named}):
            return 0
        return 1 + len(plain & {"id", *CONTENT, *self.named})

    def _is_wanted(self, column: str) -> bool:
        return plain_name(column) in (*FIELDS, *OPENAI_KEYS, *self.named)

    def _make_layout(self, keys: tuple[str, ...]) -> _Layout:
        by_name: dict[str, str] = {}
        for key in keys:
            if by_name.setdefault(plain_name(key), key) != key and self._is_wanted(key):
                raise InputError(f"there are two columns named {plain_name(key)}.")
        self.seen |= by_name.keys()
        taken = {name for pair in self.mapping for name in pair}
        pairs = [*self.mapping, *((name, name) for name in (*FIELDS, *OPENAI_KEYS) if name not in taken)]
        fields = [(field, by_name[name]) for field, name in pairs if name in by_name and field not in self.templates]
        present = {field for field, _ in fields} | self.templates.keys()
        if "body" in present and "custom_id" not in present and present & {*CONTENT, "id"}:  # some other body
            fields = [pair for pair in fields if pair[0] != "body"]
            present = present - {"body"}
        for name, key in by_name.items():
            if name in self.named or name in present or name in taken:
                continue
            if self.strict and not present & set(OPENAI_KEYS):
                _refuse_lookalike(name, key, present)
            if not UNREMARKABLE.fullmatch(name):
                self.unused[key] = None
        return _Layout(fields, by_name)

    def _fields(self, record: dict[str, Any], table: Table) -> dict[str, Any]:
        layout = self._layout(tuple(record))
        fields = dict[str, Any]()
        for field, key in layout.fields:
            value = record[key]
            if value is None or value == "" or value != value:  # the last is NaN
                continue
            if table.is_text and field != "id" and field != "prompt":
                if value in cells.MISSING and field in cells.MAY_BE_MISSING:
                    self.counts[f"have {value} as their {field}, which is read as an empty cell"] += 1
                    continue
                value = cells.from_text(field, value)
            if field == "media":
                value = [*fields.get(field, ()), *([value] if table.is_listing else cells.media_list(value))]
            fields[field] = value
        if "custom_id" in fields:
            fields["id"] = fields.pop("custom_id")
            fields.setdefault("body", None)
        self.counts["with media"] += bool(fields.get("media"))
        self.counts["with messages"] += "messages" in fields or "body" in fields
        if self.templates:
            self._fill_in(fields, {name: cells.as_text(record.get(layout.keys.get(name, ""))) for name in self.filled})
        if self.keep:
            fields["columns"] = {
                own: cells.as_json(record.get(layout.keys.get(plain_name(own), ""))) for own in self.keep
            }
        return fields

    def _fill_in(self, fields: dict[str, Any], texts: dict[str, str]) -> None:
        """In one pass, so that braces in a cell stay as they are."""
        for field, template in self.templates.items():
            fields[field] = TEMPLATE_FIELD.sub(
                lambda own: texts[plain_name(own[2])] if own[2] else own[0][1:-1], template
            )
        fields["cells"] = (texts, list(self.templates))
        self.counts.update(f"have nothing for {{{name}}}" for name, text in texts.items() if not text)

    def _finish(self, table: Table) -> None:
        total, with_media, with_messages = (self.counts.pop(key, 0) for key in ("rows", "with media", "with messages"))
        if not total:
            raise InputError(f"{table.name}: there is nothing in it to answer.")
        absent = sorted(self.named - self.seen)
        if absent:
            raise InputError(f"{table.name} has no column {absent[0]!r}. It has {', '.join(sorted(self.seen)):.300}.")
        if not self.strict:
            return
        has_media_column = "media" in self.seen or any(field == "media" and name for field, name in self.mapping)
        if has_media_column and total > with_media + with_messages:
            self.counts["have no media, and are answered from their text alone"] = total - with_media - with_messages
        for what, count in self.counts.items():
            log.note(f"warning: {table.name}: {count:,} of {log.plural(total, 'row')} {what}.")
        for key in self.unused:
            hint = suggestion(plain_name(key), FIELDS) or " --keep carries it into the results."
            log.note(f"{table.name}: {key!r} is not used.{hint}")


def _parse_mapping(text: str) -> tuple[str, str]:
    field, has_column, column = text.partition("=")
    if not has_column or plain_name(field) not in FIELDS:
        hint = suggestion(field, FIELDS)
        raise InputError(
            f"--column takes a row's field and then your column, as in media=video_path, not {text!r}.{hint}"
        )
    return plain_name(field), plain_name(column)


def _refuse_lookalike(name: str, key: str, present: set[str]) -> None:
    for field, pattern in LOOKALIKES.items():
        is_media_key = field == "media" and name in ("image", "images", "video", "videos")
        if pattern.fullmatch(name) and (is_media_key or not present & {field, "messages"}):
            remedy = f"Give --column {field}={name} to use it, or --keep {name} if it is not the {field}."
            raise InputError(f"{key!r} is not read. {remedy}")


def _derived_id(fields: dict[str, Any]) -> str:
    """From the cells that are used, and not from a row's place. Results keep it, so it must never change."""
    texts, filled = fields.get("cells", ({}, ()))
    used = {name: value for name, value in fields.items() if name not in ("cells", "columns", *filled)}
    media = used.get("media", ())
    if len(used) == len(media) == 1 and not texts and isinstance(media[0], str) and len(media[0]) < 2000:
        return media[0]
    used = {name: _comparable(name, value) for name, value in used.items()}
    return hashlib.sha256(ascii((sorted(used.items()), texts)).encode()).hexdigest()[:16]


def _comparable(name: str, value: Any) -> Any:
    """One empty cell makes pandas write a column's whole numbers as floats."""
    return str(value).removesuffix(".0") if name in cells.SETTINGS else value


def _checked_id(number: int, value: Any) -> str | int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | int) or isinstance(value, bool) or not str(value).strip():
        raise RecordError(number, "it needs an id, as text or a whole number, like the other rows.")
    return value
