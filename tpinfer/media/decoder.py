"""Decodes a video's frames, and finds the one for each sample in spite of a little damage."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av

from tpinfer.media import limits
from tpinfer.media.base import Sample
from tpinfer.media.timeline import Timeline


class Decoded(NamedTuple):
    mark: int
    frame: Any
    #: The pixels' proportions, as the codec states them by this point.
    pixel_aspect: Fraction | None


def decode(
    timeline: Timeline, container: Any, stream: Any, target: int | None, on_loss: Callable[[int], None]
) -> Iterator[Decoded]:
    """From the start, or from a keyframe at or before `target`. `on_loss` gets the mark of each frame that fails."""
    waiting: list[int] = []
    previous = None
    codec = stream.codec_context
    own = ((mark, packet) for mark, packet in timeline.packets(container, stream, target) if mark is not None)
    for mark, packet in itertools.chain(own, [(None, None)]):  # no packet drains the decoder
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            limits.check_pixels(timeline.name, codec.width, codec.height, limits.FRAME_PIXELS)
            if mark is not None:
                on_loss(mark)
            continue
        if mark is not None and mark != previous and timeline.in_order:
            heapq.heappush(waiting, mark)
        previous = mark
        for frame in frames:
            limits.check_pixels(timeline.name, frame.width, frame.height, limits.FRAME_PIXELS)  # a stream can grow
            shown = heapq.heappop(waiting) if waiting else frame.pts
            if shown is None:
                raise timeline.damaged(mark or timeline.origin)
            if frame.is_corrupt:
                on_loss(shown)
            else:
                yield Decoded(shown, frame, codec.sample_aspect_ratio)


class Cursor:
    """Moves forward through a video, from one sample to the next."""

    def __init__(self, timeline: Timeline, decode_from: Callable[[int | None], Iterator[Decoded]]) -> None:
        self.timeline = timeline
        self.decode_from = decode_from
        self.frames = decode_from(None)
        #: The last good frame before the sample, and the first from it on.
        self.before: Decoded | None = None
        self.after: Decoded | None = None
        #: How far before a sample's keyframe decoding has to begin, in ticks.
        self.lead = 0

    def move_to(self, sample: Sample) -> None:
        reached = self.after.mark if self.after else self.timeline.origin
        # Decoding on is cheaper than seeking, unless a keyframe lies between here and there.
        if sample.keyframe - self.lead > reached and not self.timeline.in_order:
            while not self._seek(sample):
                self.lead = max(2 * self.lead, self.one_second)
        self._decode_to(sample.mark)

    @property
    def one_second(self) -> int:
        return max(1, int(1 / self.timeline.tick))

    def _seek(self, sample: Sample) -> bool:
        """False if that was not far enough back.

        A keyframe may be damaged. With intra refresh it only begins a picture, which takes a while to become exact.
        """
        target = max(self.timeline.origin, sample.keyframe - self.lead)
        self.frames = self.decode_from(target)
        self.before = None
        first = self.after = next(self.frames, None)
        if first is None or target == self.timeline.origin:
            return target == self.timeline.origin
        if first.frame.pict_type == av.video.frame.PictureType.I:
            return first.mark <= sample.mark
        return first.mark <= sample.keyframe - self.one_second

    def _decode_to(self, mark: int) -> None:
        while self.after is None or self.after.mark < mark:
            self.before = self.after or self.before
            self.after = next(self.frames, None)
            if self.after is None:
                return
