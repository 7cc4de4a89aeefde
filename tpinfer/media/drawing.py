"""Draws an answer's boxes and points on the pictures, pages and frames that they refer to."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.media import Clip, Media, Picture

COLOURS = ("#e6194b", "#0072b2", "#008a5e", "#b35c00", "#911eb4", "#007c89")
#: Pictures and frames in one drawing.
MOST_DRAWN = 16


def save_drawing(
    path: str, boxes: Sequence[Mapping[str, Any]] | None, entries: Sequence[Any], media_at: Callable[[int], Media]
) -> None:
    """`boxes` and `entries` are a result's `boxes` and `media`. Several pictures go one under another."""
    if not boxes:
        why = "tpinfer does not know how this model writes boxes" if boxes is None else "the answer has no boxes"
        log.note(f"warning: {path} is not written, since {why}.")
        return
    by_picture = defaultdict(list)
    for box in boxes:
        times = entries[box["media"]].get("frame_times") or [0.0]
        by_picture[box["media"], box.get("time", times[len(times) // 2])].append(box)
    if len(by_picture) > MOST_DRAWN:
        log.note(f"warning: the boxes are on {len(by_picture)} pictures, and the first {MOST_DRAWN} are drawn.")
    labels = list(dict.fromkeys(box["label"] for box in boxes))
    pictures = [
        _with_boxes(picture_at(media_at(index), time), found, labels)
        for (index, time), found in list(by_picture.items())[:MOST_DRAWN]
    ]
    sheet = Image.new("RGB", (max(picture.width for picture in pictures), sum(picture.height for picture in pictures)))
    top = 0
    for picture in pictures:
        sheet.paste(picture, (0, top))
        top += picture.height
    try:
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}.") from None
    log.note(f"Drew the answer's boxes and points in {path}")


def picture_at(media: Media, time: float) -> Image.Image:
    """Return a picture, or the frame that a video shows at that time."""
    if isinstance(media, Picture):
        return media.read()
    assert isinstance(media, Clip)
    start = min(time, media.duration - 1e-3)
    [image] = media.read(media.sample(media.stretch(start, start + 1e-3), 1))
    return image.resize((media.width, media.height))


def _with_boxes(picture: Image.Image, boxes: Sequence[Mapping[str, Any]], labels: list[str | None]) -> Image.Image:
    draw = ImageDraw.Draw(picture)
    line = max(2, max(picture.size) // 300)
    font = ImageFont.load_default(6 * line)
    for box in boxes:
        colour = COLOURS[labels.index(box["label"]) % len(COLOURS)]
        if "box" in box:
            draw.rectangle(box["box"], outline=colour, width=line)
        else:
            draw.circle(box["point"], 3 * line, fill=colour, outline="white")
        left, top = box.get("box", box.get("point"))[:2]
        if box["label"]:
            place = (left + line, max(0, top - 8 * line))
            draw.rectangle(draw.textbbox(place, box["label"], font, stroke_width=line), fill=colour)
            draw.text(place, box["label"], "white", font)
    return picture
