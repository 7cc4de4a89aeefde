"""The one way into the engine, for `Engine`, every command and the server.

A front end opens a call, submits requests to it and reads their outputs. The engine has no thread of its own. Either
whichever caller is waiting takes the next step for all of them, or one thread gives itself to `serve`.
"""

import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, nullcontext
from typing import Self

import torch
from accelerate.utils import release_memory

from tpinfer import cancellation, log
from tpinfer.distributed import machine
from tpinfer.engine.inputs.builder import PREPARED_AHEAD, RequestBuilder
from tpinfer.engine.outputs.detokenizer import Detokenizer
from tpinfer.engine.outputs.results import Delta
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.ranks.first_stage import FirstStage
from tpinfer.engine.ranks.interrupts import Interrupts
from tpinfer.engine.ranks.reports import Load, Report
from tpinfer.engine.ranks.roles import Role, take_role
from tpinfer.engine.request import Request
from tpinfer.engine.running.starting import start_decoding, start_runner
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.setup import Setup
from tpinfer.errors import Stopped, TpinferError, explained, first_line, reading


class Call:
    """Some requests that belong together, and their outputs. Closing it aborts those that are unfinished."""

    def __init__(
        self, client: "Client", number: int, wants_tokens: bool, on_output: Callable[[StepOutput], None] | None
    ) -> None:
        self.client = client
        self.number = number
        self.wants_tokens = wants_tokens
        self.mailbox: deque[StepOutput] = deque()
        self.on_output = on_output or self.mailbox.append
        #: On rank 0, the numbers of the requests that have been submitted and have not ended.
        self.unfinished: set[int] = set()
        self.is_closed = False

    def submit(self, number: int, request: Request | TpinferError) -> None:
        """Add a request, from any thread of rank 0. The error of one that could not be made becomes its output."""
        with self.client.changed:
            if self.is_closed or self.client.is_closed:
                return
            self.unfinished.add(number)
            if isinstance(request, Request):
                self.client.first_stage.add(RequestId(self.number, number), request)
            else:
                self.client.first_stage.reject(RequestId(self.number, number), request)

    def abort(self) -> None:
        """End the answers where they are. Each still gets its last output."""
        with self.client.changed:
            if self.client.is_closed:
                return
            for number in sorted(self.unfinished):
                self.client.first_stage.abort(RequestId(self.number, number))

    def outputs(self, count: int) -> Generator[StepOutput]:
        """Yield outputs until `count` requests have ended. Raises `Stopped` if a step returns a signal."""
        stop_signal = 0
        while count or stop_signal:
            if self.mailbox:
                output = self.mailbox.popleft()
                count -= output.is_last
                yield output
            elif stop_signal:
                raise Stopped(stop_signal)
            else:
                cancellation.check()
                stop_signal = self.client.step_or_wait(self)

    def close(self) -> None:
        with self.client.changed:
            self.is_closed = True
            del self.client.calls[self.number]
            self.abort()


