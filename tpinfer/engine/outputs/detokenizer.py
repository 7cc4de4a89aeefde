"""Turns the core's outputs into deltas and results. It runs on the front end's threads, and never inside a step."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from tpinfer import log
from tpinfer.engine.outputs.results import Answer, Delta, Result, Score, TopLogprobs
from tpinfer.engine.outputs.step_output import Completion, SampledToken, StepOutput, Summary
from tpinfer.engine.outputs.transcript import Transcript
from tpinfer.engine.request import Request
from tpinfer.families.boxes import find_boxes
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter

#: One request's transcripts, by sample. Each is added when its sample's first output comes.
Transcripts = dict[int, Transcript]
UNLIKELY_CHOICES = 0.01


class Detokenizer:
    def __init__(self, prompter: Prompter, load_seconds: float) -> None:
        self.prompter = prompter
        self.load_seconds = load_seconds
        self.token_text = functools.cache(self._decode_token)

    def deltas(self, outputs: Iterable[StepOutput]) -> Iterator[Delta]:
        """Yield a delta for each output of one request. Raises the request's error, if it has one."""
        transcripts: Transcripts = {}
        for output in outputs:
            yield self.delta(output, transcripts)

    def delta(self, output: StepOutput, transcripts: Transcripts) -> Delta:
        """Return what one output adds. `transcripts` must have been given the request's earlier outputs."""
        request = _request_of(output)
        sample = output.request_id.sample
        token = output.token
        if sample not in transcripts:
            transcripts[sample] = Transcript(self.prompter, request, sample)
        reasoning, text = _transcribe(transcripts[sample], token, output.ends_sample)
        return Delta(
            text=text,
            reasoning=reasoning,
            result=self._result(request, output.summary, transcripts) if output.summary else None,
            token_id=token.token_id if token else None,
            logprob=token.logprob if token else None,
            top_logprobs=self._top(token) if token and request.sampling.top_logprobs is not None else None,
            sample=sample,
        )

    def result(self, last_output: StepOutput) -> Result:
        """Return a request's result from its last output alone."""
        request = _request_of(last_output)
        assert last_output.summary
        transcripts: Transcripts = {}
        for sample, completion in enumerate(last_output.summary.completions):
            transcripts[sample] = Transcript(self.prompter, request, sample)
            for count, token in enumerate(completion.tokens, 1):
                _transcribe(transcripts[sample], token, last=count == len(completion.tokens))
        return self._result(request, last_output.summary, transcripts)

    def score(self, last_output: StepOutput) -> Score:
        """Return the score of an answer that was read as the end of its prompt."""
        assert last_output.summary
        tokens = last_output.summary.scored_tokens
        logprobs = [token.logprob for token in tokens]
        return Score(sum(logprobs), [token.token_id for token in tokens], logprobs)

    def _result(self, request: Request, summary: Summary, transcripts: Transcripts) -> Result:
        answers = [
            self._answer(request, completion, transcripts[sample])
            for sample, completion in enumerate(summary.completions)
        ]
        first = summary.completions[0]
        return Result(
            **vars(answers[0]),
            prompt_tokens=len(request.prompt),
            media=list(map(_media_entry, request.prompt.visuals, summary.damaged_frames)),
            seconds={"load": self.load_seconds, **first.seconds},
            ranks=summary.ranks,
            cached_tokens=first.cached_tokens,
            samples=answers if request.sampling.n else None,
            accepted_drafts=first.accepted_drafts,
            prompt_logprobs=[None, *map(self._prompt_entry, summary.scored_tokens)] if request.first_scored else None,
        )

    def _prompt_entry(self, token: SampledToken) -> dict[str, Any]:
        entry = {"token_id": token.token_id, "token": self.token_text(token.token_id), "logprob": token.logprob}
        return entry | {"rank": token.rank, "top_logprobs": self._top(token)}

    def _answer(self, request: Request, completion: Completion, transcript: Transcript) -> Answer:
        text = transcript.answer.text
        if request.tools and self.prompter.markers.call_opening in text:
            log.note_once("A tool call is malformed or cut off, so it stays in the answer's text.")
        choice = completion.choice
        if choice and choice.probability < UNLIKELY_CHOICES:
            log.note_once(
                f"warning: the model gave all the choices together under {UNLIKELY_CHOICES:.0%}, so it wanted to say "
                "something else. Name the choices in the prompt, and ask for one of them alone."
            )
        ends_with_calls = transcript.tool_calls and completion.finish_reason == "stop"
        return Answer(
            text=text,
            reasoning=transcript.reasoning.text or None,
            finish_reason="tool_calls" if ends_with_calls else completion.finish_reason,
            token_ids=[token.token_id for token in completion.tokens],
            logprobs=[token.logprob for token in completion.tokens],
            top_logprobs=None if request.sampling.top_logprobs is None else list(map(self._top, completion.tokens)),
            tool_calls=transcript.tool_calls or None,
            choice_probabilities=choice.shares if choice else None,
            boxes=find_boxes(text, self.prompter.config.model_type, request.prompt.visuals),
            reasoning_tokens=self._count_reasoning(completion) if transcript.reasoning.text else 0,
        )

    def _count_reasoning(self, completion: Completion) -> int:
        token_ids = [token.token_id for token in completion.tokens]
        closing = self.prompter.think_ids[1] if self.prompter.think_ids else None
        return token_ids.index(closing) + 1 if closing in token_ids else len(token_ids)

    def _top(self, token: SampledToken) -> TopLogprobs:
        return [
            {"token_id": token_id, "token": self.token_text(token_id), "logprob": logprob}
            for token_id, logprob in token.top
        ]

    def _decode_token(self, token_id: int) -> str:
        return str(self.prompter.tokenizer.decode([token_id], clean_up_tokenization_spaces=False))


def _transcribe(transcript: Transcript, token: SampledToken | None, last: bool) -> tuple[str, str]:
    return transcript.add(token.token_id, last, token.text) if token else transcript.add(None, last)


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
