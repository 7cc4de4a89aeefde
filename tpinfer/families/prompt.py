"""A request's input, worked out from headers alone: its tokens, and where pictures and frames go among them."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpinfer.media import Media, Sample
from tpinfer.media.base import Line
from tpinfer.options import PartOptions


@dataclass(frozen=True)
class Visual:
    """One picture or video. Its pieces (frames, pairs of frames, tiles) pass through the vision tower separately."""

    media: Media
    options: PartOptions
    samples: list[Sample]  # empty for a picture
    size: tuple[int, int]  # the width and height that the processor is given
    shown_size: tuple[int, int]  # as the vision tower sees it, over all of a picture's tiles
    text: str  # what stands for it in the prompt
    pieces: list[int]  # the tokens of each
    pixels: int  # in one piece as the vision tower takes it, over all of the piece's frames
    settings: dict[str, Any] = field(default_factory=dict)  # for the processor
    grid: tuple[int, ...] = ()  # time, height and width in patches, where positions follow them
    seconds_per_piece: float = 0.0
    lines: tuple[Line, ...] | None = None  # a video's subtitles or speech, if they were asked for
    inserts: tuple[str, ...] = ()  # text to go before each piece and after the last, if there is any

    @property
    def kind(self) -> str:
        return "video" if self.samples else "image"

    @property
    def num_tokens(self) -> int:
        return sum(self.pieces)

    def key(self) -> int:
        """Negative, so that it is no token, and equal only where the features would be."""
        facts = (
            [source.identity for source in self.media.sources],
            [(sample.time, sample.mark) for sample in self.samples],
            self.media.page,
            self.size,
            self.settings,
            self.seconds_per_piece,
        )
        return -1 - int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])

    def summary(self) -> dict[str, Any]:
        times = {"frame_times": [sample.time for sample in self.samples]} if self.samples else {}
        lines = {} if self.lines is None else {"transcript": [line._asdict() for line in self.lines]}
        return {
            "path": self.media.name,
            "width": self.media.width,
            "height": self.media.height,
            "shown_width": self.shown_size[0],
            "shown_height": self.shown_size[1],
            "tokens": self.num_tokens,
            **({"page": self.media.page} if self.media.page else {}),
            **times,
            **lines,
        }


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    #: Which of `ids` are placeholders.
    is_media: np.ndarray
    #: In the order of the messages.
    visuals: list[Visual]
    #: Their numbers in the order of the placeholders, which a template can make another.
    order: tuple[int, ...]
    #: The template has already opened the model's reasoning.
    thinking: bool = False
    #: It has, or the model may open it.
    may_think: bool = False
    #: The answer goes on with the last message.
    is_continued: bool = False
    #: No chat template made it, so its answer is plain text, with no reasoning and all of its white space.
    is_raw: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def placed_visuals(self) -> list[Visual]:
        return [self.visuals[number] for number in self.order]

    def followed_by(self, token_ids: list[int]) -> "Prompt":
        ids = np.concatenate([self.ids, np.array(token_ids, self.ids.dtype)])
        return replace(self, ids=ids, is_media=np.pad(self.is_media, (0, len(token_ids))))

    def cache_keys(self) -> np.ndarray:
        """Tokens for matching prefixes. Different videos have the same placeholders, so those are replaced."""
        keys = self.ids.astype(np.int64)
        placed = self.placed_visuals
        keys[self.is_media] = np.repeat([visual.key() for visual in placed], [visual.num_tokens for visual in placed])
        return keys