class Client:
    """Loads the model and runs it. Only rank 0 submits requests. The other ranks make the same calls, or `serve`."""

    def __init__(
        self, setup: Setup, plan_pool: Callable[[Setup], PoolPlan] = Setup.plan_pool, first: Request | None = None
    ) -> None:
        """`plan_pool` runs on rank 0 once the model is loaded.

        If every rank has the `first` request, its first frames are decoded while the weights load.
        """
        self.setup = setup
        self.world = setup.world
        head_start = start_decoding(setup, first) if first else None
        runner = start_runner(setup)
        self.pool_plan = self.world.on_first(lambda: plan_pool(setup))
        self._role: Role | None = take_role(setup, runner, self.pool_plan, setup.step_tokens)
        if head_start:
            self.first_stage.vision.head_start = head_start
        log.lap("Preparing the kernels")
        self.builder = RequestBuilder(setup, self.pool_plan)
        self.detokenizer = Detokenizer(setup.family.prompter, time.perf_counter() - setup.started)
        self.interrupts = Interrupts(self.world)
        self.calls: dict[int, Call] = {}
        self.call_numbers = itertools.count()
        #: Guards the calls and `is_stepping`, and is notified after each step.
        self.changed = threading.Condition()
        self.is_stepping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # After an error that this rank has alone, the others would report its leaving and hide the cause.
        if error is None or self.world.size == 1 or getattr(error, "shared", False):
            self.close()

    @property
    def is_closed(self) -> bool:
        return self._role is None

    def require_open(self) -> None:
        if self.is_closed:
            raise TpinferError("This engine has been closed.")

    @property
    def role(self) -> Role:
        self.require_open()
        assert self._role
        return self._role

    @property
    def first_stage(self) -> FirstStage:
        """The role of rank 0."""
        assert isinstance(self.role, FirstStage)
        return self.role

    def loads(self) -> list[Load]:
        """Return each replica's load, on rank 0."""
        return self.first_stage.loads()

    def close(self) -> None:
        """Free the weights and the cache."""
        with self.changed:
            role = self._role
            self._role = None
            self.changed.wait_for(lambda: not self.is_stepping)
        if role:
            role.close()
            self.setup.speech_crew.close()
        del role
        release_memory()
        machine.return_free_memory()

    # Calls

    def open_call(self, wants_tokens: bool, on_output: Callable[[StepOutput], None] | None = None) -> Call:
        """Begin a call. Without `wants_tokens` it gets only each request's last output.

        With `on_output`, outputs go to that function. It runs on the engine's threads, and must not wait.
        """
        with self.changed:
            call = Call(self, next(self.call_numbers), wants_tokens, on_output)
            self.calls[call.number] = call
        return call

    def stream(self, request: Request | None) -> Generator[Delta]:
        """Yield one request's answer, a token at a time. The last delta has the result."""
        with closing(self.open_call(wants_tokens=True)) as call:
            if request and self.world.rank == 0:
                call.submit(0, request)
            yield from self.detokenizer.deltas(call.outputs(1))

    def answer_all(self, count: int, build: Callable[[int], Request]) -> Generator[StepOutput]:
        """Yield each request's last output as it ends. On rank 0, a thread calls `build` for each number in turn."""
        vacancies = threading.Semaphore(self.setup.layout.dp * (self.setup.max_num_seqs + PREPARED_AHEAD))
        call = self.open_call(wants_tokens=False)
        if self.world.rank == 0:
            threading.Thread(target=_prepare_all, args=(call, count, build, vacancies), daemon=True).start()
        try:
            for output in call.outputs(count):
                vacancies.release()
                yield output
        finally:
            call.close()
            vacancies.release()

    def abort_all(self) -> None:
        """End every answer where it is, from any thread of rank 0."""
        with self.changed:
            for call in self.calls.values():
                call.abort()

    # Stepping

    def serve(self, on_start: Callable[[], None] | None = None) -> int:
        """Take every step on this thread, until one returns a signal. Returns that signal.

        Every rank calls this, and only rank 0 has calls. `on_start` may begin to make them on other threads.
        """
        if self.world.rank == 0:
            self.first_stage.deliver_early = self._deliver
        self.is_stepping = True
        try:
            if on_start:
                on_start()
            while True:
                try:
                    report = self.role.step(self._is_wanted_when_serving, everywhere=False)
                except Exception as error:
                    report = self._break_off(self.role, error)
                if self._take_report(report):
                    return report.stop_signal
        finally:
            self.is_stepping = False

    def step_or_wait(self, call: Call) -> int:
        """Take a step, or wait for the one that another thread is taking. Returns the step's signal, or 0."""
        # One rank alone can be interrupted anywhere but in a step. Several hold Ctrl-C back for the whole call.
        with self.interrupts.deferred() if self.world.size == 1 else nullcontext():
            with self.changed:
                if call.mailbox:
                    return 0
                if self.is_stepping:
                    self.changed.wait()
                    return 0
                role = self.role
                self.is_stepping = True
            report = Report()
            try:
                if self.setup.target.cuda:
                    torch.cuda.set_device(self.world.device)  # each thread has a current device of its own
                report = role.step(self._is_wanted, everywhere=True)
            except BaseException as error:
                report = self._break_off(role, error)
                raise
            finally:
                with self.changed:
                    self.is_stepping = False
                    self._take_report(report)
            return report.stop_signal

    def _is_wanted(self, output: StepOutput) -> bool:
        call = self.calls.get(output.request_id.call)
        return output.is_last or (call is not None and call.wants_tokens)

    def _is_wanted_when_serving(self, output: StepOutput) -> bool:
        """Only rank 0 knows the calls, so the other replicas send it everything."""
        return self.world.rank > 0 or self._is_wanted(output)

    def _take_report(self, report: Report) -> bool:
        """Deliver a step's outputs. True if the ranks are to stop."""
        self._deliver(report.outputs)
        if report.stop_signal:
            self.world.signals.count_stop()
        return bool(report.stop_signal)

    def _deliver(self, outputs: Iterable[StepOutput]) -> None:
        with self.changed:
            for output in filter(self._is_wanted, outputs):
                call = self.calls.get(output.request_id.call)
                if call is None:
                    continue
                if output.is_last:
                    call.unfinished.discard(output.request_id.number)
                call.on_output(output)
            self.changed.notify_all()

    def _break_off(self, role: Role, error: BaseException) -> Report:
        """Deal with a step that raised. A lone rank fails its requests and goes on.

        Several ranks end the job. The others are somewhere in the step, and would pair its collectives with later ones.
        """
        if log.verbose:
            traceback.print_exception(error)
        cause = explained(error)
        watchdog = self.world.watchdog
        if watchdog:
            watchdog.end_job(f"The job failed at {watchdog.name(self.world.rank)}: {cause}", cause.exit_code)
        if self.setup.target.cuda:
            _require_working_card()
        assert isinstance(role, FirstStage)
        return role.fail_all(cause)


def _require_working_card() -> None:
    """After some CUDA errors every later call fails too, and only a new process can use the card."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise TpinferError(f"The GPU has failed, and this process cannot use it again: {first_line(error)}") from error


def _prepare_all(call: Call, count: int, build: Callable[[int], Request], vacancies: threading.Semaphore) -> None:
    with cancellation.cancelled_by(lambda: call.is_closed):
        for number in range(count):
            vacancies.acquire()
            if call.is_closed:
                return
            try:
                with reading("The request"):
                    call.submit(number, build(number))
            except TpinferError as error:
                call.submit(number, error)
