"""Where bytes come from: a path, a URL, or the program's memory. All but a path end up in a temporary file."""

import base64
import binascii
import hashlib
import io
import os
import re
import stat
import string
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, BinaryIO
from urllib.parse import unquote_to_bytes

import requests
from PIL.Image import Image

from tpinfer import cancellation
from tpinfer.errors import InputError, reading
from tpinfer.locations import is_upload_id, local_path
from tpinfer.log import MIB, size_text
from tpinfer.media import limits
from tpinfer.media.fence import Fence
from tpinfer.media.in_memory import is_array, to_image
from tpinfer.media.spool import Spooled, adopt, spool

BYTES = (bytes, bytearray, memoryview)
#: For base64.
URL_SAFE_DIGITS = bytes.maketrans(b"-_", b"+/")
NOT_DIGITS = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))


@dataclass
class Source:
    name: str
    #: Equal only for equal content.
    identity: str
    #: None for content that was fetched, which has to be sent to the other ranks.
    path: str | None = None
    #: Its path has passed a fence, and must not turn into a link to somewhere else afterwards.
    is_fenced: bool = False
    #: Of fetched content: its size, and where this rank keeps it once it has it.
    size: int = 0
    spooled: Spooled | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "spooled": None}

    def open(self) -> BinaryIO:
        try:
            if self.spooled:
                return self.spooled.open()
            file = open(os.open(str(self.path), os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}.") from None
        if self.is_fenced and os.readlink(f"/proc/self/fd/{file.fileno()}") != self.path:
            file.close()
            raise InputError(f"{self.name}: it was replaced while it was being read.")
        return file


def open_source(location: Any, timeout: float | None = None, fence: Fence | None = None) -> Source:
    cancellation.check()
    if is_array(location):
        return _image(to_image(location))
    if isinstance(location, Image):
        return _image(location)
    if isinstance(location, BYTES):
        return _spool("bytes in memory", [bytes(location)])
    if not isinstance(location, str | os.PathLike) or not str(location):
        raise InputError(f"Media must be a path, a URL, bytes, a PIL image or an array, not {location!r:.60}.")
    text = str(location)
    if fence and fence.find_upload and is_upload_id(text):
        return fence.find_upload(text)
    path = local_path(text)
    if path:
        return _fenced_file(text, path, fence) if fence else _file(text, path)
    if text[:5].lower() == "data:":
        return _data_url(text)
    if text.lower().startswith(("http://", "https://")):
        return _download(text, min(timeout or limits.DOWNLOAD_SECONDS, limits.DOWNLOAD_SECONDS), fence)
    raise InputError(f"{text}: only file://, data:, http:// and https:// URLs are read.")


def adopted(name: str, file: IO[bytes]) -> Source:
    """Return a source for a temporary file, whose content it keeps after the file is closed."""
    file.seek(0)
    digest = hashlib.sha256()
    for chunk in chunks(file):
        digest.update(chunk)
    return Source(name, digest.hexdigest(), size=file.tell(), spooled=adopt(file))


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(8 * MIB), b"")


def _image(image: Image) -> Source:
    name = "an image in memory"
    with io.BytesIO() as file:
        lossless = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        with reading(name):  # PIL reads lazily, so the image's file may turn out to be closed or cut short
            image.save(file, lossless, exif=image.getexif(), compress_level=1)
        file.seek(0)
        return _spool(name, chunks(file))


def _file(name: str, path: str) -> Source:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', error)}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{name}: not a regular file. A pipe or device cannot be read twice; save it to a file.")
    if not status.st_size:
        raise InputError(f"{name}: the file is empty.")
    path = os.path.realpath(path)
    # A copy can keep the size and the modification time, but not the inode's change time.
    return Source(name, f"{path}:{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}", path)


def _fenced_file(name: str, path: str, fence: Fence) -> Source:
    real_path = fence.real_path(name, path)
    return replace(_file(name, real_path), path=real_path, is_fenced=True)


