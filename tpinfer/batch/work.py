"""Takes rows through the engine, preparing the next ones while the model runs."""

from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tpinfer.batch.rows import Row
from tpinfer.engine.session import Request, Session
from tpinfer.errors import reading
from tpinfer.families.compose import Library

AHEAD = 8
#: How long idle ranks wait for a row before they check for a signal.
PATIENCE_SECONDS = 0.25


def sharing_together(rows: list[Row]) -> list[Row]:
    """Rows on the same media become neighbours, so that the first is still in the cache for the rest."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.locations), []).append(row)
    return [row for group in groups.values() for row in group]


class Preparer:
    """On rank 0, a thread fetches, probes, tokenises and plans the next few rows. Other ranks have no rows."""

    def __init__(self, session: Session, rows: list[Row]) -> None:
        self.session, self.rows = session, iter(rows)
        self.library = Library(session.model_options.timeout)
        self.uses = Counter(location for row in rows for location in row.locations)
        self.thread = ThreadPoolExecutor(1)
        self.queue: deque[Future[Request]] = deque()
        for _ in range(AHEAD):
            self._submit()

    def fetch(self, idle: bool) -> Request | None:
        """The next row's request, on every rank, or None if it is not ready."""
        return self.session.receive(lambda: self._next(PATIENCE_SECONDS if idle else 0))

    def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)

    def _next(self, seconds: float) -> Request | None:
        if not wait([self.queue[0]], seconds).done:
            return None
        self._submit()
        return self.queue.popleft().result()

    def _submit(self) -> None:
        if row := next(self.rows, None):
            self.queue.append(self.thread.submit(self._prepare, row))

    def _prepare(self, row: Row) -> Request:
        try:
            with reading(f"Row {row.id!r}"):
                return self.session.request(row.turns, row.sampling, self.library, remarks=False)
        finally:
            self.uses.subtract(row.locations)
            for location in row.locations:
                if not self.uses[location]:
                    self.library.forget(location)
