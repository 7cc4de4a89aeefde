"""The role of a rank that has a core, when its replica is the only one."""

from collections.abc import Callable
from typing import Any

from tpinfer.engine.core import Core
from tpinfer.engine.drawing import Drawer
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.ranks.inbox import Abort, Add, Command, Inbox, Reject, Relayed, Transferred
from tpinfer.engine.ranks.reports import Load, Report
from tpinfer.engine.ranks.stages import PipelineExecutor
from tpinfer.engine.ranks.transfer import Transfers
from tpinfer.engine.request import Request
from tpinfer.engine.running.executor import Executor
from tpinfer.engine.running.vision import VisionTower
from tpinfer.engine.scheduling.cache_manager import CacheManager
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.scheduling.scheduler import Scheduler
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.scheduling.window_pages import WindowPages
from tpinfer.engine.setup import Setup
from tpinfer.errors import TpinferError

#: How long a step with nothing to do waits for news: with no request at all, and while frames are being decoded.
IDLE_SECONDS = 0.25
DECODING_SECONDS = 0.01

#: Says which outputs any caller wants, so that the others need not travel.
IsWanted = Callable[[StepOutput], bool]


class FirstStage:
    """Any thread of rank 0 may call `add`, `reject` and `abort`. One thread steps."""

    def __init__(self, setup: Setup, executor: Executor, pool_plan: PoolPlan, step_tokens: int) -> None:
        self.setup = setup
        self.executor = executor
        self.runner = executor.runner
        self.pipeline = executor if isinstance(executor, PipelineExecutor) else None
        self.pool_plan = pool_plan
        self.step_tokens = step_tokens
        self.inbox = Inbox(setup.stage_group)
        self.transfers = Transfers(self.inbox)
        self.vision = VisionTower(
            setup.family, self.runner.model, setup.stage_group, step_tokens, self.inbox.put_decoded
        )
        self.core = self._new_core()
        #: The requests whose media is on its way to the other ranks.
        self.in_transit: dict[RequestId, Request] = {}
        #: The messages from other replicas that steps have brought.
        self.relayed: list[Any] = []
        #: If set, another replica's outputs are given to this at once, from another thread, and not to a step.
        self.deliver_early: Callable[[tuple[StepOutput, ...]], None] | None = None
        self.is_busy = False

    def _new_core(self) -> Core:
        spec = self.runner.cache.spec
        windows = WindowPages(spec.window, spec.page_size, spec.most_window_pages) if spec.window else None
        cache = CacheManager(
            self.pool_plan,
            spec.page_size,
            spec.max_num_seqs,
            spec.checkpoint_rows,
            spec.draft_rows,
            windows,
            shares_prefixes=spec.is_paged,
        )
        scheduler = Scheduler(cache, self.step_tokens, self.executor.num_stages)
        drawer = Drawer(self.setup.stage_group, self.inbox, self.setup.safer_dtypes())
        return Core(scheduler, self.vision, self.executor, drawer)

    def add(self, request_id: RequestId, request: Request) -> None:
        self.inbox.put(Add(request_id, request))

    def reject(self, request_id: RequestId, error: TpinferError) -> None:
        """Give every rank the error of a request that could not be made."""
        self.inbox.put(Reject(request_id, error))

    def abort(self, request_id: RequestId) -> None:
        self.inbox.put(Abort(request_id))

    def loads(self) -> list[Load]:
        """Return each replica's load."""
        scheduler = self.core.scheduler
        pool = scheduler.cache.pool
        held_tokens = max(0, pool.num_pages - pool.num_free) * scheduler.cache.page_size
        return [Load(len(scheduler.running), held_tokens, scheduler.num_preemptions)]

    def step(self, is_wanted: IsWanted, everywhere: bool) -> Report:
        """Take a step. Every rank of the job gets the same signals in order, and if `everywhere` the outputs too."""
        report = self._next_report(is_wanted)
        self._pass_on(report if everywhere else Report((), report.stop_signal))
        return report

    def fail_all(self, error: TpinferError) -> Report:
        """Fail every request and start afresh, after a step broke off at an unknown point. This is for a lone rank."""
        outbox = self.core.outbox
        for request_id in list(outbox.open_requests):
            outbox.add_error(request_id, error)
        self.core.close()
        self.core = self._new_core()
        return Report(tuple(outbox.take()))

    def close(self) -> None:
        self.transfers.close()
        self.core.close()

    def _next_report(self, is_wanted: IsWanted) -> Report:
        wait_seconds = 0.0 if self.is_busy else DECODING_SECONDS if self.core.generations else IDLE_SECONDS
        news = self.inbox.take(wait_seconds)
        for command in news.commands:
            self._apply(command)
        for decoded in news.decoded:
            self.vision.note_decoded(decoded)
        self.is_busy = self.core.step()
        if self.pipeline and not self.is_busy:
            self.pipeline.collect_signals()
        return Report(tuple(filter(is_wanted, self.core.outbox.take())), news.stop_signal)

    def _apply(self, command: Command) -> None:
        match command:
            case Add(request_id, request):
                if self.transfers.start(request_id, request):
                    self.in_transit[request_id] = request
                else:
                    self.core.add(request_id, request)
            case Transferred(request_id, error) if request_id in self.in_transit:
                request = self.in_transit.pop(request_id)
                if error:
                    self.core.fail(request_id, error)
                else:
                    self.core.add(request_id, request)
            case Abort(request_id):
                if request_id in self.in_transit:  # it ends as any other does, with an empty answer
                    self.transfers.cancel(request_id)
                    self.core.add(request_id, self.in_transit.pop(request_id))
                self.core.abort(request_id)
            case Reject(request_id, error):
                self.core.fail(request_id, error)
            case Relayed(message):
                self.relayed.append(message)

    def _pass_on(self, report: Report) -> None:
        if self.pipeline:
            self.pipeline.announce(report)
