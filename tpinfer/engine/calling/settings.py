"""`Engine`'s keywords, checked. This needs no torch, so a program that starts its own ranks need not import it."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from tpinfer.errors import InputError
from tpinfer.options import (
    CallOptions,
    ConcurrencyOptions,
    EngineOptions,
    MediaOptions,
    ParallelOptions,
    PretrainedOptions,
    RequestOptions,
    Sampling,
    StructuredOutput,
    TaskAnswerOptions,
    refuse_unknown,
)
from tpinfer.place import current_place


class EngineSettings(NamedTuple):
    model: PretrainedOptions
    engine: EngineOptions
    parallel: ParallelOptions
    max_num_seqs: int | None

    @classmethod
    def parse(cls, model: Any, options: Mapping[str, Any]) -> Self:
        refuse_unknown(options, PretrainedOptions, EngineOptions, ConcurrencyOptions, ParallelOptions)
        return cls(
            PretrainedOptions.pick({**options, "model": model}),
            EngineOptions.pick(options),
            ParallelOptions.pick(options),
            ConcurrencyOptions.pick(options).max_num_seqs,
        )

    @property
    def num_ranks_to_start(self) -> int:
        """The ranks that the layout needs, or 0 if this process is the only rank or one of a launcher's."""
        parallel = self.parallel
        num_ranks = parallel.fewest_ranks
        if not parallel.tensor_parallel_size:  # the ranks that divide a KV head are all in one stage
            num_ranks *= parallel.decode_context_parallel_size
        return 0 if num_ranks == 1 or _has_launcher() else num_ranks


def _has_launcher() -> bool:
    distributed = sys.modules.get("torch.distributed")
    has_process_group = distributed is not None and distributed.is_initialized()
    return "TORCHELASTIC_RUN_ID" in os.environ or current_place().size > 1 or has_process_group


def parse_call_options(options: Mapping[str, Any]) -> CallOptions:
    refuse_unknown(options, CallOptions)
    return CallOptions.pick(options)


def parse_scoring(answers: Any, options: Mapping[str, Any]) -> tuple[list[str], CallOptions]:
    is_many = isinstance(answers, Iterable) and not isinstance(answers, str)
    texts: list[Any] = list(answers) if is_many else [None]
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError("score takes a list of answers, each of which is text that is not empty.", option="answers")
    for name in (*Sampling.names(), *StructuredOutput.names(), "logits_processors"):
        if options.get(name):
            raise InputError(f"score draws no tokens, so it does not take {name}.", option=name)
    return texts, parse_call_options(options)


def parse_task_options(options: Mapping[str, Any]) -> RequestOptions:
    """Of `find` and `timeline`, which set each answer's form themselves."""
    refuse_unknown(options, MediaOptions, TaskAnswerOptions)
    return RequestOptions.pick(options)


def parse_search(query: Any, videos: Any) -> tuple[str, list[Any]]:
    if not isinstance(query, str) or not query.strip():
        raise InputError("find needs text that says what to look for.", option="query")
    listed = list(videos) if isinstance(videos, list | tuple) else [videos]
    if not listed:
        raise InputError("find needs a video to look in.", option="videos")
    return query.strip(), listed


def parse_prompt(prompt: Any) -> str | None:
    if not isinstance(prompt, str | None):
        raise InputError("The prompt must be text.", option="prompt")
    return prompt


def list_conversations(conversations: Any) -> list[Any]:
    is_many = isinstance(conversations, Iterable) and not isinstance(conversations, str | bytes | Mapping)
    items = list(conversations) if is_many else []
    if not is_many or (items and all(isinstance(item, Mapping) for item in items)):
        raise InputError("generate_many takes a list of conversations, each of which is text or a list of messages.")
    return items
