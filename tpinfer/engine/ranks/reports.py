"""What a step gives its callers, and how that travels to the ranks of other stages and replicas."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tpinfer.engine.generation import StepOutput
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.scheduling.sequence import RequestId


class Load(NamedTuple):
    """Of one replica, for a server's metrics."""

    num_running: int = 0
    held_tokens: int = 0
    num_preemptions: int = 0


@dataclass(frozen=True)
class Report:
    outputs: tuple[StepOutput, ...] = ()
    #: If not 0, every rank is to stop after these outputs.
    stop_signal: int = 0

    def __bool__(self) -> bool:
        return bool(self.outputs or self.stop_signal)


class RequestsOnce:
    """A request is large, so only its first output carries it. Each end of a connection has one of these."""

    def __init__(self) -> None:
        self.known: dict[RequestId, Request] = {}

    def pack(self, report: Report) -> Report:
        return replace(report, outputs=tuple(self._with_request(own, send_it=True) for own in report.outputs))

    def unpack(self, report: Report) -> Report:
        return replace(report, outputs=tuple(self._with_request(own, send_it=False) for own in report.outputs))

    def _with_request(self, output: StepOutput, send_it: bool) -> StepOutput:
        key = output.request_id._replace(sample=0)
        known = self.known.pop(key, None)
        request = known or output.request
        if request and not output.is_last:
            self.known[key] = request
        return replace(output, request=None if known and send_it else request)
