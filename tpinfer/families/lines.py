"""Finds the lines that go among a video's frames, from its subtitles or its speech."""

from collections.abc import Callable
from dataclasses import dataclass

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.locations import subtitles_beside
from tpinfer.media import Clip, limits, subtitles
from tpinfer.media.base import Line, Stretch
from tpinfer.media.fence import Fence
from tpinfer.media.source import open_source
from tpinfer.media.video import Video
from tpinfer.options import MediaOptions


@dataclass(frozen=True)
class LineReader:
    #: None for a server that was started with no speech model.
    transcribe: Callable[[Video, Stretch], list[Line]] | None = None
    timeout: float | None = None
    #: A server's rules for files and addresses.
    fence: Fence | None = None

    def with_lines(self, clip: Clip, options: MediaOptions) -> Clip:
        """Return the clip with the lines of its stretch, if any are asked for. Subtitles are preferred to speech."""
        if not (options.subtitles or options.transcribe):
            return clip
        stretch = clip.stretch(options.video_start, options.video_end)
        lines = self._subtitles(clip, options.subtitles) if options.subtitles else None
        if lines is None and options.transcribe:
            lines = self._speech(clip, stretch)
        elif lines is None:
            log.note_once(f"{clip.name}: it has no text track, and no subtitles beside it.")
        elif options.transcribe:
            log.note_once(f"{clip.name}: its subtitles are used, so it is not transcribed.")
        inside = tuple(line for line in lines or () if line.is_within(stretch.start, stretch.end))
        num_late = sum(line.start >= clip.duration for line in lines or ())
        if num_late:
            log.note_once(f"warning: {clip.name} ends before {log.plural(num_late, 'line')} of its subtitles.")
        return clip.with_changes(lines=inside)

    def _subtitles(self, clip: Clip, location: str) -> list[Line] | None:
        if location != "auto":
            return subtitles.read_file(open_source(location, self.timeout, self.fence))
        if isinstance(clip, Video) and clip.has_text_track:
            return subtitles.read_track(clip)
        beside = subtitles_beside(clip.path) if clip.path else []
        if not beside:
            return None
        log.note_once(f"{clip.name}: its subtitles are taken from {beside[0]}.")
        return subtitles.read_file(open_source(beside[0], self.timeout, self.fence))

    def _speech(self, clip: Clip, stretch: Stretch) -> list[Line]:
        if self.transcribe is None:
            raise InputError("This server transcribes only if it is started with --speech-model.", option="transcribe")
        if not isinstance(clip, Video) or not clip.has_sound:
            log.note_once(f"{clip.name}: it has no sound to transcribe.")
            return []
        if self.fence and stretch.end - stretch.start > limits.REQUEST_SPEECH_SECONDS:
            limit = log.clock(limits.REQUEST_SPEECH_SECONDS)
            raise InputError(f"{clip.name}: a request may transcribe up to {limit} of a video.", option="transcribe")
        return self.transcribe(clip, stretch)
