"""Collects the core's outputs, and sums a request up when its last sample ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tpinfer.engine.outputs.step_output import Completion, SampledToken, StepOutput, Summary
from tpinfer.engine.request import Request
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import TpinferError
from tpinfer.media.damage import DamagedFrames


@dataclass
class _OpenRequest:
    request: Request
    #: By sample, those that have ended.
    completions: dict[int, Completion] = field(default_factory=dict)
    #: By their places in the prompt. A prompt that is preempted scores some tokens twice.
    scored_tokens: dict[int, SampledToken] = field(default_factory=dict)


class Outbox:
    def __init__(self, gather_memory: Callable[[], list[dict[str, int]]], damaged_frames: DamagedFrames) -> None:
        self.gather_memory = gather_memory
        self.damaged_frames = damaged_frames
        self.open_requests: dict[RequestId, _OpenRequest] = {}
        self.outputs: list[StepOutput] = []

    def take(self) -> list[StepOutput]:
        outputs = self.outputs
        self.outputs = []
        return outputs

    def expect(self, request_id: RequestId, request: Request) -> None:
        self.open_requests[request_id] = _OpenRequest(request)

    def unfinished_samples(self, request_id: RequestId) -> list[RequestId]:
        entry = self.open_requests.get(request_id)
        if entry is None:
            return []
        samples = range(entry.request.num_samples)
        return [request_id.with_sample(sample) for sample in samples if sample not in entry.completions]

    def add_scores(self, request_id: RequestId, first: int, tokens: list[SampledToken]) -> None:
        self.open_requests[request_id].scored_tokens.update(enumerate(tokens, first))

    def add_token(self, sample_id: RequestId, token: SampledToken) -> None:
        request_id = sample_id.with_sample(0) if sample_id.sample else sample_id
        self.outputs.append(StepOutput(sample_id, self.open_requests[request_id].request, token))

    def add_ending(self, sample_id: RequestId, token: SampledToken | None, completion: Completion) -> None:
        """Add a sample's last token, which an aborted sample lacks."""
        request_id = sample_id.with_sample(0)
        entry = self.open_requests[request_id]
        entry.completions[sample_id.sample] = completion
        summary = None
        if len(entry.completions) == entry.request.num_samples:
            summary = self._sum_up(self.open_requests.pop(request_id))
        self.outputs.append(StepOutput(sample_id, entry.request, token, ends_sample=True, summary=summary))

    def add_error(self, request_id: RequestId, error: TpinferError) -> None:
        self.open_requests.pop(request_id, None)
        error.shared = True
        self.outputs.append(StepOutput(request_id, error=error))

    def _sum_up(self, entry: _OpenRequest) -> Summary:
        visuals = entry.request.prompt.visuals
        return Summary(
            completions=[entry.completions[sample] for sample in sorted(entry.completions)],
            ranks=self.gather_memory(),
            damaged_frames=[self.damaged_frames.count(visual.media, visual.samples) for visual in visuals],
            scored_tokens=[token for _, token in sorted(entry.scored_tokens.items())],
        )
