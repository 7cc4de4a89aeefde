"""Opens a video container so that it can reach no other file or address, and picks its stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av

from tpinfer.errors import InputError
from tpinfer.media import limits
from tpinfer.media.source import Source
from tpinfer.media.timeline import RAW_STREAMS

#: Demuxers that read the one file. Playlists (hls, dash, concat) are not among them.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,ivf,yuv4mpegpipe,nut,rm,wtv,dv"
#: These are here so that such a file is reported as having no video.
AUDIO = "mp3,wav,flac,aac"
DEMUXERS = ",".join((CONTAINERS, *RAW_STREAMS, AUDIO))
OPTIONS = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(limits.FRAME_PIXELS)}


@contextmanager
def demuxing(source: Source) -> Iterator[tuple[Any, Any]]:
    """The container and its main video stream. FFmpeg's errors inside the block become ones that name the file."""
    with source.open() as file:
        try:
            container = av.open(file, options=OPTIONS, metadata_errors="replace")
        except (av.FFmpegError, OSError):
            file.seek(0)
            raise InputError(f"{source.name}: {_why_unreadable(file.read(64))}.") from None
        with container:
            try:
                yield container, _main_stream(source.name, container)
            except av.FFmpegError as error:
                raise InputError(f"{source.name}: the video is damaged or truncated ({error.strerror}).") from None


def _why_unreadable(head: bytes) -> str:
    if head[4:8] == b"ftyp":
        return "the video is truncated or unfinished; its index (moov atom) is missing or damaged"
    if head.startswith((b"\x1aE\xdf\xa3", b"RIFF", b"\x89PNG", b"\xff\xd8", b"GIF8", b"II*", b"MM\0*")):
        return "the file is truncated or damaged; its header cannot be read"
    if head.lstrip().startswith((b"#EXTM3U", b"ffconcat")):
        return "it is a playlist, and tpinfer does not follow a file to other files or addresses"
    return "not a picture or video in a format that tpinfer reads"


def _main_stream(name: str, container: Any) -> Any:
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover]
    if not streams:
        why = (
            "it has only audio, and no video stream"
            if container.streams.audio
            else "it is truncated, or has no video stream"
        )
        raise InputError(f"{name}: {why}.")
    stream = next((stream for stream in streams if stream.disposition & av.stream.Disposition.default), streams[0])
    if stream.codec_context is None:
        raise InputError(f"{name}: there is no decoder for its video codec.")
    limits.check_pixels(name, stream.codec_context.width, stream.codec_context.height, limits.FRAME_PIXELS)
    return stream


def check_complete(name: str, container: Any, stream: Any, last_end: float) -> None:
    """Refuse a file that stops before its own header says that it does. `last_end` is in seconds, over all streams."""
    kind = container.format.name
    entries = stream.index_entries
    if kind.startswith("mov") and len(entries):
        final = entries[len(entries) - 1]
        cut = final.pos + final.size > container.size
        promised = float((stream.duration or 0) * stream.time_base)
    else:
        # FFmpeg shortens an AVI's duration to suit the file's size, but leaves its frame count.
        promised = (
            float(stream.frames * stream.time_base) if kind == "avi" else (container.duration or 0) / av.time_base
        )
        cut = kind.startswith(("matroska", "avi", "flv")) and last_end < promised - min(1.0, max(0.2, promised / 20))
    if cut:
        raise InputError(
            f"{name}: the video is truncated or damaged; it stops at {last_end:.1f} s of {promised:.1f} s."
        )
