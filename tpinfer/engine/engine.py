"""The engine, from Python."""

import functools
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

from tpinfer import log
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.outputs.results import Delta, Result
from tpinfer.engine.ranks.call_guard import CallGuard
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.setup import set_up
from tpinfer.errors import InputError, TpinferError, reading
from tpinfer.families.messages import parse_messages
from tpinfer.families.visuals import Library
from tpinfer.options import (
    CallOptions,
    ConcurrencyOptions,
    EngineOptions,
    ParallelOptions,
    PretrainedOptions,
    refuse_unknown,
)
from tpinfer.planner.prompting import Remarks

#: Files and URLs that `generate_many` keeps open, for later conversations on the same ones.
KEPT_MEDIA = 32


class Engine:
    """Answers conversations on the fast path. Every rank makes the same calls, and gets the same answers.

    `model` is a hub id or a folder. `options` are the flags for the model, memory and layout, such as `dtype` and
    `pipeline_parallel_size`, and `max_num_seqs`. Use it in a `with` block, or call `close`.
    """

    def __init__(self, model: Any = None, **options: Any) -> None:
        refuse_unknown(options, PretrainedOptions, EngineOptions, ConcurrencyOptions, ParallelOptions)
        model_options = PretrainedOptions.pick({**options, "model": model})
        max_num_seqs = ConcurrencyOptions.pick(options).max_num_seqs
        setup = set_up(model_options, EngineOptions.pick(options), ParallelOptions.pick(options), max_num_seqs)
        setup.prepare_for_engine()
        setup.require_weights_fit()
        self.rank, self.world_size = setup.world.rank, setup.world.size
        self._world, self._timeout = setup.world, model_options.timeout
        self._client, self._guard = Client(setup), CallGuard(setup.world)
        #: Each thread's stream that has begun, which its next call ends.
        self._streams: WeakValueDictionary[threading.Thread, Generator[Delta]] = WeakValueDictionary()

    @property
    def tokenizer(self) -> Any:
        """The model's Transformers tokenizer."""
        return self._client.setup.family.prompter.tokenizer

    @property
    def runner(self) -> Runner:
        """This rank's model and cache, for inspection."""
        return self._client.role.runner

    def generate(self, messages: Any, **options: Any) -> Result:
        """`messages` is text, or a qwen-vl-utils or OpenAI conversation. `options` are a request's flags."""
        *_, last = self.stream(messages, **options)
        assert last.result
        return last.result

    def stream(self, messages: Any, **options: Any) -> Iterator[Delta]:
        """As `generate`, a token at a time. The last delta carries the result."""
        deltas = self._stream(messages, options)
        next(deltas)  # so that a bad request raises here
        return self._until_replaced(deltas)

    def generate_many(
        self, conversations: Iterable[Any], *, return_exceptions: bool = False, progress: bool = True, **options: Any
    ) -> list[Any]:
        """A result for each conversation, in their order. Up to `max_num_seqs` of them run together.

        The first that fails ends the call. With `return_exceptions`, its error takes its place and the rest go on.
        """
        library, remarks = Library(self._timeout, limit=KEPT_MEDIA), Remarks(one_of_many=True)
        parsed = functools.cache(lambda: _parse_options(options))
        items: list[Any] = []

        def list_items() -> int:
            parsed()
            items.extend(_as_list(conversations))
            return len(items)

        def build(index: int) -> Request:
            return self._build(items[index], parsed(), library, remarks)

        with self._call(conversations, options):
            count = self._world.on_first(list_items)
            self._end_stream()
            results: dict[int, Future[Result] | TpinferError] = {}
            with (
                ThreadPoolExecutor(1) as detokenizing,
                closing(log.Progress("Answering", count, "conversation", shown=progress)) as bar,
                closing(self._client.answer_all(count, build)) as outputs,
            ):
                for output in outputs:
                    index = output.request_id.number
                    if output.error and not return_exceptions:
                        raise _numbered(output.error, index)
                    results[index] = output.error or detokenizing.submit(self._client.detokenizer.result, output)
                    bar.advance()
        return [own.result() if isinstance(own, Future) else own for _, own in sorted(results.items())]

    def close(self) -> None:
        """Free the weights and the cache, so that another model can load."""
        self._end_stream()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _call(self, messages: Any, options: Mapping[str, Any]) -> Iterator[None]:
        if self.runner.world.size == 1:  # asking for the runner also refuses a closed engine
            yield
            return
        with self._guard.call(messages, options), self._client.interrupts.deferred():
            yield

    def _build(self, messages: Any, options: CallOptions, library: Library, remarks: Remarks | None = None) -> Request:
        with reading("The conversation"):
            return self._client.requests.build(parse_messages(messages, options), options, library, remarks)

    def _stream(self, messages: Any, options: Mapping[str, Any]) -> Generator[Delta]:
        def build() -> Request | None:
            return None if self.rank else self._build(messages, _parse_options(options), Library(self._timeout))

        with self._call(messages, options):
            request = self._world.together(build)
            yield Delta()
            yield from self._client.stream(request)

    def _until_replaced(self, deltas: Generator[Delta]) -> Iterator[Delta]:
        self._end_stream()
        self._streams[threading.current_thread()] = deltas
        is_whole = False
        for delta in deltas:
            is_whole = delta.result is not None
            if is_whole:
                next(deltas, None)  # the call ends now, whether or not the caller asks for more
            yield delta
        if not is_whole:
            raise TpinferError("This stream was ended by a later call on its engine.")

    def _end_stream(self) -> None:
        if deltas := self._streams.pop(threading.current_thread(), None):
            deltas.close()


def _parse_options(options: Mapping[str, Any]) -> CallOptions:
    refuse_unknown(options, CallOptions)
    return CallOptions.pick(options)


def _as_list(conversations: Any) -> list[Any]:
    is_many = isinstance(conversations, Iterable) and not isinstance(conversations, str | bytes | Mapping)
    items = list(conversations) if is_many else []
    if not is_many or (items and all(isinstance(item, Mapping) for item in items)):
        raise InputError("generate_many takes a list of conversations, each of which is text or a list of messages.")
    return items


def _numbered(error: TpinferError, index: int) -> TpinferError:
    return type(error)(f"conversations[{index}]: {error} (return_exceptions=True keeps the other results.)")
