"""From a conversation to a prompt, reading the files' headers and no frames."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from tpinfer import log
from tpinfer.errors import InputError, first_line
from tpinfer.families.base import Family
from tpinfer.families.messages import MediaPart, Turn, media_parts
from tpinfer.families.prompt import Prompt, Visual
from tpinfer.media import Clip, Media, Picture, open_media
from tpinfer.options import PartOptions
from tpinfer.parallel import internals

Opener = Callable[[MediaPart], Media]


class Library:
    """Opens each file or URL once."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self.opened: dict[tuple[str, float | None], Media] = {}

    def __call__(self, part: MediaPart) -> Media:
        rate = part.options.sample_fps
        if not isinstance(part.location, str):
            return open_media(part.location, rate, self.timeout)
        if (part.location, rate) not in self.opened:
            self.opened[part.location, rate] = open_media(part.location, rate, self.timeout)
        return self.opened[part.location, rate]

    def forget(self, location: str) -> None:
        self.opened = {key: media for key, media in self.opened.items() if key[0] != location}


def describe(family: Family, turns: Sequence[Turn], opener: Opener) -> list[Visual]:
    parts = media_parts(turns)
    if parts and not family.placeholder_ids:
        raise InputError(f"{family.name} takes text only, and cannot be shown {parts[0].location!s:.100}.")
    if parts and (refusal := family.media_refusal()):
        raise InputError(refusal)
    opened = [(opener(part), part.options) for part in parts]
    pictures = sum(isinstance(media, Picture) for media, _ in opened)
    return [describe_one(family, media, options, pictures) for media, options in opened]


def describe_one(family: Family, media: Any, options: PartOptions, pictures: int) -> Visual:
    try:
        if not isinstance(media, Clip):
            return family.describe_picture(media, options, pictures)
        if not family.takes_video:
            raise InputError(f"{media.name}: it is a video, and tpinfer gives {family.name} pictures only.")
        stretch = media.stretch(options.video_start, options.video_end)
        count = min(stretch.frames, options.nframes or family.frame_count(stretch, options))
        return family.describe_video(media, stretch, media.sample(stretch, count), options)
    except InputError:
        raise
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(
            f"{media.name}: this model cannot take a size of {media.width}x{media.height}: {first_line(error)}."
        ) from None


def remark_on_sampling(family: Family, visual: Visual, each: bool = True) -> None:
    """Say what the model will be shown of a video, and why if that is less than the rate calls for."""
    if not visual.samples:
        return
    media: Any = visual.media
    options, count = visual.options, len(visual.samples)
    stretch, rate = media.stretch(options.video_start, options.video_end), family.frame_rate(options)
    seconds, limited, why = stretch.end - stretch.start, count >= family.frame_limit(options), ""
    if not options.nframes and count + 2 <= (wanted := int(seconds * rate)):
        cause = "the limit, which --max-frames sets" if limited else "all it has"
        why = f"; {rate:g} a second would be {wanted}, and {count} is {cause}"
    if each:
        frames = log.plural(count, "frame")
        log.note_once(f"{media.name}: {frames} over {seconds:.1f} s, {sum(visual.pieces):,} tokens{why}.")
    elif why and limited:
        log.note_once(f"Long videos get {count} frames, the limit that --max-frames sets, and not {rate:g} a second.")


def compose(family: Family, turns: Sequence[Turn], visuals: list[Visual]) -> Prompt:
    tokenizer, processor = family.tokenizer, family.processor
    template = processor.chat_template or ""
    stand_ins = [str(token) for kind in ("image", "video") if (token := getattr(processor, f"{kind}_token", None))]
    mark = internals.text_marker(tokenizer, template["default"] if isinstance(template, dict) else template, stand_ins)
    kinds = iter(visual.kind for visual in visuals)

    def content(turn: Turn) -> Any:
        parts = [
            {"type": next(kinds)} if isinstance(part, MediaPart)
            else {"type": "text", "text": family.description_request(visuals) if part is None else mark(part)}
            for part in turn.parts
        ]  # fmt: skip
        return parts if family.multimodal else "".join(part["text"] for part in parts)

    try:
        text = family.render(
            [{**mark(dict(turn.extra)), "role": turn.role, "content": content(turn)} for turn in turns]
        )
        ids = np.array(family.tokenize(family.expand(text, visuals) if visuals else text), dtype=np.int32)
    except (TemplateError, ValueError) as error:
        raise InputError(f"{family.name} cannot take this conversation: {first_line(error)}") from None
    is_media = np.isin(ids, family.placeholder_ids)
    if is_media.sum() != sum(sum(visual.pieces) for visual in visuals):
        raise InputError(f"The chat template of {family.name} leaves out some media. Put them in user messages.")
    if not len(ids):
        raise InputError("The prompt is empty.")
    return Prompt(ids, is_media, visuals, thinking=text.rstrip().endswith("<think>"))
