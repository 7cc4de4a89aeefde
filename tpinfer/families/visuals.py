"""Opens a conversation's pictures and videos, and decides what is shown of each, from headers alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpinfer import cancellation, log
from tpinfer.errors import InputError, first_line
from tpinfer.families.limits import refuse_too_many_media_tokens
from tpinfer.families.lines import LineReader
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter
from tpinfer.families.text_only import TEXT_ONLY
from tpinfer.families.weaving import with_inserts
from tpinfer.log import plural
from tpinfer.media import Clip, Document, Media, Picture, open_media
from tpinfer.media.base import Stretch
from tpinfer.media.frames import FrameList
from tpinfer.media.selection import changing_frames
from tpinfer.messages import MediaPart, Turn, media_parts
from tpinfer.options import PartOptions

Opener = Callable[[MediaPart], Media]


class Library:
    """Opens each file or URL once. With a `limit`, it keeps only that many of the latest."""

    def __init__(self, timeout: float | None = None, limit: int | None = None) -> None:
        self.timeout = timeout
        self.limit = limit
        self.opened: dict[tuple[str, float | None], Media] = {}

    def __call__(self, part: MediaPart) -> Media:
        rate = part.options.sample_fps
        if not isinstance(part.location, str):
            return open_media(part.location, rate, self.timeout)
        key = (part.location, rate)
        media = self.opened.pop(key) if key in self.opened else open_media(part.location, rate, self.timeout)
        self.opened[key] = media
        if self.limit and len(self.opened) > self.limit:
            del self.opened[next(iter(self.opened))]
        return media

    def forget_files(self) -> None:
        """Keeps what was downloaded. A file is cheap to open again, and may have changed."""
        self.opened = {key: media for key, media in self.opened.items() if media.sources[0].path is None}


def check_media(prompter: Prompter, parts: Sequence[MediaPart], limits: Mapping[str, int] | None) -> None:
    """What can be refused before any file is opened."""
    takes_none = not prompter.placeholder_ids and (prompter.has_processor or not prompter.multimodal)
    if parts and takes_none and prompter.config.model_type not in TEXT_ONLY:
        raise InputError(f"{prompter.name} takes text only, and cannot be shown {parts[0].location!s:.100}.")
    if parts and (refusal := prompter.media_refusal()):
        raise InputError(refusal)
    if limits and {"image", "video"} <= limits.keys() and len(parts) > limits["image"] + limits["video"]:
        _check_counts([part.kind for part in parts], limits)


def _check_counts(kinds: Sequence[str], limits: Mapping[str, int]) -> None:
    for kind, limit in limits.items():
        count = kinds.count(kind)
        if count > limit:
            raise InputError(f"The messages have {plural(count, kind)}, and --limit-mm-per-prompt allows {limit:,}.")


def describe(
    prompter: Prompter,
    turns: Sequence[Turn],
    opener: Opener,
    limits: Mapping[str, int] | None = None,
    lines: LineReader | None = None,
) -> tuple[list[Turn], list[Visual]]:
    """Return the turns with a part for each page of a document, and what is shown of each part."""
    check_media(prompter, media_parts(turns), limits)
    turns = [replace(turn, parts=tuple(_opened(turn.parts, opener))) for turn in turns]
    opened = [(part.location, part.options) for part in media_parts(turns)]
    kinds = ["image" if isinstance(media, Picture) else "video" for media, _ in opened]
    _check_counts(kinds, limits or {})
    pictures = kinds.count("image")
    visuals = []
    num_tokens = 0
    for media, options in opened:
        cancellation.check()
        if options.frame_times:
            media = _with_times(media, options.frame_times)
        if isinstance(media, Clip) and prompter.takes_video:
            media = (lines or LineReader()).with_lines(media, options)
        visuals.append(describe_one(prompter, media, options, pictures))
        num_tokens += visuals[-1].num_tokens
        refuse_too_many_media_tokens(media.name, num_tokens)
    return turns, visuals


def _opened(parts: Sequence[str | MediaPart | None], opener: Opener) -> Iterator[str | MediaPart | None]:
    """Each page follows its number, so that the model can say where it has read something."""
    for part in parts:
        if not isinstance(part, MediaPart):
            yield part
            continue
        media = opener(part)
        if isinstance(media, Document):
            for page in media.chosen(part.options.pages):
                if len(media.pages) > 1:
                    yield f"Page {page.page}:"
                yield MediaPart(page, part.options)
            continue
        if part.options.pages:
            log.note_once(f"--pages has no effect on {media.name}, which is not a document.")
        yield replace(part, location=media)


def _with_times(media: Media, times: Sequence[float]) -> FrameList:
    if not isinstance(media, FrameList):
        raise InputError(f"{media.name}: frame_times is only for a list or a folder of frames.", option="frame_times")
    return media.with_times(times)


def describe_one(prompter: Prompter, media: Any, options: PartOptions, pictures: int) -> Visual:
    try:
        if not isinstance(media, Clip):
            return prompter.describe_picture(media, options, pictures)
        if not prompter.takes_video:
            raise InputError(f"{media.name}: it is a video, and tpinfer gives {prompter.name} pictures only.")
        stretch = media.stretch(options.video_start, options.video_end)
        count = min(stretch.frames, _frame_count(prompter, media, stretch, options))
        chosen = None
        if options.frame_selection == "changes":
            chosen = changing_frames(media, stretch, count, prompter.frame_rate(options), prompter.group_size)
        video = prompter.describe_video(media, stretch, chosen or media.sample(stretch, count), options)
        return with_inserts(prompter, video, media.lines, is_uneven=bool(chosen) or media.is_uneven)
    except InputError:
        raise
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(
            f"{media.name}: this model cannot take a size of {media.width}x{media.height}: {first_line(error)}."
        ) from None


def _frame_count(prompter: Prompter, clip: Clip, stretch: Stretch, options: PartOptions) -> int:
    if options.nframes:
        return options.nframes
    if clip.is_already_sampled and not options.fps:
        count = min(stretch.frames, options.max_frames or stretch.frames)
    else:
        count = prompter.frame_count(stretch, options)
    return prompter.frames_within_budget(clip, stretch, count, options)
