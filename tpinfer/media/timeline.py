"""Walks a video's packets without decoding them. A frame's mark is its presentation time, in the stream's ticks."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

from tpinfer.errors import InputError

#: Formats whose packets carry no presentation time, or only some of them do.
UNTIMED = ("h264", "hevc", "m4v", "mpegvideo", "mpeg")


@dataclass(frozen=True)
class Timeline:
    name: str
    tick: Fraction
    #: The file is read from its start, and its frames take the packets' marks in rising order.
    in_order: bool
    #: The mark of the first frame that is shown.
    origin: int = 0

    @classmethod
    def of(cls, name: str, container: Any, stream: Any) -> "Timeline":
        reordered_avi = container.format.name == "avi" and bool(stream.codec_context.has_b_frames)
        return cls(name, stream.time_base, container.format.name in UNTIMED or reordered_avi)

    def seconds(self, mark: int) -> float:
        return (mark - self.origin) * self.tick.numerator / self.tick.denominator

    def mark(self, seconds: float) -> int:
        return self.origin + int(seconds / self.tick)

    def damaged(self, mark: int) -> InputError:
        return InputError(f"{self.name}: the video is damaged or truncated near {max(0, self.seconds(mark)):.1f} s.")

    def packets(self, container: Any, stream: Any, target: int | None) -> Iterator[tuple[int | None, Any]]:
        """From the start, or from a keyframe at or before `target`. Other streams' packets come with no mark."""
        count, last, previous = 0, self.origin if target is None else target, None
        step = max(1, round(1 / (stream.guessed_rate or 25) / self.tick))
        for packet in self._seek(container, stream, target):
            if not packet.size:
                continue
            if _skips_data(container, previous, packet):
                raise self.damaged(last)
            previous = packet
            # A recording may begin between keyframes, and nothing before the first one can be shown.
            if packet.stream.index != stream.index or not (count or packet.is_keyframe):
                yield None, packet
                continue
            mark = packet.pts if not self.in_order else packet.dts if container.format.name == "avi" else count * step
            if mark is None or packet.is_corrupt:
                raise self.damaged(last)
            count, last = count + 1, mark
            yield mark, packet

    def _seek(self, container: Any, stream: Any, target: int | None) -> Iterator[Any]:
        """Some containers land after the time asked for, or between keyframes. Then ask for earlier and earlier."""
        back = 0
        while target is not None:
            with suppress(av.error.PermissionError, av.error.EOFError):
                container.seek(target - back, stream=stream)
                packets = container.demux()
                key = next((p for p in packets if p.size and p.stream.index == stream.index and p.is_keyframe), None)
                if key is not None and key.pts is not None and key.pts <= max(target, self.origin):
                    return itertools.chain([key], packets)
            if self.seconds(target - back) < -60:
                raise self.damaged(target)
            back = max(2 * back, int(1 / self.tick), 1)
        return iter(container.demux())


def _skips_data(container: Any, previous: Any, packet: Any) -> bool:
    """Matroska's demuxer steps over damage in silence. It shows as bytes and time that no packet accounts for."""
    if (
        previous is None
        or not container.format.name.startswith("matroska")
        or None in (previous.pts, packet.pts, previous.pos, packet.pos)
    ):
        return False
    lost_seconds = packet.pts * packet.time_base - previous.pts * previous.time_base
    # The slack is for a cluster's header, laced audio, and side data such as an alpha plane.
    slack = (
        64
        + sum(data.data_size for data in previous.iter_sidedata())
        + (0 if previous.stream.type == "video" else 8 * previous.size)
    )
    return bool(lost_seconds > 0.25 and packet.pos - previous.pos - previous.size > slack)
