"""A video's sound, in one channel, on the clock of its frames."""

from contextlib import suppress

import av
import numpy as np

from tpinfer import cancellation, log
from tpinfer.media.container import demuxing
from tpinfer.media.video import Video

#: Samples a second, as speech models take them.
RATE = 16_000
#: A piece of sound that starts this close to the end of the one before simply follows it. Containers round their times.
SEAM_SAMPLES = RATE // 20


def read_sound(video: Video, start: float, end: float) -> np.ndarray:
    """Return float32 samples. Where the file has no sound, they are silent."""
    sound = np.zeros(round((end - start) * RATE), np.float32)
    with demuxing(video.sources[0]) as (container, _):
        stream = container.streams.best("audio")
        if start > 1 and not video.timeline.in_order:
            with suppress(av.FFmpegError):  # it is then read from its start
                container.seek(int((video.start_time + start - 1) * av.time_base))
        resampler = av.AudioResampler("flt", "mono", RATE)
        form = None
        place = -round(start * RATE)
        for packet in container.demux(stream):
            cancellation.check()
            try:
                frames = packet.decode()
            except av.FFmpegError:
                log.note_once(f"{video.name}: some of its sound could not be decoded, and is taken for silence.")
                continue
            for frame in frames:
                if frame.time is not None:
                    stated = round((frame.time - video.start_time - start) * RATE)
                    place = stated if abs(stated - place) > SEAM_SAMPLES else place
                if form != (frame.format.name, frame.layout.name, frame.rate):  # a broadcast changes from show to show
                    form = (frame.format.name, frame.layout.name, frame.rate)
                    resampler = av.AudioResampler("flt", "mono", RATE)
                frame.pts = None
                for piece in resampler.resample(frame):
                    samples = piece.to_ndarray()[0][max(0, -place) : max(0, len(sound) - place)]
                    sound[max(0, place) :][: len(samples)] = samples
                    place += piece.samples
            if place >= len(sound):
                break
    return sound
