"""Turns rows into requests, in an order that lets them share the cache."""

from collections import Counter

from tpinfer.batch.rows import Row
from tpinfer.engine.requests import Request, RequestBuilder
from tpinfer.errors import reading
from tpinfer.families.visuals import Library
from tpinfer.planner.prompting import Remarks


def sharing_together(rows: list[Row]) -> list[Row]:
    """Rows on the same media become neighbours, so that the first is still in the cache for the rest."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.locations), []).append(row)
    return [row for group in groups.values() for row in group]


class RowRequests:
    """Keeps each file or URL open until its last row."""

    def __init__(self, builder: RequestBuilder, rows: list[Row], timeout: float | None) -> None:
        self.builder, self.rows, self.library = builder, rows, Library(timeout)
        self.remarks = Remarks(one_of_many=True)
        self.uses = Counter(location for row in rows for location in row.locations)

    def build(self, index: int) -> Request:
        row = self.rows[index]
        try:
            with reading(f"Row {row.id!r}"):
                return self.builder.build(row.turns, row.options, self.library, self.remarks)
        finally:
            self.uses.subtract(row.locations)
            for location in row.locations:
                if not self.uses[location]:
                    self.library.forget(location)
