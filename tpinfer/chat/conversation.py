"""The turns so far, and the commands that change them."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.locations import local_path
from tpinfer.messages import MediaPart, Turn, media_parts, single_turn, to_messages
from tpinfer.options import MediaOptions, PartOptions

HELP = (
    "/add FILE shows a picture, document or video with your next question, and /add FILE 31:40-32:10 a stretch of one. "
    "/reset starts again, and /save FILE writes the conversation. Ctrl-C ends an answer, and Ctrl-D the chat."
)
#: A line that starts with a path, such as /etc/hosts, is a question.
COMMAND = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?")
STRETCH = re.compile(r"(?P<file>.*\S)\s+(?P<video_start>\d[\d:.]*) ?[-–] ?(?P<video_end>\d[\d:.]*)")


class Conversation:
    def __init__(self, turns: list[Turn], media: MediaOptions, look_at: Callable[[MediaPart], bool]) -> None:
        self.turns = turns
        self.media = media
        self.look_at = look_at
        #: Shown with the next question.
        self.attachments: list[MediaPart] = []

    def obey(self, line: str) -> bool:
        """Carry out the line if it is a command, and say whether it was."""
        match = COMMAND.fullmatch(line.strip())
        if not match:
            return False
        command = match[1].lower()
        argument = match[2]
        if command == "add" and argument:
            stretch = None if os.path.exists(argument) else STRETCH.fullmatch(argument)
            self.attach([_path_in(stretch["file"] if stretch else argument)], stretch.groupdict() if stretch else {})
            log.note(f"Added {argument}. It goes with your next question.")
        elif command == "save" and argument:
            self.save(Path(_path_in(argument)).expanduser())
        elif command == "reset" and not argument:
            self.turns = [turn for turn in self.turns[:1] if turn.role == "system"]
            self.attachments = []
            log.note("The conversation starts again, without its pictures and videos.")
        elif command == "help":
            log.note(HELP)
        else:
            raise InputError(f"{line.strip()} is not a command. {HELP}")
        return True

    def attach(self, locations: Sequence[str], changes: Mapping[str, str] | None = None) -> None:
        """Each is opened now, so that a bad file is refused before a question is typed."""
        options = PartOptions.pick(vars(self.media)).updated(changes or {})
        for location in locations:
            is_video = self.look_at(MediaPart(location, options))
            if changes and not is_video:
                raise InputError(f"{location}: it is not a video, so it has no stretch to look at.")
            self.attachments.append(MediaPart(location, options, "video" if is_video else "image"))

    def with_question(self, text: str | None) -> list[Turn]:
        """The turns to answer. The attachments are used up, so that one which is refused does not stay in the way."""
        [question] = single_turn([], text, None, self.media) if text else [Turn("user", (None,), {})]
        attachments = self.attachments
        self.attachments = []
        return [*self.turns, Turn("user", (*attachments, *question.parts), {})]

    def record(self, asked: list[Turn], answer: str, tool_calls: list[Any] | None, is_continued: bool) -> None:
        if is_continued:
            *asked, begun = asked
            answer = "".join(part for part in begun.parts if isinstance(part, str)) + answer
        self.turns = [*asked, Turn("assistant", (answer,), {"tool_calls": tool_calls} if tool_calls else {})]

    def save(self, path: Path) -> None:
        if not self.turns:
            raise InputError("There is nothing to save yet.")
        for part in (*media_parts(self.turns), *self.attachments):
            own = local_path(part.location)
            if own and Path(own).resolve() == path.resolve():
                raise InputError(f"Saving would overwrite {path}, which the conversation shows.")
        text = json.dumps(to_messages(self.turns), ensure_ascii=False, indent=2)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that a failure spares an earlier save
                Path(folder, "new").write_text(text + "\n", encoding="utf-8")
                os.replace(Path(folder, "new"), path)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None
        waiting = " Files that wait for a question are not in it." if self.attachments else ""
        log.note(f"Saved {log.plural(len(self.turns), 'message')} to {path}.{waiting}")


def _path_in(argument: str) -> str:
    """As typed, or as a terminal quotes a file that is dragged into it."""
    if os.path.exists(argument):
        return argument
    try:
        words = shlex.split(argument)
    except ValueError:
        return argument
    return words[0] if len(words) == 1 else argument
