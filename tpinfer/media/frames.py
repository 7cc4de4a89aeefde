"""Videos that are a run of pictures: animations, folders and lists."""

from collections.abc import Generator, Sequence
from pathlib import Path

from PIL import Image, ImageOps, ImageSequence

from tpinfer import cancellation, log
from tpinfer.errors import InputError
from tpinfer.locations import natural_order
from tpinfer.media import limits
from tpinfer.media.base import Clip, Sample
from tpinfer.media.fence import Fence
from tpinfer.media.picture import Picture, decoding, open_picture, to_rgb
from tpinfer.media.source import Source, open_source

#: Frames a second for pictures that carry no times, as in qwen-vl-utils.
LIST_RATE = 2.0


class Animation(Clip):
    def __init__(self, first: Picture) -> None:
        self.name = first.name
        self.sources = first.sources
        self.width = first.width
        self.height = first.height
        limits.check_pixels(self.name, self.width, self.height, limits.FRAME_PIXELS)
        self.samples = []
        elapsed = 0
        with decoding(self.sources[0]) as image:
            for index, frame in enumerate(ImageSequence.Iterator(image)):
                if index >= limits.SAMPLED_FRAMES:
                    raise InputError(f"{self.name}: it has more than the limit of {limits.SAMPLED_FRAMES:,} frames.")
                cancellation.check()
                limits.check_pixels(self.name, *frame.size, limits.FRAME_PIXELS)  # a GIF's canvas can grow
                frame.load()  # WebP gives a frame's duration only then
                self.samples.append(Sample(elapsed / 1000, index))
                shown = frame.info.get("duration", 0)
                elapsed += shown if shown > 10 else 100  # browsers treat the shortest delays so
        self.duration = elapsed / 1000

    def read(self, samples: Sequence[Sample]) -> Generator[Image.Image]:
        with decoding(self.sources[0]) as image:
            for sample in samples:
                for index in range(min(image.tell() + 1, sample.mark), sample.mark + 1):  # each builds on the last
                    cancellation.check()
                    image.seek(index)
                yield ImageOps.pad(to_rgb(ImageOps.exif_transpose(image)), (self.width, self.height))


class FrameList(Clip):
    def __init__(self, name: str, sources: list[Source], rate: float | None, is_already_sampled: bool) -> None:
        if not sources:
            raise InputError(f"{name}: there are no pictures in it.")
        self.name = name
        self.sources = sources
        self.is_already_sampled = is_already_sampled
        self.samples = [Sample(index / (rate or LIST_RATE), index) for index in range(len(sources))]
        self.duration = len(sources) / (rate or LIST_RATE)
        first = self._picture(0, check=True)
        self.width = first.width
        self.height = first.height

    def with_times(self, times: Sequence[float]) -> "FrameList":
        """The last frame lasts as long as the one before it."""
        if len(times) != len(self.samples):
            raise InputError(f"{self.name}: frame_times has {log.plural(len(times), 'time')}.", option="frame_times")
        last_length = times[-1] - times[-2] if len(times) > 1 else 1 / LIST_RATE
        samples = [Sample(time, index) for index, time in enumerate(times)]
        return self.with_changes(samples=samples, duration=times[-1] + last_length, is_uneven=True)

    def _picture(self, index: int, check: bool) -> Picture:
        picture = open_picture(self.sources[index], check)
        if picture is None:
            raise InputError(f"{self.sources[index].name}: not a picture, so it cannot be a frame of a video.")
        return picture

    def read(self, samples: Sequence[Sample]) -> Generator[Image.Image]:
        for sample in samples:
            cancellation.check()
            # A frame of another size is fitted to the first, as a player would show it.
            yield ImageOps.pad(self._picture(sample.mark, check=False).read(), (self.width, self.height))


def frame_files(folder: Path, fence: Fence | None = None) -> list[Path]:
    """The pictures in a folder, in natural order. Hidden files and such as Thumbs.db are passed over."""
    files = [file for file in folder.iterdir() if file.is_file() and not file.name.startswith(".")]
    if len(files) > limits.FOLDER_FRAMES:
        raise InputError(f"{folder}: {len(files):,} files is more than the limit of {limits.FOLDER_FRAMES:,} frames.")
    # A file that is named like a picture and is none stays in, to be reported and not silently dropped.
    named = Image.registered_extensions()
    pictures = [file for file in files if file.suffix.lower() in named or _is_picture(file, fence)]
    if len(pictures) < len(files):
        log.note(f"{folder}: left out {log.plural(len(files) - len(pictures), 'file')} that held no picture.")
    return sorted(pictures, key=natural_order)


def _is_picture(file: Path, fence: Fence | None) -> bool:
    cancellation.check()
    return file.stat().st_size > 0 and open_picture(open_source(file, None, fence), check=False) is not None
