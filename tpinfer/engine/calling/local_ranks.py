"""The calls of a process that is itself a rank."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase

from tpinfer import log
from tpinfer.engine.calling.call_guard import CallGuard
from tpinfer.engine.calling.ranks import Answered
from tpinfer.engine.calling.recordings import TaskRun
from tpinfer.engine.calling.settings import (
    EngineSettings,
    list_conversations,
    parse_call_options,
    parse_prompt,
    parse_scoring,
    parse_search,
    parse_task_options,
)
from tpinfer.engine.client import Client
from tpinfer.engine.outputs.results import Delta, Score
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.request import Request
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.setup import set_up
from tpinfer.errors import reading
from tpinfer.families.visuals import Library
from tpinfer.messages import parse_with_media
from tpinfer.options import CallOptions
from tpinfer.planner.prompting import Remarks
from tpinfer.recording.asking import Studio, Task
from tpinfer.recording.chapters import timeline
from tpinfer.recording.results import Match, Timeline
from tpinfer.recording.search import search

T = TypeVar("T")
#: Files and URLs that `generate_many` keeps open, for later conversations on the same ones.
KEPT_MEDIA = 32


def load_client(settings: EngineSettings) -> Client:
    setup = set_up(settings.model, settings.engine, settings.parallel, settings.max_num_seqs)
    setup.prepare_for_engine()
    setup.require_weights_fit()
    return Client(setup)


class LocalRanks:
    """Takes calls from any number of threads. Either this is the only rank, or the others merely follow it."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.rank = client.world.rank
        self.world_size = client.world.size
        self.timeout = client.setup.model_options.timeout

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.client.setup.family.prompter.tokenizer

    @property
    def runner(self) -> Runner:
        return self.client.role.runner

    def stream(self, messages: Any, options: Mapping[str, Any]) -> Generator[Delta]:
        with self._call(messages, options):
            request = self._on_rank_zero(
                lambda: self._build(messages, parse_call_options(options), Library(self.timeout))
            )
            yield Delta()
            yield from self.client.stream(request)

    def answer_all(
        self, conversations: Any, options: Mapping[str, Any], on_count: Callable[[int], None]
    ) -> Generator[Answered]:
        with self._call(conversations, options):
            given = self._on_rank_zero(lambda: (parse_call_options(options), list_conversations(conversations)))
            call_options, items = given or (CallOptions(), [])
            count = self._from_rank_zero(len(items))
            on_count(count)
            yield from self.answer_each(count, items.__getitem__, call_options)

    def answer_each(self, count: int, conversation: Callable[[int], Any], options: CallOptions) -> Generator[Answered]:
        """Answer so many conversations, each of which is asked for shortly before its turn."""
        library = Library(self.timeout, limit=KEPT_MEDIA)
        remarks = Remarks(one_of_many=True)

        def build(index: int) -> Request:
            return self._build(conversation(index), options, library, remarks)

        # Another thread makes the text, so that the next step need not wait for it.
        unread: deque[Future[Answered]] = deque()
        with ThreadPoolExecutor(1) as detokenizing, closing(self.client.answer_all(count, build)) as outputs:
            for output in outputs:
                if output.error:
                    yield output.request_id.number, output.error
                else:
                    unread.append(detokenizing.submit(self._answered, output))
                while unread and unread[0].done():
                    yield unread.popleft().result()
            for answered in unread:
                yield answered.result()

    def score(self, messages: Any, answers: Any, options: Mapping[str, Any]) -> list[Score]:
        def build() -> list[Request]:
            texts, call_options = parse_scoring(answers, options)
            with reading("The conversation"):
                turns = parse_with_media(messages, call_options.media or (), call_options)
                return self.client.builder.build_scoring(turns, texts, call_options, Library(self.timeout))

        with self._call(messages, options):
            requests = self._on_rank_zero(build) or []
            scores = {}
            with closing(self.client.answer_all(self._from_rank_zero(len(requests)), requests.__getitem__)) as outputs:
                for output in outputs:
                    if output.error:
                        raise output.error
                    scores[output.request_id.number] = self.client.detokenizer.score(output)
        return [scores[number] for number in sorted(scores)]

    def find(self, query: Any, videos: Any, options: Mapping[str, Any]) -> list[Match]:
        return self._run_task(lambda studio: search(studio, *parse_search(query, videos)), query, options)

    def timeline(self, video: Any, prompt: Any, options: Mapping[str, Any]) -> Timeline:
        return self._run_task(lambda studio: timeline(studio, video, parse_prompt(prompt)), prompt, options)

    def _run_task(self, start: Callable[[Studio], Task[T]], text: Any, options: Mapping[str, Any]) -> T:
        with self._call(text, options):
            run: Any = self._on_rank_zero(lambda: TaskRun(self.client, start, parse_task_options(options)))
            while count := self._from_rank_zero(self._on_rank_zero(lambda: run.next_round()) or 0):
                with (
                    closing(log.Progress(run.round.label if run else "", count, "question")) as progress,
                    closing(self.client.answer_all(count, run and run.build)) as outputs,
                ):
                    for output in outputs:
                        if output.error:
                            raise output.error
                        if run:
                            run.take(output)
                        progress.advance()
            return self._from_rank_zero(run and run.result)

    def close(self) -> None:
        self.client.close()

    def _answered(self, output: StepOutput) -> Answered:
        return output.request_id.number, self.client.detokenizer.result(output)

    def _build(self, messages: Any, options: CallOptions, library: Library, remarks: Remarks | None = None) -> Request:
        with reading("The conversation"):
            turns = parse_with_media(messages, options.media or (), options)
            return self.client.builder.build(turns, options, library, remarks)

    @contextmanager
    def _call(self, messages: Any, options: Mapping[str, Any]) -> Iterator[None]:
        self.client.require_open()
        yield

    def _on_rank_zero(self, job: Callable[[], T]) -> T | None:
        return job()

    def _from_rank_zero(self, value: T) -> T:
        return value


class LaunchedRanks(LocalRanks):
    """Under a launcher such as torchrun, every rank runs the program and makes the same calls, one at a time."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.guard = CallGuard(client.world)

    @contextmanager
    def _call(self, messages: Any, options: Mapping[str, Any]) -> Iterator[None]:
        self.client.require_open()
        with self.guard.call(messages, options), self.client.interrupts.deferred():
            yield

    def _on_rank_zero(self, job: Callable[[], T]) -> T | None:
        """Return the job's result on rank 0, and None on the others. Every rank raises its error."""
        return self.client.world.together(lambda: job() if self.rank == 0 else None)

    def _from_rank_zero(self, value: T) -> T:
        return self.client.world.broadcast_object(value)
