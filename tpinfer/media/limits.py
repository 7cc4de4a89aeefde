"""Limits on input, set well above real use, so that a hostile or broken file is refused before it fills memory."""

from tpinfer.errors import InputError

PICTURE_PIXELS = 250_000_000  # a 200-megapixel phone photo passes
FRAME_PIXELS = 8192 * 8192
SAMPLED_FRAMES = 20_000
#: Frames that are looked at for changes: 100 hours, at one a second.
SKIMMED_FRAMES = 360_000
#: Pages of one document in one question, and in a TIFF at all. Then the time that reading a PDF's page may take.
SHOWN_PAGES, TIFF_PAGES, PAGE_SECONDS = 1000, 10_000, 60
SUBTITLE_BYTES = 16 * 2**20
FOLDER_FRAMES = 200_000
DOWNLOAD_BYTES = 16 * 2**30
#: For a server to answer, and then for each further megabyte.
DOWNLOAD_SECONDS = 60.0
#: For one request to a server: all its downloads, and all its frames that come in lists, each of which is opened.
REQUEST_DOWNLOAD_BYTES, REQUEST_FRAMES = 4 * 2**30, 2048
REQUEST_SPEECH_SECONDS = 6 * 3600


def check_pixels(name: str, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise InputError(f"{name}: {width}x{height} is more than the limit of {limit:,} pixels.")


def check_resized(name: str, size: tuple[int, int], limit: int) -> None:
    width, height = size
    if width * height > limit:
        raise InputError(f"{name}: it would be resized to {width}x{height}, more than the limit of {limit:,} pixels.")
