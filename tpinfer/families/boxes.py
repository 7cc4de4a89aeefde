"""Finds the boxes and points in an answer, and puts them in the pixels of the picture that they refer to."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tpinfer.families.prompt import Visual

#: By `model_type`, the number that stands for a picture's whole side. None is the pixels that the model was shown.
SIDES: dict[str, int | None] = {
    **dict.fromkeys(("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), 1000),
    **dict.fromkeys(("gemma4", "glm4v", "glm4v_moe", "internvl"), 1000),
    "deepseek_vl_v2": 999,
    "qwen2_5_vl": None,
}
#: Most families write JSON objects. Each is read alone, so that an answer that was cut off keeps its whole ones.
JSON_OBJECT = re.compile(r"\{[^{}]{1,2000}\}")
#: The older ones frame a label and its numbers with tokens: Qwen2-VL, InternVL, DeepSeek-VL2 and GLM.
FRAMED = re.compile(
    r"(?:<\|?(?:object_ref_start|ref)\|?>(?P<label>[^<>]{0,200})<\|?(?:object_ref_end|/ref)\|?>\s?)?"
    r"(?:<\|?(?:box_start|box|det|begin_of_box)\|?>|(?<=>)(?=\[\[))(?P<numbers>[(\[][\d\s.,()\[\]]{7,2000})"
)
NUMBER = re.compile(r"\d+(?:\.\d+)?")


class _Mark(NamedTuple):
    label: str | None
    #: x and y, of a point or of two corners.
    numbers: Sequence[float]
    time: Any = None
    page: Any = None


def find_boxes(text: str, model_type: str, visuals: Sequence[Visual]) -> list[dict[str, Any]] | None:
    """Return None if the family's convention is not known.

    A model does not say which picture it means, so that is the last one, unless it names a page.
    """
    if model_type not in SIDES:
        return None
    marks = [*_in_json(text), *_framed(text)] if visuals else []
    return [_placed(mark, SIDES[model_type], visuals) for mark in marks]


def _in_json(text: str) -> Iterator[_Mark]:
    for found in JSON_OBJECT.finditer(text):
        with suppress(ValueError, RecursionError):
            fields = json.loads(found[0])
            numbers = fields.get("bbox_2d") or fields.get("point_2d") or fields.get("box_2d")
            if not (isinstance(numbers, list) and len(numbers) in (2, 4) and all(map(_is_number, numbers))):
                continue
            if numbers is fields.get("box_2d"):  # Gemma puts each y before its x
                numbers = [numbers[index ^ 1] for index in range(len(numbers))]
            label = fields.get("label")
            yield _Mark(None if label is None else str(label), numbers, fields.get("time"), fields.get("page"))


def _framed(text: str) -> Iterator[_Mark]:
    for found in FRAMED.finditer(text):
        numbers = list(map(float, NUMBER.findall(found["numbers"])))
        for first in range(0, len(numbers), 4) if len(numbers) % 4 == 0 else ():
            yield _Mark(found["label"] and found["label"].strip(), numbers[first : first + 4])


def _placed(mark: _Mark, side: int | None, visuals: Sequence[Visual]) -> dict[str, Any]:
    on_page = [index for index, visual in enumerate(visuals) if visual.media.page and visual.media.page == mark.page]
    index = on_page[-1] if on_page else len(visuals) - 1
    visual = visuals[index]
    whole = (side, side) if side else visual.shown_size
    xs, ys = (
        sorted(round(min(max(number / whole[axis], 0), 1) * size) for number in mark.numbers[axis::2])
        for axis, size in enumerate((visual.media.width, visual.media.height))
    )
    place = {"point": [*xs, *ys]} if len(xs) == 1 else {"box": [xs[0], ys[0], xs[1], ys[1]]}
    time = {"time": max(0, mark.time)} if visual.samples and _is_number(mark.time) else {}
    return {"label": mark.label, **place, "media": index, **time}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e9  # which is false of NaN too
