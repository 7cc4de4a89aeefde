import resource
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.clips import noise
from tests.support.ranks import on_ranks
from tpinfer.errors import InputError
from tpinfer.media import Picture, open_media

UPRIGHT = noise(64, 48)


def assert_shows(path, expected=UPRIGHT):
    picture = open_media(path)
    image = picture.read()
    assert isinstance(picture, Picture) and image.mode == "RGB"
    assert image.size == (picture.width, picture.height) == expected.size
    assert np.abs(np.asarray(image, int) - np.asarray(expected)).mean() < 10


@pytest.mark.parametrize(
    ("form", "mode"),
    [
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("PNG", "P"),
        ("WEBP", "RGB"),
        ("AVIF", "RGB"),
        ("BMP", "RGB"),
        ("TIFF", "CMYK"),
    ],
)
def test_formats_and_colour_modes_under_a_misleading_name(form, mode, tmp_path):
    (UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)).save(tmp_path / "a.mp4", form)
    assert_shows(tmp_path / "a.mp4")


def test_heic(tmp_path):
    writer = pytest.importorskip("pillow_heif")
    writer.from_pillow(UPRIGHT).save(tmp_path / "a")
    assert_shows(tmp_path / "a")


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(form, orientation, tmp_path):
    stored = UPRIGHT.copy()
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / "a", form, exif=stored.getexif().tobytes())
    assert_shows(tmp_path / "a", ImageOps.exif_transpose(stored))
    assert_shows(stored, ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(form, tmp_path):
    grey = UPRIGHT.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "a", form)
    assert_shows(tmp_path / "a", grey.convert("RGB"))


@pytest.mark.parametrize(
    ("mode", "settings"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("RGB", {"transparency": (0, 0, 0)})]
)
def test_transparency_is_white(mode, settings, tmp_path):
    Image.new(mode, (8, 8)).save(tmp_path / "a.png", **settings)
    assert_shows(tmp_path / "a.png", Image.new("RGB", (8, 8), "white"))


def test_a_phones_two_frame_jpeg_is_a_picture(tmp_path):
    UPRIGHT.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[noise(64, 48, 1)])
    assert_shows(tmp_path / "a.jpg")


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF"])
def test_a_truncated_picture_is_refused_when_it_is_opened(form, tmp_path):
    noise(300, 200).save(path := tmp_path / "cut", form)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"cut: .*truncated"):
        open_media(path)


def open_under_a_cap(paths):
    with open("/proc/self/statm") as status:
        held = int(status.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 300 * 2**20,) * 2)
    for path in paths:
        with pytest.raises(InputError, match="limit of"):
            open_media(path)


def test_huge_headers_are_refused_without_filling_memory(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    for side in (17_000, 60_000):
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        (tmp_path / f"{side}.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000)))
        )
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(1000))
    on_ranks(1, open_under_a_cap, list(tmp_path.iterdir()))


def test_public_samples(shared):
    first, sixth = (open_media(shared(f"media/Landscape_{number}.jpg")).read() for number in (1, 6))
    assert np.abs(np.asarray(first, int) - np.asarray(sixth)).mean() < 5
    assert open_media(shared("media/sample_still_photo.heic")).read().size == (1080, 1920)
