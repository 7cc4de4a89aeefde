"""Text files as editors save them."""

from pathlib import Path

from tpinfer.errors import InputError


def read_text(path: str | Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends made into newlines."""
    advice = "Save it as UTF-8."
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. {advice}") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text, since it has NUL bytes. {advice}")
    return text
