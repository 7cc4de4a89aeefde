"""Video files, sampled by their frames' own times. The header's frame count, rate and start play no part."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import av
import torch
from av.video.reformatter import VideoReformatter
from PIL.Image import Image

from tpinfer.errors import InputError
from tpinfer.media import limits
from tpinfer.media.base import EPSILON, THUMBNAIL_SIZE, Clip, Sample, Stretch, T, Thumbnails, between, even_times
from tpinfer.media.clocks import REORDER
from tpinfer.media.container import check_complete, demuxing, text_tracks
from tpinfer.media.decoder import Cursor, Decoded, decode
from tpinfer.media.display import Display, ToneMapper
from tpinfer.media.source import Source
from tpinfer.media.timeline import Timeline

#: A video with fewer frames is listed whole. A longer one is listed only around the times that are wanted.
SHORT = 2000
#: Frames that cannot be decoded are put up with for this long in a row, and for this share of the video in all.
LOST_SECONDS, LOST_SHARE = 1.0, 0.1
#: In seconds. Frames are skipped only while those that are decoded lie this close together.
LONGEST_SKIP = 0.5


class _FramesAreSparse(Exception):
    """A frame that was skipped may be one that stays on the screen."""


class Video(Clip):
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.sources = [source]
        self.frames: dict[int, int] = {}  # the mark and length of each frame listed so far
        self.keyframes: set[int] = set()
        self.last_end = 0.0  # in seconds, over every stream
        with demuxing(source) as (container, stream):
            self.timeline = Timeline.of(self.name, container, stream)
            first = self._first_frame(container, stream)
            is_interlaced = self.timeline.is_interlaced or first.frame.interlaced_frame
            self.timeline = replace(self.timeline, origin=first.mark, is_interlaced=is_interlaced)
            self.field_ticks = self.timeline.field_ticks(stream)
            self.has_sound = bool(container.streams.audio)
            self.has_text_track = bool(text_tracks(container))
            #: When the first frame is shown, on the clock that the sound and the subtitles share.
            self.start_time = float(
                ((stream.start_time or 0) if self.timeline.in_order else first.mark) * stream.time_base
            )
            self.display = Display(first, stream.sample_aspect_ratio)
        self.width, self.height = self.display.size
        limits.check_pixels(self.name, self.width, self.height, limits.FRAME_PIXELS)
        self._list_ends()

    def __getstate__(self) -> dict[str, Any]:
        # Other ranks only read samples, which needs no listing.
        return {**self.__dict__, "frames": {}, "keyframes": set()}

    @property
    def samples(self) -> list[Sample]:  # type: ignore[override]
        keys = sorted(self.keyframes)
        return [
            Sample(self.timeline.seconds(mark), mark, keys[max(0, bisect_right(keys, mark) - 1)])
            for mark in sorted(self.frames)
        ]

    def count(self, start: float, end: float) -> int:
        if not self.listed and (end - start) * self.rate > SHORT:
            return round((end - start) * self.rate)
        self._list_around([(start, end)])
        return super().count(start, end)

    def candidates(self, stretch: Stretch, count: int) -> list[Sample]:
        if not self.listed:
            self._list_around([(stretch.start, stretch.start), (stretch.end, stretch.end)])
            inside = between(self.samples, stretch.start, stretch.end)
            self._list_around([(time, time) for time in even_times(inside[0].time, inside[-1].time, count)])
        return super().candidates(stretch, count)

    def read(self, samples: Sequence[Sample]) -> Generator[Image]:
        tone_mapper = ToneMapper()
        with demuxing(self.sources[0]) as (container, stream):
            stream.codec_context.thread_count = min(torch.get_num_threads(), 8)
            cursor = Cursor(self.timeline, partial(decode, self.timeline, container, stream, on_loss=self._lose))
            for sample in samples:
                cursor.move_to(sample)
                yield self.display.show(self._nearest(sample, cursor.before, cursor.after), tone_mapper)

    def skim(self, stretch: Stretch, rate: float, use: Callable[[Thumbnails], T]) -> T:
        """Decode straight through, on all cores. Frames that no other frame depends on are skipped, if that is safe."""
        if not self.timeline.in_order and round(self.rate) >= 5 * max(rate, 1 / LONGEST_SKIP):
            try:
                return use(self._thumbnails(stretch, rate, skips=True))
            except _FramesAreSparse:
                pass
        return use(self._thumbnails(stretch, rate, skips=False))

    def _thumbnails(self, stretch: Stretch, rate: float, skips: bool) -> Thumbnails:
        """Yield the frame that is showing at each tick of `rate`, but no frame twice."""
        width, height = THUMBNAIL_SIZE
        shrink = partial(
            VideoReformatter().reformat, width=width, height=height, format="yuv444p", interpolation="AREA"
        )
        tick = stretch.start
        showing = None
        for sample, frame in itertools.chain(self._frames_in(stretch, skips), [(Sample(stretch.end, 0), None)]):
            if showing and skips and sample.time - showing[0].time > LONGEST_SKIP:
                raise _FramesAreSparse
            if showing and (sample.time > tick + EPSILON or (frame is None and tick == stretch.start)):
                yield showing[0], shrink(showing[1], threads=1).to_ndarray()
                tick += max(1, math.ceil((sample.time - tick - EPSILON) * rate)) / rate
            showing = (sample, frame)

    def _frames_in(self, stretch: Stretch, skips: bool) -> Iterator[tuple[Sample, Any]]:
        """Damage is passed over here. It is reported if a frame that is shown to the model has it."""
        first = self.sample(stretch, 2)[0]
        with demuxing(self.sources[0]) as (container, stream):
            stream.codec_context.thread_type = "SLICE" if self.timeline.in_order else "AUTO"
            cursor = Cursor(self.timeline, partial(decode, self.timeline, container, stream, on_loss=lambda mark: None))
            cursor.move_to(first)
            yield first, self._nearest(first, cursor.before, cursor.after).frame
            stream.codec_context.skip_frame = "NONREF" if skips else "DEFAULT"
            keyframe = first.keyframe
            for mark, frame, _ in cursor.frames:
                keyframe = mark if frame.key_frame else keyframe
                if self.timeline.seconds(mark) >= stretch.end - EPSILON:
                    return
                yield Sample(self.timeline.seconds(mark), mark, keyframe), frame

    def _nearest(self, sample: Sample, before: Decoded | None, after: Decoded | None) -> Decoded:
        """The sample's own frame or, if a short stretch around it is lost, the nearest good one."""
        if after and after.mark == sample.mark:
            return after
        if before and sample.mark - before.mark < 1.5 * self.field_ticks:  # the sample is that frame's second field
            return before
        start = self.timeline.seconds(before.mark) if before else 0.0
        end = self.timeline.seconds(after.mark) if after else self.duration
        if not (before or after) or end - start > self._tolerated_loss() + 1 / self.rate + EPSILON:
            raise self.timeline.damaged(sample.mark)
        self._lose(sample.mark)
        return min(filter(None, (before, after)), key=lambda good: abs(good.mark - sample.mark))

    def _tolerated_loss(self) -> float:
        """In seconds. In a slide show, one frame is longer than that."""
        return max(LOST_SECONDS, 2 / self.rate)

    def _lose(self, mark: int) -> None:
        self.damaged |= {mark}
        if len(self.damaged) / self.rate > max(self._tolerated_loss(), LOST_SHARE * self.duration) + EPSILON:
            raise self.timeline.damaged(mark)

    def _first_frame(self, container: Any, stream: Any) -> Decoded:
        """With the mark of the first that should be shown, which is earlier if that one is damaged."""
        lost: list[int] = []
        first = next(decode(self.timeline, container, stream, None, lost.append), None)
        if first is None:
            raise InputError(f"{self.name}: the video is truncated or damaged; it has no frame that decodes.")
        return first._replace(mark=min([first.mark, *lost]))

    def _list_ends(self) -> None:
        timeline = self.timeline
        with demuxing(self.sources[0]) as (container, stream):
            head = list(itertools.islice(self._list(container, stream, None), None if timeline.in_order else SHORT))
            self.listed = timeline.in_order or len(head) < SHORT
            self.rate = (len(head) - 1) / timeline.seconds(max(head)) if max(head) > timeline.origin else 25.0
            if not self.listed:
                # The header's duration is only a place to start looking.
                hint = timeline.mark((container.duration or 0) / av.time_base)
                for _ in self._list(container, stream, max(hint, *head)):
                    pass
            check_complete(self.name, container, stream, self.last_end)
        last = max(self.frames)
        self.duration = (
            timeline.seconds(last + self.frames[last]) if self.frames[last] else timeline.seconds(last) + 1 / self.rate
        )

    def _list_around(self, stretches: list[tuple[float, float]]) -> None:
        if self.listed:
            return
        with demuxing(self.sources[0]) as (container, stream):
            marks = iter(list[int]())
            reached = -1.0
            for start, end in stretches:
                if reached < 0 or start - reached > SHORT / 10 / self.rate:  # a short way on, reading is cheaper
                    marks = self._list(container, stream, self.timeline.mark(start))
                    reached = 0.0
                while reached <= end + REORDER / self.rate and (batch := list(itertools.islice(marks, REORDER))):
                    reached = self.timeline.seconds(min(batch))

    def _list(self, container: Any, stream: Any, target: int | None) -> Iterator[int]:
        previous = None
        for mark, packet in self.timeline.packets(container, stream, target):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                self.last_end = max(self.last_end, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if mark is None:
                continue
            if mark == previous and mark in self.frames:
                self.frames[mark] += packet.duration or 0
                continue
            previous = mark
            if packet.is_keyframe:
                self.keyframes.add(mark)
            if mark >= self.timeline.origin and not packet.is_discard:
                self.frames[mark] = packet.duration or 0
                yield mark
