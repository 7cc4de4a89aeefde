"""A request's input, worked out from headers alone: its tokens, and where pictures and frames go among them."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpinfer.media import Media, Sample
from tpinfer.options import PartOptions


@dataclass(frozen=True)
class Visual:
    """One picture or video. Its pieces (frames, pairs of frames, tiles) pass through the vision tower separately."""

    media: Media
    options: PartOptions
    samples: list[Sample]  # empty for a picture
    size: tuple[int, int]  # the width and height that the processor is given
    text: str  # what stands for it in the prompt
    pieces: list[int]  # the tokens of each
    pixels: int  # in one piece as the vision tower takes it, over all of the piece's frames
    settings: dict[str, Any] = field(default_factory=dict)  # for the processor
    grid: tuple[int, ...] = ()  # time, height and width in patches, where positions follow them
    seconds_per_piece: float = 0.0

    @property
    def kind(self) -> str:
        return "video" if self.samples else "image"

    def key(self) -> int:
        """Negative, so that it is no token, and equal only where the features would be."""
        facts = (
            [source.identity for source in self.media.sources],
            [(sample.time, sample.mark) for sample in self.samples],
            self.size,
            self.settings,
            self.seconds_per_piece,
        )
        return -1 - int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])

    def summary(self) -> dict[str, Any]:
        times = {"frame_times": [sample.time for sample in self.samples]} if self.samples else {}
        return {"path": self.media.name, "width": self.media.width, "height": self.media.height, **times}


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    #: Which of `ids` are placeholders. They take the visuals' features, in order.
    is_media: np.ndarray
    visuals: list[Visual]
    #: The template has already opened the model's reasoning.
    thinking: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def cache_keys(self) -> np.ndarray:
        """Tokens for matching prefixes. Different videos have the same placeholders, so those are replaced."""
        keys = self.ids.astype(np.int64)
        keys[self.is_media] = np.repeat([v.key() for v in self.visuals], [sum(v.pieces) for v in self.visuals])
        return keys
