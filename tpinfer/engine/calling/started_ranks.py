"""The calls of a program that is not a rank itself, and has started all of them as other processes.

The program so keeps its own threads, signals and torch settings. It can have several engines, of any layouts, and it
gets an exception if a rank dies. Each call has wires of its own to rank 0, and hanging up aborts it.
"""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, NoReturn

from tpinfer.engine.calling.processes import RankProcesses
from tpinfer.engine.calling.ranks import Answered
from tpinfer.engine.calling.settings import EngineSettings, list_conversations, parse_call_options, parse_scoring
from tpinfer.engine.calling.wire import CallMessage, Wire, answer_callbacks
from tpinfer.engine.outputs.results import Delta, Score
from tpinfer.errors import TpinferError, reading
from tpinfer.options import CallOptions
from tpinfer.recording.results import Match, Timeline

#: After a wire has broken, the cause shows within this time.
CAUSE_SECONDS = 10


class StartedRanks:
    rank = 0

    def __init__(self, settings: EngineSettings) -> None:
        self.world_size = settings.num_ranks_to_start
        settings.parallel.layout(self.world_size)
        self.processes = RankProcesses()
        weakref.finalize(self, self.processes.stop)  # when it is collected, or the program ends
        self.processes.start(settings)

    @cached_property
    def tokenizer(self) -> Any:
        [tokenizer] = self._call("tokenizer", [], CallOptions())
        return tokenizer

    @property
    def runner(self) -> NoReturn:
        raise TpinferError("This engine's ranks are other processes. To inspect them, start the script with torchrun.")

    def stream(self, messages: Any, options: Mapping[str, Any]) -> Generator[Delta]:
        yield from self._call("stream", [messages], parse_call_options(options))

    def answer_all(
        self, conversations: Any, options: Mapping[str, Any], on_count: Callable[[int], None]
    ) -> Generator[Answered]:
        call_options = parse_call_options(options)
        items = list_conversations(conversations)
        on_count(len(items))
        yield from self._call("answer_all", items, call_options)

    def score(self, messages: Any, answers: Any, options: Mapping[str, Any]) -> list[Score]:
        texts, call_options = parse_scoring(answers, options)
        return list(self._call("score", [messages, texts], call_options))

    def find(self, query: Any, videos: Any, options: Mapping[str, Any]) -> list[Match]:
        return list(self._call("find", [query, videos, dict(options)], CallOptions()))

    def timeline(self, video: Any, prompt: Any, options: Mapping[str, Any]) -> Timeline:
        [timeline] = self._call("timeline", [video, prompt, dict(options)], CallOptions())
        return timeline

    def close(self) -> None:
        self.processes.stop()

    def _call(self, method: str, conversations: list[Any], options: CallOptions) -> Iterator[Any]:
        """Yield rank 0's replies. It calls back for each conversation in its turn, and for the logits processors."""
        if self.processes.failure:
            raise self._failure()
        processors = options.logits_processors or ()
        values = vars(options) | {"logits_processors": None}
        replies, their_replies = socket.socketpair()
        callbacks, their_callbacks = socket.socketpair()
        functions = (conversations.__getitem__, *processors)
        threading.Thread(target=answer_callbacks, args=(Wire(callbacks), functions), daemon=True).start()
        with closing(Wire(replies)) as wire:
            try:
                with their_replies, their_callbacks:
                    ends = [their_replies.fileno(), their_callbacks.fileno()]
                    socket.send_fds(self.processes.wires[0].socket, [b"."], ends, socket.MSG_NOSIGNAL)
                with reading("The call"):
                    wire.send(CallMessage(method, os.getcwd(), values, len(conversations), len(processors)))
                while (reply := wire.receive()) is not None:
                    if isinstance(reply, TpinferError):
                        raise reply
                    yield reply
            except ConnectionError:
                raise self._failure() from None

    def _failure(self) -> TpinferError:
        self.processes.has_ended.wait(CAUSE_SECONDS)
        failure = self.processes.failure or TpinferError("Rank 0 has dropped this call.")
        return failure.reworded(str(failure))  # a copy, since several threads may raise it
