"""How front ends use the core. Whichever caller is waiting for an output takes the next step, for all of them."""

import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from accelerate.utils import release_memory

from tpinfer import log
from tpinfer.distributed import machine
from tpinfer.engine.generation import StepOutput
from tpinfer.engine.inputs.requests import PREPARED_AHEAD, Request, RequestBuilder
from tpinfer.engine.loading import choose_kernels, load_weights
from tpinfer.engine.outputs.results import Delta, Detokenizer
from tpinfer.engine.ranks.first_stage import FirstStage
from tpinfer.engine.ranks.interrupts import Interrupts
from tpinfer.engine.ranks.reports import Report
from tpinfer.engine.ranks.roles import Role, take_role
from tpinfer.engine.running.pixels import PixelFeed
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.running.stock_runner import StockRunner
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.setup import Setup
from tpinfer.errors import Stopped, TpinferError, explained, reading
from tpinfer.planner.job import context_limit, max_num_batched_tokens


@dataclass
class Call:
    """One use of the client, and the outputs that wait for it."""

    number: int
    wants_tokens: bool
    mailbox: deque[StepOutput] = field(default_factory=deque)
    stopped: Stopped | None = None
    #: On rank 0, the requests that the core has been given and has not finished.
    unfinished: set[int] = field(default_factory=set)
    is_over: bool = False


