"""Paths and URLs as users write them. It imports no torch."""

import glob
import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tpinfer.errors import InputError

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
#: A file up to their product in size is read whole for its digest.
NUM_SAMPLES, SAMPLE_BYTES = 64, 2**14


def local_path(location: Any) -> str | None:
    if not isinstance(location, str | os.PathLike):
        return None
    text = str(location)
    if text.lower().startswith("file://"):
        # qwen-vl-utils' users put a path after the scheme as it is; browsers escape it.
        raw = text[len("file://") :].removeprefix("localhost")
        return raw if os.path.exists(raw) else unquote(raw)
    if os.path.exists(text):
        return text
    return None if is_url(text) else os.path.expanduser(text)


def cache_folder() -> Path:
    """For a user with no home, this is a folder that cannot be made."""
    home = os.path.expanduser("~")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(os.devnull if home == "~" else home, ".cache"), "tpinfer")


def is_url(text: str) -> bool:
    scheme, found, _ = text.partition("://")
    return text[:5].lower() == "data:" or bool(found and scheme.isalnum())


def is_upload_id(location: Any) -> bool:
    """Whether it has the form of the id that a server gives an uploaded file."""
    return isinstance(location, str) and bool(re.fullmatch(r"file-[\w-]{1,64}", location))


def require_writable_folder(path: str) -> None:
    """For a file that is written only after the work, so that a mistake in its name does not wait for that."""
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise InputError(f"{path} cannot be written, since its folder is missing or read-only.")


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """frame2 before frame10."""
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path).casefold()))
    ], str(path)


def located(folder: Path, location: Any) -> Any:
    """A path in a file is relative to that file. A name such as `~` or `data:a.png` is a file's if there is one."""
    if isinstance(location, list | tuple):
        return [located(folder, frame) for frame in location]
    if not isinstance(location, str) or not location:
        return location
    if (is_url(location) or location.startswith("~")) and not os.path.lexists(os.path.join(folder, location)):
        return os.path.expanduser(location)
    return str(folder / location)


def sampled_digest(path: str) -> str | None:
    """Of pieces from all through the file. None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = range(0, size, max(SAMPLE_BYTES, size // NUM_SAMPLES))
            pieces = [os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts]
    except OSError:
        return None
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def subtitles_beside(path: str, with_languages: bool = True) -> list[str]:
    """Return such as talk.srt for talk.mp4, and then such as talk.en.srt. The second kind needs the folder's list."""
    stem = str(Path(path).with_suffix(""))
    found = [name + suffix for name in (stem, path) for suffix in SUBTITLE_SUFFIXES if Path(name + suffix).is_file()]
    if found or not with_languages:
        return found
    language = re.compile(r"\.[a-zA-Z]{2,3}([-_]\w+)?(\.[a-z]+)?")
    names = sorted(name for name in glob.glob(f"{glob.escape(stem)}.*") if name.lower().endswith(SUBTITLE_SUFFIXES))
    return [name for name in names if name.rindex(".") == len(stem) or language.fullmatch(name[len(stem) : -4])]
