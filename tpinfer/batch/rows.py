"""A batch's rows. All are checked before any model loads, and then wait on disk, at a few numbers each in memory."""

import functools
import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tpinfer import log
from tpinfer.batch import provenance
from tpinfer.batch.cells import SETTINGS
from tpinfer.batch.columns import Columns
from tpinfer.batch.formats import RecordError
from tpinfer.batch.ledger import id_key
from tpinfer.errors import InputError
from tpinfer.locations import local_path, subtitles_beside
from tpinfer.messages import (
    MediaPart,
    Turn,
    media_parts,
    parse_messages,
    relative_to,
    single_turn,
    with_system,
)
from tpinfer.options import PartOptions, RequestOptions


@dataclass(frozen=True)
class Defaults:
    prompt: str | None
    system: str | None
    options: RequestOptions


class _Settings:
    """Options with what follows from them, which the rows that have them share."""

    def __init__(self, options: RequestOptions) -> None:
        self.options = options
        self.for_parts = PartOptions.pick(vars(options))
        self.recorded = provenance.recorded_settings(options)
        self.key = provenance.settings_key(self.recorded)


@dataclass(slots=True)
class Row:
    id: str | int
    #: With paths as they were written, so that moving the folder does not change the row.
    written: list[Turn]
    folder: Path
    settings: _Settings
    #: Those that --keep names.
    columns: dict[str, Any] | None

    @property
    def options(self) -> RequestOptions:
        return self.settings.options

    @property
    def turns(self) -> list[Turn]:
        return relative_to(self.folder, self.written)

    @property
    def locations(self) -> list[Any]:
        """Those of its pictures and videos, and then of their subtitle files."""
        parts = media_parts(self.turns)
        return [*(part.location for part in parts), *filter(None, map(_subtitle_file, parts))]

    def made_from(self) -> provenance.MadeFrom:
        return provenance.MadeFrom(self.settings.recorded, _digest(self.written), provenance.stat_media(self.locations))


class Rows(Sequence[Row]):
    """Those of one shard. With `fingerprints`, each is also noted as it must be to match an earlier answer."""

    def __init__(
        self,
        inputs: Sequence[str],
        columns: Columns,
        defaults: Defaults,
        shard: tuple[int, int] = (0, 1),
        fingerprints: bool = False,
    ) -> None:
        table = columns.open(inputs)
        self.folder = table.folder
        self.defaults = defaults
        self.shard = shard
        self.plain = _Settings(defaults.options)
        self._settings = functools.lru_cache(maxsize=256)(self._make_settings)
        self.spool, self.offsets = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        self.media_keys = array("q")
        self.fingerprints = array("q")
        self.modified = array("q")
        id_keys = array("q")
        numbers = array("q")
        try:
            tally = log.Tally(f"Checking {table.name}", "row")
            for position, (number, fields) in enumerate(tally.counting(columns.rows(table))):
                row = self._checked(number, fields)
                id_keys.append(id_key(row.id))
                numbers.append(number)
                if position % shard[1] == shard[0]:
                    self._store(fields, row, fingerprints)
            _refuse_repeats(id_keys, numbers, table.unit, lambda: columns.rows(columns.open(inputs)))
        except RecordError as error:
            raise table.with_place(error) from None
        self.spool.flush()
        self.num_in_all_shards = len(id_keys)
        self.id_keys = np.array(id_keys[shard[0] :: shard[1]], np.int64)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        start = self.offsets[index]
        stop = self.offsets[index + 1]
        return self._row(pickle.loads(os.pread(self.spool.fileno(), stop - start, start)))

    def position(self, index: int) -> int:
        """Return a row's place in the whole input, over all the shards."""
        return int(index) * self.shard[1] + self.shard[0]

    def sharing_together(self, indices: np.ndarray) -> np.ndarray:
        """Rows on the same media become neighbours, so that the first is still in the cache for the rest."""
        keys = np.frombuffer(self.media_keys, np.int64)[indices]
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        return indices[np.argsort(firsts[groups], kind="stable")]

    def _checked(self, number: int, fields: dict[str, Any]) -> Row:
        try:
            if "body" in fields:
                fields |= _from_openai(fields.pop("body"))
            return self._row(fields)
        except InputError as error:
            raise RecordError(number, str(error).removeprefix("--")) from None

    def _store(self, fields: dict[str, Any], row: Row, with_fingerprint: bool) -> None:
        self.offsets.append(self.offsets[-1] + self.spool.write(pickle.dumps(fields)))
        self.media_keys.append(hash(repr([part.location for part in media_parts(row.written)])))
        if with_fingerprint:
            made_from = row.made_from()
            self.fingerprints.append(provenance.fingerprint(row.settings.key, made_from.row, made_from.media.sizes))
            self.modified.append(provenance.modified_key(made_from.media.modified))

    def _row(self, fields: Mapping[str, Any]) -> Row:
        prompt = fields.get("prompt", self.defaults.prompt)
        system = fields.get("system", self.defaults.system)
        if not isinstance(prompt or "", str) or not isinstance(system or "", str):
            raise InputError("prompt and system must be text.")
        settings = self.plain
        if not SETTINGS.isdisjoint(fields):
            settings = self._settings(pickle.dumps({name: own for name, own in fields.items() if name in SETTINGS}))
        if "messages" not in fields:
            turns = single_turn(fields.get("media", ()), prompt, system, settings.for_parts)
        elif fields.get("media") or "prompt" in fields:
            raise InputError("messages is the whole conversation, so it goes without prompt and media.")
        else:
            turns = parse_messages(fields["messages"], settings.for_parts)
            turns = turns if turns[0].role == "system" and "system" not in fields else with_system(turns, system)
        return Row(fields["id"], turns, self.folder, settings, fields.get("columns"))

    def _make_settings(self, pickled: bytes) -> _Settings:
        return _Settings(self.defaults.options.updated_from_file(pickle.loads(pickled), self.folder))


def _subtitle_file(part: MediaPart) -> str | None:
    path = local_path(part.location) if part.options.subtitles == "auto" else None
    return next(iter(subtitles_beside(path, with_languages=False)), None) if path else part.subtitle_file


def _refuse_repeats(
    id_keys: "array[int]", numbers: "array[int]", unit: str, again: Callable[[], Iterator[Any]]
) -> None:
    keys = np.frombuffer(id_keys, np.int64)
    order = np.argsort(keys, kind="stable")
    if len(seconds := order[1:][keys[order[1:]] == keys[order[:-1]]]):
        second = int(seconds.min())
        first = int(np.flatnonzero(keys == keys[second])[0])
        name = next(fields["id"] for _, fields in again() if id_key(fields["id"]) == keys[second])
        raise RecordError(numbers[second], f"the id {str(name)!r} is repeated from {unit} {numbers[first]}.")


def _from_openai(body: Any) -> dict[str, Any]:
    from tpinfer.protocol.batch import fields_of  # pydantic takes a while to import

    return fields_of(body)


def _digest(turns: Sequence[Turn]) -> str:
    """Results files keep this, so what goes into it must not change between releases."""

    def plain(part: Any) -> Any:
        return part if part is None or isinstance(part, str) else [part.location, provenance.set_values(part.options)]

    return provenance.short_hash([[turn.role, list(map(plain, turn.parts)), dict(turn.extra)] for turn in turns])
