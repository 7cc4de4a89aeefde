"""The exchanges that prompt the model: completions, chats and responses, and the routes for tokens."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack

from tpinfer import log
from tpinfer.engine.outputs.detokenizer import Transcripts
from tpinfer.engine.outputs.results import Delta, Result
from tpinfer.media.fence import Fence
from tpinfer.protocol.errors import ApiError, is_clients_fault
from tpinfer.protocol.replies import Json, token_counts, usage
from tpinfer.protocol.requests import Shape, StreamOptions
from tpinfer.server.exchange import Exchange
from tpinfer.server.preparing import Prepared
from tpinfer.server.service import Mailbox, Service


class Completion(Exchange[Prepared]):
    def __init__(self, service: Service, shape: type[Shape]) -> None:
        super().__init__(service, shape)
        self.results: dict[int, Result] = {}

    def prepare(self, body: Shape, fence: Fence) -> Prepared:
        return self.service.preparer.prepare(body, fence)

    async def answer(self, prepared: Prepared, stack: ExitStack) -> None:
        self.reply = prepared.reply
        mailbox = stack.enter_context(self.service.answering(prepared.requests, self.arrived_at))
        if prepared.stream:
            await self._stream(prepared, prepared.stream, mailbox)
            return
        async for _ in self._deltas(prepared, mailbox):
            pass
        results = [result for _, result in sorted(self.results.items())]
        await self.send_whole(lambda: prepared.reply.whole(results) | _take_notes(prepared))

    async def end_stream(self, error: ApiError | None) -> None:
        if error:
            await self.send_event(self.reply.error_event(error))
        if self.reply.ends_with_done:
            await self.send_done()

    def logged_details(self) -> str:
        counts = usage(list(self.results.values()))
        return (
            f", {counts['prompt_tokens']:,} tokens in and {counts['completion_tokens']:,} out" if self.results else ""
        )

    async def _deltas(self, prepared: Prepared, mailbox: Mailbox) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each delta with the number of its prompt."""
        detokenizer = self.service.client.detokenizer
        transcripts: list[Transcripts] = [{} for _ in prepared.requests]
        while len(self.results) < len(prepared.requests):
            output = await mailbox.outputs.get()
            if output.error and is_clients_fault(output.error):
                raise prepared.wording.error(output.error)
            number = output.request_id.number
            with log.collecting() as notes:
                delta = detokenizer.delta(output, transcripts[number])
            prepared.notes.extend(map(prepared.wording.note, notes))
            if delta.result:
                self.results[number] = delta.result
                self.service.metrics.record(delta.result, time.monotonic() - self.arrived_at)
            yield number, delta

    async def _stream(self, prepared: Prepared, options: StreamOptions, mailbox: Mailbox) -> None:
        """The headers wait for the first token, so that media which proves damaged still gets a 400."""
        num_prompt_tokens = sum(len(request.prompt) for request in prepared.requests)
        num_generated = 0
        async for number, delta in self._deltas(prepared, mailbox):
            num_generated += delta.token_id is not None
            await self.begin_stream()
            for chunk in prepared.reply.chunks(number, delta):
                if options.include_usage:
                    so_far = token_counts(num_prompt_tokens, num_generated)
                    chunk["usage"] = so_far if options.continuous_usage_stats else None
                await self.send_event(chunk | _take_notes(prepared))
        if options.include_usage:
            await self.send_event(prepared.reply.chunk([]) | {"usage": usage(list(self.results.values()))})
        await self.end_stream(None)


class Tokenization(Exchange[Json]):
    """vLLM's /tokenize and /detokenize."""

    def prepare(self, body: Shape, fence: Fence) -> Json:
        return self.service.preparer.convert_tokens(body, fence)

    async def answer(self, prepared: Json, stack: ExitStack) -> None:
        await self.send_whole(lambda: prepared)


def _take_notes(prepared: Prepared) -> Json:
    notes = prepared.notes[:]
    prepared.notes.clear()
    return {"notes": notes} if notes else {}
