"""What a rank that has a core does in a step, when its replica is the only one."""

from collections.abc import Callable

from tpinfer.engine.core import Core
from tpinfer.engine.generation import StepOutput
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.ranks.inbox import Abort, Add, Reject
from tpinfer.engine.ranks.reports import Load, Report
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import Stopped, TpinferError

IsWanted = Callable[[StepOutput], bool]


class FirstStage:
    """`add`, `reject` and `abort` are for any thread of rank 0. One thread steps."""

    def __init__(self, core: Core) -> None:
        self.core, self.runner = core, core.runner
        #: If set, another replica's outputs are given to this at once, from another thread, and not to a step.
        self.deliver_early: Callable[[list[StepOutput]], None] | None = None

    def add(self, request_id: RequestId, request: Request) -> None:
        self.core.inbox.put(Add(request_id, request))

    def reject(self, request_id: RequestId, error: TpinferError) -> None:
        """Give every rank the error of a request that could not be made."""
        self.core.inbox.put(Reject(request_id, error))

    def abort(self, request_id: RequestId) -> None:
        self.core.inbox.put(Abort(request_id))

    def loads(self) -> list[Load]:
        """Of each replica, on rank 0."""
        scheduler = self.core.scheduler
        pool = scheduler.cache.pool
        held_tokens = max(0, pool.num_pages - pool.num_free) * scheduler.cache.page_size
        return [Load(len(scheduler.running), held_tokens, scheduler.num_preemptions)]

    def step(self, is_wanted: IsWanted, everywhere: bool) -> Report:
        """Every rank of the job gets the same signals in the same order, and if `everywhere` the outputs too."""
        report = self._next_report(is_wanted)
        self._pass_on(report if everywhere else Report((), report.stop_signal))
        return report

    def close(self) -> None:
        self.core.close()

    def _next_report(self, is_wanted: IsWanted) -> Report:
        stop_signal = 0
        try:
            self.core.step()
        except Stopped as stopped:
            stop_signal = stopped.number
        return Report(tuple(filter(is_wanted, self.core.take_outputs())), stop_signal)

    def _pass_on(self, report: Report) -> None:
        if self.core.pipeline:
            self.core.pipeline.announce(report)
