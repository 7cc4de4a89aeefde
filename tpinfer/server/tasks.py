"""`/v1/find` and `/v1/timeline`: work on a whole recording, with its progress streamed if that is asked for."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

from tpinfer import log
from tpinfer.engine.calling.recordings import TaskRun
from tpinfer.engine.request import Request
from tpinfer.media.fence import Fence
from tpinfer.options import RequestOptions
from tpinfer.protocol.errors import ApiError
from tpinfer.protocol.replies import Json
from tpinfer.protocol.requests import Shape
from tpinfer.protocol.tasks import FindRequest, TaskRequest, TimelineRequest
from tpinfer.recording.asking import Studio, Task
from tpinfer.recording.chapters import timeline
from tpinfer.recording.search import search
from tpinfer.server import limits
from tpinfer.server.exchange import Exchange
from tpinfer.server.preparing import Wording

PROGRESS_SECONDS = 0.25


@dataclass
class _Job:
    body: TaskRequest
    options: RequestOptions
    video: Any
    wording: Wording
    #: The working thread replaces this as it goes.
    progress: Json


class RecordingTask(Exchange[_Job]):
    def prepare(self, body: Shape, fence: Fence) -> _Job:
        assert isinstance(body, TaskRequest)
        preparer = self.service.preparer
        wording = preparer.wording_for(body.model, {name: name for name in body.option_names()}, "video")
        with preparer.preparing(wording, fence):
            options = preparer.task_defaults.updated(body.values())
            video = preparer.open(preparer.fetch(body.video, fence))
        return _Job(body, options, video, wording, {"label": "Reading the video", "done": 0, "total": 0})

    async def answer(self, prepared: _Job, stack: ExitStack) -> None:
        service = self.service
        if not service.task_places.acquire(blocking=False):
            raise ApiError(429, f"{limits.TASKS_AT_ONCE} searches or timelines are running already.", code="queue_full")
        fence = stack.enter_context(closing(service.new_fence()))
        work = service.on_worker(lambda: self._work(prepared, fence))
        work.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody reads it after a hang-up
        sent = None
        while prepared.body.stream and not work.done():
            if prepared.progress != sent:
                sent = prepared.progress
                await self.begin_stream()
                await self.send_event({"progress": sent})
            await asyncio.wait([work], timeout=PROGRESS_SECONDS)
        outcome = await asyncio.shield(work)
        if prepared.body.stream:
            await self.begin_stream()
            await self.send_event(outcome)
            await self.end_stream(None)
        else:
            await self.send_whole(lambda: outcome)

    def _work(self, job: _Job, fence: Fence) -> Json:
        preparer = self.service.preparer
        client = self.service.client
        try:
            with preparer.preparing(job.wording, fence, "The video") as notes:
                run = TaskRun(
                    client, _starter(job), job.options, preparer.builder, preparer.lines(fence), resumes=False
                )

                def build(number: int) -> Request:
                    with log.collecting():  # on another thread, whose notes would go to the server's log
                        return run.build(number)

                while count := run.next_round():
                    job.progress = {"label": run.round.label, "done": 0, "total": count}
                    with closing(client.answer_all(count, build)) as outputs:
                        for done, output in enumerate(outputs, 1):
                            run.take(output)
                            job.progress = job.progress | {"done": done}
        finally:
            self.service.task_places.release()
        found = {"matches": list(map(asdict, run.result))} if isinstance(run.result, list) else run.result.to_dict()
        return found | {"notes": list(map(job.wording.note, notes))}


def _starter(job: _Job) -> Callable[[Studio], Task[Any]]:
    body = job.body
    if isinstance(body, FindRequest):
        return lambda studio: search(studio, body.query, [job.video])
    assert isinstance(body, TimelineRequest)
    return lambda studio: timeline(studio, job.video, body.prompt or None)
