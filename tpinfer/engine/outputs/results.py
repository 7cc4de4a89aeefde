"""What a request returns, made from the core's outputs on the front end's side."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from tpinfer import log
from tpinfer.engine.generation import Completion, SampledToken, StepOutput
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.outputs import tool_calls
from tpinfer.engine.outputs.transcript import Transcript
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter

#: The likeliest tokens at one position, each with `token_id`, `token` and `logprob`.
TopLogprobs = list[dict[str, Any]]


@dataclass(frozen=True)
class Answer:
    """One of several samples. Its fields mean what a result's do."""

    text: str
    reasoning: str | None
    finish_reason: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] | None
    tool_calls: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Result:
    text: str
    reasoning: str | None
    #: "stop" at an end token or a stop text, "tool_calls", "length" when cut off, or "abort" when ended by the user.
    finish_reason: str
    prompt_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    media: list[dict[str, Any]]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]
    #: Of the prompt's tokens, those that were found in the cache and not computed again.
    cached_tokens: int = 0
    top_logprobs: list[TopLogprobs] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    #: Every sample, if `n` was given. The fields above are then the first one's.
    samples: list[Answer] | None = None
    #: Of the answer's tokens, those that --speculate guessed, and so took no step of their own.
    accepted_drafts: int = 0

    @property
    def answers(self) -> list[Answer]:
        """Its samples, or its one answer."""
        return self.samples or [Answer(**{field.name: getattr(self, field.name) for field in fields(Answer)})]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Delta:
    """What one token adds. The last of a stream has the result."""

    text: str = ""
    reasoning: str = ""
    result: Result | None = None
    token_id: int | None = None
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None
    #: Which of `n` samples the token belongs to.
    sample: int = 0


class Detokenizer:
    def __init__(self, prompter: Prompter, load_seconds: float) -> None:
        self.prompter, self.load_seconds = prompter, load_seconds
        self.token_text = functools.cache(self._decode_token)

    def deltas(self, outputs: Iterable[StepOutput]) -> Iterator[Delta]:
        """For all the outputs of one request. Raises its error, if it has one."""
        transcripts: list[Transcript] = []
        for output in outputs:
            transcripts = transcripts or self.transcripts(_request_of(output))
            yield self.delta(output, transcripts)

    def delta(self, output: StepOutput, transcripts: list[Transcript]) -> Delta:
        """`transcripts` have been given its request's earlier outputs."""
        request, sample, token = _request_of(output), output.request_id.sample, output.token
        reasoning, text = transcripts[sample].add(token.token_id if token else None, output.ends_sample)
        return Delta(
            text=text,
            reasoning=reasoning,
            result=self._result(request, output.completions, transcripts) if output.is_last else None,
            token_id=token.token_id if token else None,
            logprob=token.logprob if token else None,
            top_logprobs=self._top(token) if token and request.sampling.top_logprobs is not None else None,
            sample=sample,
        )

    def result(self, last_output: StepOutput) -> Result:
        request = _request_of(last_output)
        transcripts = self.transcripts(request)
        for transcript, completion in zip(transcripts, last_output.completions):
            for count, token in enumerate(completion.tokens, 1):
                transcript.add(token.token_id, last=count == len(completion.tokens))
        return self._result(request, last_output.completions, transcripts)

    def transcripts(self, request: Request) -> list[Transcript]:
        return [Transcript(self.prompter, request, sample) for sample in range(request.sampling.n or 1)]

    def _result(self, request: Request, completions: tuple[Completion, ...], transcripts: list[Transcript]) -> Result:
        answers = [self._answer(request, *pair) for pair in zip(completions, transcripts)]
        first = completions[0]
        return Result(
            **vars(answers[0]),
            prompt_tokens=len(request.prompt),
            media=list(map(_media_entry, request.prompt.visuals, first.damaged_frames)),
            seconds={"load": self.load_seconds, **first.seconds},
            ranks=first.ranks,
            cached_tokens=first.cached_tokens,
            samples=answers if request.sampling.n else None,
            accepted_drafts=first.accepted_drafts,
        )

    def _answer(self, request: Request, completion: Completion, transcript: Transcript) -> Answer:
        text, calls, has_stopped = transcript.answer.text, transcript.tool_calls, completion.finish_reason == "stop"
        if request.tools and tool_calls.OPENING in text:
            log.note_once("A tool call is malformed or cut off, so it stays in the answer's text.")
        return Answer(
            text=text,
            reasoning=transcript.reasoning.text or None,
            finish_reason="tool_calls" if calls and has_stopped else completion.finish_reason,
            token_ids=[token.token_id for token in completion.tokens],
            logprobs=[token.logprob for token in completion.tokens],
            top_logprobs=None if request.sampling.top_logprobs is None else list(map(self._top, completion.tokens)),
            tool_calls=calls or None,
        )

    def _top(self, token: SampledToken) -> TopLogprobs:
        return [
            {"token_id": token_id, "token": self.token_text(token_id), "logprob": logprob}
            for token_id, logprob in token.top
        ]

    def _decode_token(self, token_id: int) -> str:
        return str(self.prompter.tokenizer.decode([token_id], clean_up_tokenization_spaces=False))


def _media_entry(visual: Visual, num_damaged: int) -> dict[str, Any]:
    if num_damaged:
        frames = log.plural(num_damaged, "frame")
        log.note_once(f"{visual.media.name}: {frames} could not be decoded; the nearest good frame stands in.")
    return visual.summary() | ({"damaged_frames": num_damaged} if visual.samples else {})


def _request_of(output: StepOutput) -> Request:
    if output.error:
        raise output.error
    assert output.request
    return output.request
