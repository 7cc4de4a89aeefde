"""Records and their line numbers, from JSONL or from CSV as spreadsheets export it."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from tpinfer.errors import InputError
from tpinfer.options import RequestOptions
from tpinfer.text import parse_json

Record = tuple[int, dict[str, Any]]
SETTINGS = RequestOptions.names()
#: A cell in one of these holds text, or for the first two a JSON list of texts.
TEXT_SETTINGS = ("stop", "choice", "regex")


class LineError(InputError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_records(text: str) -> Iterator[Record]:
    if re.match(r"\s*\[\s*[{\]]", text):
        raise LineError(1, "this is one JSON list. Put each object on a line of its own (JSONL).")
    return _json_lines(text) if text.lstrip().startswith("{") else _csv_rows(text)


def _json_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines, which also splits inside strings
        if line := line.strip().removeprefix("\ufeff"):  # files joined by cat have a mark at each seam
            try:
                record = parse_json(line)
            except json.JSONDecodeError as error:
                raise LineError(number, f"not a whole JSON object ({error.msg}, column {error.colno}).") from None
            if not isinstance(record, dict):
                raise LineError(number, "not a JSON object.")
            yield number, record


def _csv_rows(text: str) -> Iterator[Record]:
    csv.field_size_limit(len(text) + 1)
    lines = io.StringIO(text).readlines()
    above, delimiter, names = _header(lines)
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 2
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cell and not name for cell, name in zip(cells, names + [""] * len(cells))):
                raise LineError(
                    number, f"a cell has no column name. Put quotes around text that contains {delimiter!r}."
                )
            if any(cells) and list(map(_column, cells)) != names:
                yield number, {name: _cell(name, cell, number) for name, cell in zip(names, cells) if cell}
            number = above + 2 + reader.line_num
    except csv.Error as error:
        raise LineError(number, f"a quote is unclosed or out of place ({error}).") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that has an `id` column, with whichever delimiter shows it. A title may stand above it."""
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            names = list(map(_column, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if "id" in names and {"prompt", "media", "messages"} & set(names):
                if repeated := next((name for name in names if name and names.count(name) > 1), None):
                    raise LineError(index + 1, f"there are two columns named {repeated}.")
                return index, delimiter, names
    raise LineError(1, "neither JSONL, nor CSV with columns named id and prompt, media or messages.")


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _cell(name: str, cell: str, line: int) -> Any:
    if name in SETTINGS and name not in TEXT_SETTINGS and re.fullmatch(r"0,\d+|\d+,\d\d?", cell):
        return cell.replace(",", ".")  # a decimal comma; 1,000 could be either, and is refused later
    if name == "messages" or (name in ("media", "stop", "choice") and re.match(r'\[\s*["\]]', cell)):
        try:
            return parse_json(cell)
        except json.JSONDecodeError as error:
            raise LineError(line, f"the {name} cell is not valid JSON ({error.msg}).") from None
    return [path.strip() for path in cell.split("\n") if path.strip()] if name == "media" else cell
