"""Video files. Frames are known by their packets' presentation times; the header's count, rate and start are ignored."""

import heapq
import itertools
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

import av
import torch
from PIL.Image import Image

from tpinfer.errors import InputError
from tpinfer.media import limits
from tpinfer.media.base import Clip, Sample, Stretch, between, even_times
from tpinfer.media.container import check_complete, demuxing
from tpinfer.media.display import Display, ToneMapper
from tpinfer.media.source import Source

#: A video with up to this many frames is listed whole. A longer one is listed around the times that are wanted.
SHORT = 2000
#: No decoder holds frames back by more than this, so a listing is complete this many packets behind its end.
REORDER = 32
#: Formats whose packets carry no presentation time, or none that can be sought.
UNTIMED = ("h264", "hevc", "m4v", "mpegvideo", "mpeg")


class Video(Clip):
    def __init__(self, source: Source) -> None:
        self.name, self.sources = source.name, [source]
        self.marks: set[int] = set()  # of every frame seen so far, in the stream's time base
        self.keyframes: list[int] = []
        with demuxing(source) as (container, stream):
            self.tick = stream.time_base
            #: Such a file is read from its start, and its frames are given the packets' times in order.
            self.in_order = container.format.name in UNTIMED or (
                container.format.name == "avi" and bool(stream.codec_context.has_b_frames)
            )
            first = next((frame for _, frame in self._decode(container, stream, None)), None)
            if first is None:
                raise InputError(f"{self.name}: the video is truncated or damaged; it has no frame that decodes.")
            self.display = Display(first, stream.sample_aspect_ratio)
            self.width, self.height = self.display.size
            limits.check_pixels(self.name, self.width, self.height, limits.FRAME_PIXELS)
            self.origin = first.pts if not self.in_order else 0
        self._find_end()

    def _find_end(self) -> None:
        self.last_end, self.final_length = 0.0, (0, 0)
        with demuxing(self.sources[0]) as (container, stream):
            packets = self._packets(container, stream, None)
            head = list(packets if self.in_order else itertools.islice(packets, SHORT))
            self.listed = self.in_order or len(head) < SHORT
            self.origin = min(self.marks) if self.in_order else self.origin
            if not self.listed:
                self.rate = float(len(head) / (max(1, max(self.marks) - self.origin) * self.tick))
                hint = (stream.start_time or 0) + int((container.duration or 0) / av.time_base / self.tick)
                for _ in self._packets(container, stream, max(hint, max(self.marks))):
                    pass
            if not (samples := self.samples):
                raise InputError(f"{self.name}: the video is truncated or damaged; it has no frame that decodes.")
            check_complete(self.name, container, stream, self.last_end)
        typical = samples[-1].time / (len(samples) - 1) if len(samples) > 1 and self.listed else 1 / 25
        self.duration = samples[-1].time + (float(self.final_length[1] * self.tick) or typical)

    @property
    def samples(self) -> list[Sample]:  # type: ignore[override]
        above, below = self.tick.as_integer_ratio()
        return [
            Sample((mark - self.origin) * above / below, mark) for mark in sorted(self.marks) if mark >= self.origin
        ]

    def count(self, start: float, end: float) -> int:
        if not self.listed and (end - start) * self.rate > SHORT:
            return round((end - start) * self.rate)
        self._list([(start, end)])
        return super().count(start, end)

    def candidates(self, stretch: Stretch, count: int) -> list[Sample]:
        if not self.listed:
            self._list([(stretch.start, stretch.start), (stretch.end, stretch.end)])
            ends = between(self.samples, stretch.start, stretch.end)
            self._list([(time, time) for time in even_times(ends[0].time, ends[-1].time, count)])
        return super().candidates(stretch, count)

    def _list(self, stretches: list[tuple[float, float]]) -> None:
        """Learn the frames in and around each stretch, without decoding any."""
        if self.listed:
            return
        with demuxing(self.sources[0]) as (container, stream):
            for start, end in stretches:
                last, beyond = self.origin + end / self.tick, 0
                for mark, _ in self._packets(container, stream, self.origin + int(start / self.tick)):
                    if (beyond := beyond + (mark > last)) > REORDER:
                        break

    def _packets(self, container: Any, stream: Any, target: int | None) -> Iterator[tuple[int, Any]]:
        """Video packets and their marks, from the start or from a keyframe at or before `target`. Notes each."""
        packets, count, previous = self._seek(container, stream, target), 0, None
        # Raw streams have no times at all, and then each frame lasts as long as the codec's own rate says.
        step = max(1, round(1 / (stream.guessed_rate or 25) / self.tick))
        for packet in packets:
            if not packet.size:
                continue
            if packet.pts is not None or packet.dts is not None:
                end = (packet.dts if packet.pts is None else packet.pts) + (packet.duration or 0)
                self.last_end = max(getattr(self, "last_end", 0), float(end * packet.time_base))
            if packet.stream.index == stream.index:
                mark = packet.pts
                if self.in_order:
                    mark = packet.dts if container.format.name == "avi" else count * step
                count += 1
                if (
                    packet.is_corrupt
                    or (mark is None and not packet.is_discard)
                    or _skips_data(container, previous, packet)
                ):
                    raise self._damaged(mark if mark is not None else max(self.marks, default=0))
                if not packet.is_discard:
                    self.marks.add(mark)
                    self.final_length = max(getattr(self, "final_length", (0, 0)), (mark, packet.duration or 0))
                if packet.is_keyframe and mark not in self.keyframes[-1:]:
                    self.keyframes.insert(bisect_right(self.keyframes, mark), mark)
                yield mark, packet
            previous = packet

    def _seek(self, container: Any, stream: Any, target: int | None) -> Iterator[Any]:
        """Some containers land after the time asked for, or between keyframes. Then ask for earlier and earlier."""
        back = 0
        while target is not None:
            with suppress(av.PermissionError, av.EOFError):
                container.seek(target - back, stream=stream)
                packets = container.demux()
                key = next((p for p in packets if p.size and p.stream.index == stream.index and p.is_keyframe), None)
                if key is not None and key.pts is not None and key.pts <= max(target, self.origin):
                    return itertools.chain([key], packets)
            if target - back < self.origin - 60 / self.tick:
                raise self._damaged(target)
            back = max(2 * back, int(1 / self.tick), 1)
        return iter(container.demux())

    def _decode(self, container: Any, stream: Any, target: int | None) -> Iterator[tuple[int, Any]]:
        waiting: list[int] = []
        started = False
        for mark, packet in itertools.chain(self._packets(container, stream, target), [(0, None)]):
            # A recording may begin between keyframes, and nothing before the first one can be shown.
            if not (started := started or packet is None or packet.is_keyframe):
                self.marks.discard(mark)
                continue
            if self.in_order and packet is not None:
                heapq.heappush(waiting, mark)
            try:
                frames = stream.codec_context.decode(packet)
            except av.InvalidDataError:
                raise self._damaged(mark if packet is not None else max(self.marks)) from None
            for frame in frames:
                own = heapq.heappop(waiting) if waiting else frame.pts
                if frame.is_corrupt:
                    raise self._damaged(own)
                yield own, frame

    def _damaged(self, mark: int) -> InputError:
        time = max(0, float((mark - getattr(self, "origin", mark)) * self.tick))
        return InputError(f"{self.name}: the video is damaged or truncated near {time:.1f} s.")

    def read(self, samples: Sequence[Sample]) -> Generator[Image]:
        tone_mapper = ToneMapper()
        with demuxing(self.sources[0]) as (container, stream):
            stream.codec_context.thread_count = min(torch.get_num_threads(), 8)
            frames, at, frame = self._decode(container, stream, None), self.origin, None
            for sample in samples:
                # Decoding on is cheaper than seeking, unless a keyframe lies between here and there.
                key = self.keyframes[max(0, bisect_right(self.keyframes, sample.mark) - 1)] if self.keyframes else at
                if key > at and not self.in_order:
                    frames, frame = self._decode(container, stream, key), None
                while frame is None or at < sample.mark:
                    at, frame = next(frames, (None, None))
                    if at is None or at > sample.mark:
                        raise self._damaged(sample.mark)
                yield self.display.show(frame, tone_mapper)


def _skips_data(container: Any, previous: Any, packet: Any) -> bool:
    """Matroska's demuxer steps over damage in silence. It shows as bytes and time that no packet accounts for."""
    if (
        previous is None
        or not container.format.name.startswith("matroska")
        or None in (previous.pts, previous.pos, packet.pos)
    ):
        return False
    lost_time = packet.pts * packet.time_base - previous.pts * previous.time_base
    return bool(packet.pos - previous.pos - previous.size > 512 + previous.size // 2 and lost_time > 0.25)
