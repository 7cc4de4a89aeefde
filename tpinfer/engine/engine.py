"""The engine, from Python."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from tpinfer import log
from tpinfer.engine.calling.keywords import errors_with_keywords, with_keywords
from tpinfer.engine.calling.ranks import Ranks
from tpinfer.engine.calling.settings import EngineSettings
from tpinfer.engine.calling.started_ranks import StartedRanks
from tpinfer.engine.outputs.results import Delta, Result, Score
from tpinfer.errors import TpinferError
from tpinfer.recording.results import Match, Timeline

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tpinfer.engine.running.runner import Runner


class Engine:
    """Answers conversations on the fast path. Use it in a `with` block, or call `close`.

    `model` is a hub id or a folder. `options` are the flags for the model, memory and layout, such as `dtype` and
    `tensor_parallel_size`, and `max_num_seqs`.

    In a plain script or a notebook, it starts the ranks that its layout needs. Under torchrun, every rank makes the
    same calls and gets the same answers.
    """

    @errors_with_keywords()
    def __init__(self, model: Any = None, **options: Any) -> None:
        self._ranks = _open_ranks(EngineSettings.parse(model, options))
        self.rank = self._ranks.rank
        self.world_size = self._ranks.world_size
        #: Each thread's stream that has begun, which its next call ends.
        self._streams: WeakValueDictionary[threading.Thread, Generator[Delta]] = WeakValueDictionary()

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The model's Transformers tokenizer."""
        return self._ranks.tokenizer

    @property
    def runner(self) -> "Runner":
        """This rank's model and cache, for inspection."""
        return self._ranks.runner

    def generate(self, messages: Any = None, **options: Any) -> Result:
        """Answer `messages`, which is text, or a qwen-vl-utils or OpenAI conversation.

        `options` are a request's flags. Among them, `media` lists pictures and videos to show before the question.
        """
        for delta in self.stream(messages, **options):
            result = delta.result
        assert result
        return result

    @errors_with_keywords()
    def stream(self, messages: Any = None, **options: Any) -> Iterator[Delta]:
        """Answer as `generate` does, a token at a time. The last delta carries the result."""
        deltas = self._ranks.stream(messages, options)
        next(deltas)  # so that a bad request raises here
        return self._until_replaced(deltas)

    @errors_with_keywords()
    def generate_many(
        self, conversations: Iterable[Any], *, return_exceptions: bool = False, progress: bool = True, **options: Any
    ) -> list[Any]:
        """Return a result for each conversation, in their order. Up to `max_num_seqs` of them run together.

        The first that fails ends the call. With `return_exceptions`, its error takes its place and the rest go on.
        """
        results: dict[int, Result | TpinferError] = {}
        bars: list[log.Progress] = []
        with ExitStack() as stack:

            def begin(count: int) -> None:
                self._end_stream()
                bars.append(stack.enter_context(closing(log.Progress("Answering", count, "conversation", progress))))

            for index, result in stack.enter_context(closing(self._ranks.answer_all(conversations, options, begin))):
                if isinstance(result, TpinferError) and not return_exceptions:
                    hint = "return_exceptions=True keeps the other results."
                    raise result.reworded(f"conversations[{index}]: {result} ({hint})")
                results[index] = with_keywords(result) if isinstance(result, TpinferError) else result
                bars[0].advance()
        return [results[index] for index in sorted(results)]

    @errors_with_keywords()
    def score(self, messages: Any, answers: Iterable[str], **options: Any) -> list[Score]:
        """Return how likely the model is to begin its reply with each of `answers`. The prompt is read once.

        `options` are those for media and for the chat template.
        """
        self._end_stream()
        return self._ranks.score(messages, answers, options)

    @errors_with_keywords()
    def find(self, query: str, videos: Any, **options: Any) -> list[Match]:
        """Return when `query` is seen or said in a video of any length, or in a list of videos, best first."""
        self._end_stream()
        return self._ranks.find(query, videos, options)

    @errors_with_keywords()
    def timeline(self, video: Any, prompt: str | None = None, **options: Any) -> Timeline:
        """Describe a video of any length in windows and chapters, and sum it up or answer `prompt`."""
        self._end_stream()
        return self._ranks.timeline(video, prompt, options)

    def close(self) -> None:
        """Free the weights and the cache, so that another model can load, and end any ranks that it started."""
        self._end_stream()
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _until_replaced(self, deltas: Generator[Delta]) -> Iterator[Delta]:
        self._end_stream()
        self._streams[threading.current_thread()] = deltas
        is_whole = False
        with errors_with_keywords():
            for delta in deltas:
                is_whole = delta.result is not None
                if is_whole:
                    next(deltas, None)  # the call ends now, whether or not the caller asks for more
                yield delta
        if not is_whole:
            raise TpinferError("This stream was ended by a later call on its engine.")

    def _end_stream(self) -> None:
        deltas = self._streams.pop(threading.current_thread(), None)
        if deltas:
            deltas.close()


def _open_ranks(settings: EngineSettings) -> Ranks:
    if settings.num_ranks_to_start:
        return StartedRanks(settings)
    from tpinfer.engine.calling.local_ranks import LaunchedRanks, LocalRanks, load_client  # this imports torch

    client = load_client(settings)
    return LaunchedRanks(client) if client.world.size > 1 else LocalRanks(client)
