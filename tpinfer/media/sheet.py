"""A contact sheet: labelled thumbnails in a grid, and under them one frame at its own size."""

import math
from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tpinfer.errors import InputError

SHEET_WIDTH, LABEL_HEIGHT, GAP = 2400, 20, 4


def save_sheet(
    path: str, frames: Iterable[tuple[str, Image.Image]], count: int, whole: tuple[str, Image.Image]
) -> None:
    columns = math.ceil(math.sqrt(count))
    side = max(64, min(480, SHEET_WIDTH // columns))
    cells = [
        (
            label,
            ImageOps.contain(image, (side, side))
            if min(image.size) * side >= max(image.size)
            else image.resize((side, side)),
        )
        for label, image in frames
    ]
    width = max(side // 2, *(image.width for _, image in cells)) + GAP
    height = max(image.height for _, image in cells) + LABEL_HEIGHT + GAP
    caption, frame = whole
    top = math.ceil(count / columns) * height + GAP
    size = max(columns * width, frame.width + GAP) + GAP, top + frame.height + LABEL_HEIGHT + GAP
    sheet = Image.new("RGB", size, "#202020")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(14)
    sheet.paste(frame, (GAP, top))
    draw.text((GAP, top + frame.height + 2), caption, "white", font)
    for index, (label, image) in enumerate(cells):
        x = GAP + index % columns * width
        y = GAP + index // columns * height
        sheet.paste(image, (x, y))
        while draw.textlength(label, font) > width - GAP:
            label = label[:-1]
        draw.text((x, y + image.height + 2), label, "white", font)
    try:
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: the contact sheet cannot be written: {getattr(error, 'strerror', error)}.") from None
