"""What a step returns, and how that travels to the ranks of other stages and replicas."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.request import Request
from tpinfer.engine.scheduling.sequence import RequestId


class Load(NamedTuple):
    """How busy one replica is, for a server's metrics."""

    num_running: int = 0
    held_tokens: int = 0
    num_preemptions: int = 0


@dataclass(frozen=True)
class Report:
    outputs: tuple[StepOutput, ...] = ()
    #: If not 0, a rank has had this signal, and every rank is to stop after these outputs.
    stop_signal: int = 0

    def __bool__(self) -> bool:
        return bool(self.outputs or self.stop_signal)


class RequestsOnce:
    """A request is large, so only its first output carries it over a connection. Each end has one of these."""

    def __init__(self) -> None:
        self.known: dict[RequestId, Request] = {}

    def pack(self, report: Report) -> Report:
        outputs = []
        for output in report.outputs:
            was_sent = self._remember(output) is not None
            outputs.append(output._replace(request=None) if was_sent else output)
        return replace(report, outputs=tuple(outputs))

    def unpack(self, report: Report) -> Report:
        outputs = [output._replace(request=self._remember(output) or output.request) for output in report.outputs]
        return replace(report, outputs=tuple(outputs))

    def _remember(self, output: StepOutput) -> Request | None:
        """Keep the output's request until its last output. Returns the request if it was known before."""
        request_id = output.request_id.with_sample(0)
        known = self.known.pop(request_id, None)
        request = known or output.request
        if request and not output.is_last:
            self.known[request_id] = request
        return known