class Client:
    """Loads the model. Every rank then makes the same calls, and only rank 0's requests are looked at."""

    def __init__(self, setup: Setup, first: Request | None = None) -> None:
        """If every rank has the `first` request, its first frames are decoded while the weights load."""
        self.setup, self.world = setup, setup.world
        early_pixels = first and _start_decoding(setup, first)
        model = load_weights(setup)
        log.lap("Loading the weights")
        kernels = choose_kernels(setup)
        runner = (StockRunner if setup.blueprint.paging_obstacle else Runner)(setup, model, kernels)
        step_tokens = max_num_batched_tokens(setup.options, setup.target.cuda)
        if setup.target.cuda and setup.max_num_seqs > 1:  # its pool may fill the card, so what is free is measured
            runner.warm_up(min(step_tokens, context_limit(setup.family, setup.options)[0]))
            setup.limit_to_free_memory(runner.weight_bytes + runner.cache.bytes)
        self._role: Role | None = take_role(setup, runner, step_tokens)
        if early_pixels:
            self.first_stage.core.early_pixels = early_pixels
        log.lap("Preparing the kernels")
        self.requests = RequestBuilder(setup)
        self.detokenizer = Detokenizer(setup.family.prompter, time.perf_counter() - setup.started)
        self.interrupts = Interrupts(self.world)
        self.calls: dict[int, Call] = {}
        self.call_numbers = itertools.count()
        self.changed, self.is_stepping = threading.Condition(), False

    @property
    def role(self) -> Role:
        if self._role is None:
            raise TpinferError("This engine has been closed.")
        return self._role

    @property
    def first_stage(self) -> FirstStage:
        """On rank 0."""
        assert isinstance(self.role, FirstStage)
        return self.role

    def stream(self, request: Request | None) -> Generator[Delta]:
        """The answer, a token at a time. The last delta has the result."""
        call = self._begin(wants_tokens=True)
        try:
            if request and self.world.rank == 0:
                self._submit(call, 0, request)
            yield from self.detokenizer.deltas(self._outputs(call, 1))
        finally:
            self._end(call)

    def answer_all(self, count: int, build: Callable[[int], Request]) -> Generator[StepOutput]:
        """Each request's last output, as it ends. On rank 0, a thread calls `build` for each number in turn."""
        call = self._begin(wants_tokens=False)
        vacancies = threading.Semaphore(self.setup.layout.dp * (self.setup.max_num_seqs + PREPARED_AHEAD))
        if self.world.rank == 0:
            threading.Thread(target=self._prepare, args=(call, count, build, vacancies), daemon=True).start()
        try:
            for output in self._outputs(call, count):
                vacancies.release()
                yield output
        finally:
            self._end(call)
            vacancies.release()

    def step(self, deliver: Callable[[list[StepOutput]], None] | None) -> None:
        """For a front end that adds its requests itself, and steps from one thread alone.

        Only rank 0 has a `deliver`, which other threads may call too.
        """
        if deliver:
            self.first_stage.deliver_early = deliver
        try:
            report = self.role.step(lambda _: True, everywhere=False)
        except Exception as error:
            report = self._break_off(self.role, error)
        if deliver and report.outputs:
            deliver(list(report.outputs))
        if report.stop_signal:
            raise Stopped(report.stop_signal)

    def abort_all(self) -> None:
        """End every answer where it is. For any thread of rank 0."""
        with self.changed:
            for call in self.calls.values():
                self._abort(call)

    def close(self) -> None:
        """Free the weights and the cache."""
        with self.changed:
            role, self._role = self._role, None
            self.changed.wait_for(lambda: not self.is_stepping)
        if role:
            role.close()
        del role
        release_memory()
        machine.return_free_memory()

    def _begin(self, wants_tokens: bool) -> Call:
        with self.changed:
            call = Call(next(self.call_numbers), wants_tokens)
            self.calls[call.number] = call
        return call

    def _end(self, call: Call) -> None:
        with self.changed:
            call.is_over = True
            del self.calls[call.number]
            self._abort(call)

    def _abort(self, call: Call) -> None:
        for index in sorted(call.unfinished) if self._role else ():
            self.first_stage.abort(RequestId(call.number, index))

    def _prepare(self, call: Call, count: int, build: Callable[[int], Request], vacancies: threading.Semaphore) -> None:
        for index in range(count):
            vacancies.acquire()
            if call.is_over:
                return
            try:
                with reading("The request"):
                    self._submit(call, index, build(index))
            except TpinferError as error:
                self._submit(call, index, error)

    def _submit(self, call: Call, index: int, request: Request | TpinferError) -> None:
        with self.changed:
            if call.is_over or self._role is None:
                return
            call.unfinished.add(index)
            if isinstance(request, Request):
                self.first_stage.add(RequestId(call.number, index), request)
            else:
                self.first_stage.reject(RequestId(call.number, index), request)

    def _outputs(self, call: Call, count: int) -> Generator[StepOutput]:
        """Until `count` requests have ended. What the last step finished is given before its signal is raised."""
        while count or call.stopped:
            if call.mailbox:
                output = call.mailbox.popleft()
                count -= output.is_last
                yield output
            elif call.stopped:
                raise call.stopped
            else:
                # One rank alone can be interrupted anywhere but in a step. Several are deferred for the whole call.
                with self.interrupts.deferred() if self.world.size == 1 else nullcontext():
                    self._step_or_wait(call)
                    if call.stopped and self.interrupts.is_deferring:
                        raise call.stopped

    def _step_or_wait(self, call: Call) -> None:
        with self.changed:
            if call.mailbox:
                return
            if self.is_stepping:
                self.changed.wait()
                return
            role, self.is_stepping = self.role, True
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
                self._deliver(report)
                self.is_stepping = False
                self.changed.notify_all()
        # On one rank the signal is the main thread's, which raises it when this step wakes it.
        if report.stop_signal and (self.world.size > 1 or threading.current_thread() is threading.main_thread()):
            call.stopped = Stopped(report.stop_signal)

    def _is_wanted(self, output: StepOutput) -> bool:
        call = self.calls.get(output.request_id.call)
        return output.is_last or (call is not None and call.wants_tokens)

    def _deliver(self, report: Report) -> None:
        for output in report.outputs:
            if call := self.calls.get(output.request_id.call):
                if output.is_last:
                    call.unfinished.discard(output.request_id.number)
                call.mailbox.append(output)

    def _break_off(self, role: Role, error: BaseException) -> Report:
        """Other ranks are somewhere in the step, and would pair its collectives with this rank's next ones."""
        if watchdog := self.world.watchdog:
            if log.verbose:
                traceback.print_exception(error)
            cause = explained(error)
            watchdog.end_job(f"The job failed at {watchdog.name(self.world.rank)}: {cause}", cause.exit_code)
        assert isinstance(role, FirstStage)
        role.core.fail_all(error)
        return Report(tuple(filter(self._is_wanted, role.core.take_outputs())))


def _start_decoding(setup: Setup, request: Request) -> PixelFeed | None:
    """On the ranks that will encode it. Only rank 0 has a download until the core has sent it on."""
    encodes = setup.layout.dp == 1 and setup.position.stage == 0
    is_at_hand = setup.world.size == 1 or not request.sources_to_send
    if not (encodes and is_at_hand and request.prompt.visuals):
        return None
    return PixelFeed(setup.family.encoder, setup.stage_group, request.prompt, 0)
