"""A few chosen frames of a video, as a video of their own that keeps their times."""

from collections.abc import Generator, Sequence

from PIL.Image import Image

from tpinfer.media.base import Clip, Line, Sample, Stretch


class Excerpt(Clip):
    is_already_sampled = True

    def __init__(self, whole: Clip, samples: list[Sample], end: float, lines: tuple[Line, ...] | None = None) -> None:
        self.whole = whole
        self.name = whole.name
        self.width = whole.width
        self.height = whole.height
        self.sources = whole.sources
        self.samples = samples
        self.duration = end
        self.lines = lines
        self.is_uneven = len(samples) > 2

    def stretch(self, start: float | None, end: float | None) -> Stretch:
        return Stretch(self.samples[0].time, self.duration, len(self.samples))

    def candidates(self, stretch: Stretch, count: int) -> list[Sample]:
        return self.samples

    def read(self, samples: Sequence[Sample]) -> Generator[Image]:
        for image in self.whole.read(samples):
            self.damaged = self.whole.damaged
            yield image
