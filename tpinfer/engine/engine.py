"""The two ways in from Python: a sharded Transformers model, and the engine."""

import time
from collections.abc import Generator, Iterator
from typing import Any, Self

from accelerate.utils import release_memory

from tpinfer.engine import adapt
from tpinfer.engine.loop import Event, Fetch, Loop
from tpinfer.engine.results import Delta, Result
from tpinfer.engine.runner import Runner
from tpinfer.engine.session import Request, Session
from tpinfer.errors import TpinferError
from tpinfer.families.compose import Library
from tpinfer.families.messages import parse_messages
from tpinfer.options import EngineOptions, MediaOptions, ModelOptions, Sampling, refuse_unknown
from tpinfer.parallel import machine
from tpinfer.parallel.load import weight_bytes
from tpinfer.planner.job import chunk_size, context_limit


def _session(model: Any, options: dict[str, Any]) -> Session:
    refuse_unknown(options, ModelOptions, EngineOptions)
    return Session(ModelOptions.pick({**options, "model": model}), EngineOptions.pick(options))


def load_model(model: Any = None, **options: Any) -> Any:
    """An ordinary Transformers model that holds this rank's share. Every rank calls it, and then `generate`, alike.

    `model` is a hub id or a folder. `options` are the model and memory flags: `dtype`, `revision` and so on.
    """
    session = _session(model, options)
    session.require_weights_fit()
    return session.load(every_linear=False)[0]


class Engine:
    """Answers conversations on the fast path. Every rank makes the same calls, and gets the same answers.

    `model` and `options` are as for `load_model`. Use it in a `with` block, or call `close`.
    """

    def __init__(self, model: Any = None, **options: Any) -> None:
        session = _session(model, options)
        session.prepare_for_engine()
        session.require_weights_fit()
        self._load(session)

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """For commands that check their own job before any weights load."""
        engine = cls.__new__(cls)
        engine._load(session)
        return engine

    def _load(self, session: Session) -> None:
        model, kernels = session.load(every_linear=True)
        if kernels.name != "torch":
            adapt.use_step_kernels(model, kernels)
        self.rank, self.world_size = session.group.rank, session.group.size
        self._session = session
        self._runner: Runner | None = Runner(session.family, model, session.group, kernels, session.seats)
        if session.target.cuda and session.seats > 1:  # a batch fills the card, so its room is measured
            longest, _ = context_limit(session.family, session.options)
            self._runner.warm_up(min(longest, chunk_size(session.options, cuda=True)))
            session.limit_to_free_memory(weight_bytes(model) + self._runner.cache.bytes)
        self._events: Generator[Event] | None = None
        self._load_seconds = time.perf_counter() - session.started

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise TpinferError("This engine has been closed.")
        return self._runner

    def generate(self, messages: Any, **options: Any) -> Result:
        """`messages` is text, or a qwen-vl-utils or OpenAI conversation. `options` are the sampling and media flags."""
        return next(delta.result for delta in self.stream(messages, **options) if delta.result)

    def stream(self, messages: Any, **options: Any) -> Iterator[Delta]:
        """As `generate`, a token at a time. The last delta carries the result."""
        refuse_unknown(options, Sampling, MediaOptions)
        sampling, media, session = Sampling.pick(options), MediaOptions.pick(options), self._session
        library = Library(session.model_options.timeout)
        return self.answer(session.receive(lambda: session.request(parse_messages(messages, media), sampling, library)))

    def answer(self, request: Request, show_prefill: bool = False) -> Iterator[Delta]:
        for _, event in self.serve(1, lambda _: request, show_prefill):
            if isinstance(event, TpinferError):
                raise event
            yield event
            if event.result:
                return
        raise TpinferError("This stream was ended by a later call on its engine.")

    def serve(self, count: int, fetch: Fetch, show_prefill: bool = False) -> Iterator[Event]:
        self._end_stream()
        chunk = chunk_size(self._session.options, self._session.target.cuda)
        self._events = Loop(self.runner, chunk, self._load_seconds, show_prefill, self._session.safer_dtypes()).run(
            count, fetch
        )
        return self._events

    def _end_stream(self) -> None:
        if self._events:
            self._events.close()
        self._events = None

    def close(self) -> None:
        """Free the weights and the cache. The process group stays, for the next model."""
        self._end_stream()
        self._runner = None
        release_memory()
        machine.return_free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
