"""Files and URLs to upright RGB frames with their times. Knows no model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpinfer.media.base import Clip, Media, Sample
from tpinfer.media.frames import Animation, FrameList, frame_files
from tpinfer.media.in_memory import is_array
from tpinfer.media.picture import Picture, open_picture, starts_a_stream
from tpinfer.media.source import BYTES, Source, frames_in_data_url, local_path, open_source
from tpinfer.media.video import Video

__all__ = ["Clip", "Media", "Picture", "Sample", "Source", "open_media"]


def open_media(location: Any, frame_rate: float | None = None, timeout: float | None = None) -> Media:
    """Open a path, URL, folder, list of frames, bytes, PIL image or array. The content decides the kind."""
    if is_array(location) and location.ndim == 4:
        location = list(location)
    if isinstance(location, str) and (frames := frames_in_data_url(location)):
        location = frames
    if isinstance(location, Sequence) and not isinstance(location, (str, *BYTES)):
        sources = [open_source(frame, timeout) for frame in location]
        return FrameList(f"a list of {len(sources)} frames", sources, frame_rate, is_already_sampled=True)
    if (path := local_path(location)) and Path(path).is_dir():
        sources = [open_source(file, timeout) for file in frame_files(Path(path))]
        return FrameList(str(location), sources, frame_rate, is_already_sampled=False)
    source = open_source(location, timeout)
    picture = open_picture(source)
    if picture is None or starts_a_stream(source):
        return Video(source)
    return Animation(picture) if picture.animated else picture
