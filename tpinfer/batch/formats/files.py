"""The pictures, documents and videos in folders, or that match globs."""

import glob
import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.locations import natural_order

DATA = (".jsonl", ".ndjson", ".parquet", ".log", ".out", ".md", ".db", ".srt", ".ini")
#: The system's table of types has these wrong.
DOUBTFUL = (".ts", ".3gp", ".mts", ".mxf", ".asf", ".rm")


def is_media(name: str) -> bool | None:
    """None if the name does not say."""
    kind = mimetypes.guess_type(f"./{name}")[0]
    if name.lower().endswith(DATA):
        return False
    return (
        None
        if kind is None or name.lower().endswith(DOUBTFUL)
        else kind.startswith(("image", "video", "application/pdf"))
    )


def find(inputs: Sequence[str]) -> tuple[Path, list[str]]:
    """A folder, and the files' paths within it, which are their ids."""
    if len(inputs) == 1 and os.path.isdir(inputs[0]):
        return Path(inputs[0]), _matching(inputs[0], "**", Path(inputs[0]))
    names = []
    for given in inputs:
        pattern = f"{glob.escape(given)}/**" if os.path.isdir(given) else given
        names += [given] if os.path.isfile(given) else _matching(given, pattern, Path())
    return Path(), list(dict.fromkeys(names))


def _matching(given: str, pattern: str, folder: Path) -> list[str]:
    names = [name for name in glob.iglob(pattern, root_dir=folder, recursive=True) if (folder / name).is_file()]
    if not names and not os.path.isdir(given):
        raise InputError(f"{given}: no such file, and no file matches it.")
    kept = [name for name in names if is_media(name) is not False]
    if len(kept) < len(names):
        log.note(f"{given}: left out {log.plural(len(names) - len(kept), 'file')} of text or other data.")
    return sorted(kept, key=lambda name: natural_order(Path(name)))
