"""How a task on a recording talks to the engine.

A task is a generator. It yields a round of questions, is sent their replies, and in the end returns its result.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.families.lines import LineReader
from tpinfer.families.prompter import Prompter
from tpinfer.families.remarks import say_what_is_unused
from tpinfer.media import Clip, open_media
from tpinfer.media.base import Stretch
from tpinfer.media.changes import Changes, find_changes
from tpinfer.media.excerpt import Excerpt
from tpinfer.options import RequestOptions

T = TypeVar("T")


class Question(NamedTuple):
    text: str
    frames: Excerpt | None = None
    #: The longest answer, unless the user sets one. None asks for yes or no.
    max_tokens: int | None = None


class Reply(NamedTuple):
    text: str
    #: How likely the model was to say yes and not no, if it was asked that.
    yes: float


class Round(NamedTuple):
    label: str
    questions: list[Question]


Task = Generator[Round, list[Reply], T]


class Recording(NamedTuple):
    clip: Clip
    stretch: Stretch
    changes: Changes

    def end_of(self, index: int) -> float:
        """Return when the frame after this one of `changes.samples` begins."""
        samples = self.changes.samples
        return samples[index + 1].time if index + 1 < len(samples) else self.stretch.end


@dataclass(frozen=True)
class Studio:
    """What a task may know of the model and of the user's options."""

    prompter: Prompter
    options: RequestOptions
    lines: LineReader
    #: The most tokens in a question and its answer.
    context: int
    #: Is told of each video that the task opens.
    on_open: Callable[[Clip], None]

    def open(self, location: Any) -> Clip:
        clip = open_media(location, timeout=self.lines.timeout)
        if not isinstance(clip, Clip):
            raise InputError(f"{clip.name}: it is a picture or a document, and a video is needed.")
        if not self.prompter.takes_video or self.prompter.media_refusal():
            raise InputError(self.prompter.media_refusal() or f"tpinfer gives {self.prompter.name} no video.")
        self.on_open(clip)
        return clip

    def study(self, clip: Clip) -> Recording:
        """Read a video's lines, and find where its picture changes."""
        clip = self.lines.with_lines(clip, self.options)
        say_what_is_unused(clip, self.options)
        stretch = clip.stretch(self.options.video_start, self.options.video_end)
        changes = find_changes(clip, stretch, self.options.fps or 1.0)
        if self.options.frame_selection == "even":
            changes = Changes(changes.samples, list(range(len(changes.samples))))
        length = log.clock(stretch.end - stretch.start)
        log.note(f"{clip.name}: {log.plural(len(changes.indices), 'different frame')} in {length}.")
        return Recording(clip, stretch, changes)
