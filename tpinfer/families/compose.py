"""From a conversation to a prompt, reading the files' headers and no frames."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from tpinfer import log
from tpinfer.errors import InputError, first_line
from tpinfer.families.messages import MediaPart, Turn, media_parts
from tpinfer.families.prompt import Prompt, Visual
from tpinfer.families.prompter import Prompter
from tpinfer.media import Clip, Media, Picture, open_media
from tpinfer.model import internals
from tpinfer.options import PartOptions

Opener = Callable[[MediaPart], Media]


class Library:
    """Opens each file or URL once. With a `limit`, it keeps only that many of the latest."""

    def __init__(self, timeout: float | None = None, limit: int | None = None) -> None:
        self.timeout, self.limit = timeout, limit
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

    def forget(self, location: str) -> None:
        self.opened = {key: media for key, media in self.opened.items() if key[0] != location}

    def forget_files(self) -> None:
        """Keeps what was downloaded. A file is cheap to open again, and may have changed."""
        self.opened = {key: media for key, media in self.opened.items() if media.sources[0].path is None}


def describe(prompter: Prompter, turns: Sequence[Turn], opener: Opener) -> list[Visual]:
    parts = media_parts(turns)
    if parts and not prompter.placeholder_ids:
        raise InputError(f"{prompter.name} takes text only, and cannot be shown {parts[0].location!s:.100}.")
    if parts and (refusal := prompter.media_refusal()):
        raise InputError(refusal)
    opened = [(opener(part), part.options) for part in parts]
    pictures = sum(isinstance(media, Picture) for media, _ in opened)
    return [describe_one(prompter, media, options, pictures) for media, options in opened]


def describe_one(prompter: Prompter, media: Any, options: PartOptions, pictures: int) -> Visual:
    try:
        if not isinstance(media, Clip):
            return prompter.describe_picture(media, options, pictures)
        if not prompter.takes_video:
            raise InputError(f"{media.name}: it is a video, and tpinfer gives {prompter.name} pictures only.")
        stretch = media.stretch(options.video_start, options.video_end)
        count = min(stretch.frames, options.nframes or prompter.frame_count(stretch, options))
        return prompter.describe_video(media, stretch, media.sample(stretch, count), options)
    except InputError:
        raise
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(
            f"{media.name}: this model cannot take a size of {media.width}x{media.height}: {first_line(error)}."
        ) from None


def remark_on_sampling(prompter: Prompter, visual: Visual, each: bool = True) -> None:
    """Say what the model will be shown of a video, and why if that is less than the rate calls for."""
    if not visual.samples:
        return
    media: Any = visual.media
    options, count = visual.options, len(visual.samples)
    stretch, rate = media.stretch(options.video_start, options.video_end), prompter.frame_rate(options)
    seconds, limited, why = stretch.end - stretch.start, count >= prompter.frame_limit(options), ""
    if not options.nframes and count + 2 <= (wanted := int(seconds * rate)):
        cause = "the limit, which --max-frames sets" if limited else "all it has"
        why = f"; {rate:g} a second would be {wanted}, and {count} is {cause}"
    if each:
        frames = log.plural(count, "frame")
        log.note_once(f"{media.name}: {frames} over {seconds:.1f} s, {sum(visual.pieces):,} tokens{why}.")
    elif why and limited:
        log.note_once(f"Long videos get {count} frames, the limit that --max-frames sets, and not {rate:g} a second.")


def compose(prompter: Prompter, turns: Sequence[Turn], visuals: list[Visual]) -> Prompt:
    tokenizer, processor = prompter.tokenizer, prompter.processor
    template = processor.chat_template or ""
    stand_ins = [str(token) for kind in ("image", "video") if (token := getattr(processor, f"{kind}_token", None))]
    mark = internals.text_marker(tokenizer, template["default"] if isinstance(template, dict) else template, stand_ins)
    kinds = iter(visual.kind for visual in visuals)

    def content(turn: Turn) -> Any:
        parts = [
            {"type": next(kinds)} if isinstance(part, MediaPart)
            else {"type": "text", "text": prompter.description_request(visuals) if part is None else mark(part)}
            for part in turn.parts
        ]  # fmt: skip
        return parts if prompter.multimodal else "".join(part["text"] for part in parts)

    try:
        text = prompter.render(
            [{**mark(dict(turn.extra)), "role": turn.role, "content": content(turn)} for turn in turns]
        )
        ids = np.array(prompter.tokenize(prompter.expand(text, visuals) if visuals else text), dtype=np.int32)
    except (TemplateError, ValueError, TypeError) as error:
        raise InputError(f"{prompter.name} cannot take this conversation: {first_line(error)}") from None
    is_media = np.isin(ids, prompter.placeholder_ids)
    if is_media.sum() != sum(sum(visual.pieces) for visual in visuals):
        raise InputError(f"The chat template of {prompter.name} leaves out some media. Put them in user messages.")
    if not len(ids):
        raise InputError("The prompt is empty.")
    return Prompt(ids, is_media, visuals, thinking=text.rstrip().endswith("<think>"))
