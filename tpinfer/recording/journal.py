"""Keeps a task's replies on disk until it ends, so that the same command goes on from where a killed one stopped."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from tpinfer import log
from tpinfer.locations import cache_folder
from tpinfer.media import Clip
from tpinfer.recording.asking import Question, Reply


class Journal:
    """A file has a line for each reply. It is named for the settings and the videos, and a line for its question."""

    def __init__(self, settings: object, is_kept: bool = True) -> None:
        self.is_kept = is_kept
        self.identity = _digest(settings)
        self.replies: dict[str, Reply] | None = None if is_kept else {}

    def add_video(self, clip: Clip) -> None:
        self.identity = _digest((self.identity, [source.identity for source in clip.sources]))

    @property
    def path(self) -> Path:
        return cache_folder() / "unfinished" / f"{self.identity}.jsonl"

    def earlier(self, question: Question) -> Reply | None:
        if self.replies is None:
            self.replies = self._read()
        return self.replies.get(_key(question))

    def add(self, question: Question, reply: Reply) -> None:
        if not self.is_kept:
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self.path, "a") as file:
                file.write(f"\n{json.dumps([_key(question), *reply])}")  # a kill may have cut the line before short
        except OSError as error:
            log.note_once(f"warning: this job could not be resumed, since {self.path.parent}: {error.strerror}.")

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _read(self) -> dict[str, Reply]:
        replies = {}
        with suppress(OSError), open(self.path, "rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    key, *reply = json.loads(line)
                    replies[key] = Reply(*reply)
        if replies:
            log.note(f"Going on from {log.plural(len(replies), 'answer')} of an earlier run.")
        return replies


def _key(question: Question) -> str:
    frames = question.frames
    return _digest((question.text, frames and (frames.sources[0].identity, frames.samples, frames.lines)))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