def _spool(name: str, content: Iterable[bytes]) -> Source:
    digest = hashlib.sha256()

    def checked() -> Iterator[bytes]:
        size = 0
        for chunk in content:
            cancellation.check()
            size += len(chunk)
            _check_size(name, size)
            digest.update(chunk)
            yield chunk

    spooled = spool(checked())
    if not spooled.size:
        raise InputError(f"{name}: the file is empty.")
    return Source(name, digest.hexdigest(), size=spooled.size, spooled=spooled)


def _check_size(name: str, size: int) -> None:
    if size > limits.DOWNLOAD_BYTES:
        raise InputError(f"{name}: larger than the download limit of {size_text(limits.DOWNLOAD_BYTES)}.")


def frames_in_data_url(url: str) -> list[str]:
    """vLLM's clients send a video as `data:video/jpeg;base64,FRAME,FRAME,...`. Empty for any other URL."""
    header, _, payload = url.partition(",")
    if not re.fullmatch(r"data:video/(jpe?g|png|webp);base64", header, re.IGNORECASE):
        return []
    return [f"{header},{frame}" for frame in payload.split(",") if frame.strip()]


def _data_url(url: str) -> Source:
    header, _, payload = url.partition(",")
    name = f"{header[:40]},..."
    content = _unquoted(payload)
    try:
        return _spool(name, _from_base64(content) if header.endswith("base64") else content)
    except binascii.Error:
        raise InputError(f"{name}: not valid base64.") from None


# Python's decoders keep every other thread waiting while they work, so they are given a slice at a time.


def _unquoted(text: str) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        stop = start + MIB
        cut_escape = text.find("%", stop - 2, stop)
        stop = stop if cut_escape < 0 else cut_escape
        yield unquote_to_bytes(text[start:stop])
        start = stop


def _from_base64(slices: Iterable[bytes]) -> Iterator[bytes]:
    """Decode either alphabet, with or without padding and line ends."""
    digits = b""
    for content in slices:
        digits += content.translate(URL_SAFE_DIGITS, delete=NOT_DIGITS)
        num_whole = len(digits) // 4 * 4
        yield base64.b64decode(digits[:num_whole])
        digits = digits[num_whole:]
    yield base64.b64decode(digits + b"==")


def _download(url: str, seconds: float, fence: Fence | None) -> Source:
    too_slow = InputError(f"{url}: timed out; the server sent less than a megabyte in {seconds:g} s.")

    def body(response: requests.Response) -> Iterator[bytes]:
        # A socket's own timeout never fires on a server that trickles, so a timer closes the connection.
        stream = response.iter_content(MIB)
        while True:
            timer = threading.Timer(seconds, response.raw.shutdown)
            started = time.monotonic()
            timer.start()
            try:
                chunk = next(stream, None)
            finally:
                timer.cancel()
                if time.monotonic() - started >= seconds:
                    raise too_slow
            if chunk is None:
                return
            if fence:
                fence.count_bytes(url, len(chunk))
            yield chunk

    settings: dict[str, Any] = {"headers": {"User-Agent": "tpinfer"}, "hooks": {"response": _skip_redirect_body}}
    try:
        with (
            fence.session() if fence else requests.Session() as session,
            session.get(url, stream=True, timeout=seconds, **settings) as response,
        ):
            if not response.ok:
                raise InputError(f"{url}: the server answered {response.status_code} {response.reason}.")
            _check_size(url, int(response.headers.get("Content-Length", 0)))
            return _spool(url, body(response))
    except InputError:
        raise
    except requests.Timeout:
        raise too_slow from None
    except requests.exceptions.ChunkedEncodingError:
        raise InputError(f"{url}: the download is truncated; the connection closed early.") from None
    except (OSError, ValueError) as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:
            cause = inner
        raise InputError(f"{url}: could not be fetched: {cause}.") from None


def _skip_redirect_body(response: requests.Response, **_: Any) -> None:
    """requests would read it into memory, however long it is."""
    if response.is_redirect:
        response.raw.close()
