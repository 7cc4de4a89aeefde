"""What `Engine` needs of its ranks, wherever they are."""

from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from tpinfer.engine.outputs.results import Delta, Result, Score
from tpinfer.errors import TpinferError
from tpinfer.recording.results import Match, Timeline

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tpinfer.engine.running.runner import Runner

#: A conversation's index, and its result or its error.
Answered = tuple[int, Result | TpinferError]


class Ranks(Protocol):
    rank: int
    world_size: int

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase": ...

    @property
    def runner(self) -> "Runner": ...

    def stream(self, messages: Any, options: Mapping[str, Any]) -> Generator[Delta]:
        """Yield an empty delta once the request has been made, and then one for each token."""

    def answer_all(
        self, conversations: Any, options: Mapping[str, Any], on_count: Callable[[int], None]
    ) -> Generator[Answered]:
        """Call `on_count` with the number of conversations, and then yield each one as it ends."""

    def score(self, messages: Any, answers: Any, options: Mapping[str, Any]) -> list[Score]: ...

    def find(self, query: Any, videos: Any, options: Mapping[str, Any]) -> list[Match]: ...

    def timeline(self, video: Any, prompt: Any, options: Mapping[str, Any]) -> Timeline: ...

    def close(self) -> None: ...
