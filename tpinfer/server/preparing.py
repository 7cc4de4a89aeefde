"""From a request's body to the core's requests. This runs on worker threads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from tpinfer import cancellation, log
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.request import Request
from tpinfer.errors import TpinferError, reading
from tpinfer.families.messages import MediaPart, Turn, media_parts, parse_messages
from tpinfer.families.visuals import check_media
from tpinfer.lanes import Lanes
from tpinfer.media import Media, fetch_media, open_media
from tpinfer.media.fence import Fence
from tpinfer.options import RequestOptions
from tpinfer.planner.prompting import HINT, Remarks
from tpinfer.protocol import errors
from tpinfer.protocol.errors import ApiError
from tpinfer.protocol.requests import Body, ChatCompletionRequest, CompletionRequest, StreamOptions
from tpinfer.protocol.responses import ChatReply, Echo, Reply, TextReply
from tpinfer.server import limits

#: OpenAI's default for /v1/completions.
COMPLETION_TOKENS = 16
#: An absolute path, but not the path of a URL or of a place in a schema.
PATH = re.compile(r"(?:file://|(?<![^\s'\"(=]))/[^\s'\"):]+(?<![.,])")


@dataclass(frozen=True)
class Wording:
    """Puts the engine's messages in a client's terms: its own fields, the served name, and no paths."""

    own_name: str
    served_name: str
    fields: Mapping[str, str]
    subject: str

    def note(self, text: str) -> str:
        return self._without_paths(errors.spelt(text, self.fields))

    def error(self, error: TpinferError) -> ApiError:
        refusal = errors.from_refusal(error, self.fields, self.subject)
        return ApiError(400, self._without_paths(str(refusal)), refusal.param, refusal.code)

    def _without_paths(self, text: str) -> str:
        pieces = text[:2000].split(self.own_name) if "/" in self.own_name else [text[:2000]]
        return self.served_name.join(PATH.sub(_last_part, piece) for piece in pieces)


@dataclass(frozen=True)
class Prepared:
    #: One for each prompt.
    requests: list[Request]
    reply: Reply
    #: None if the answer is not streamed.
    stream: StreamOptions | None
    wording: Wording
    notes: list[str]


class Preparer:
    """Requests are prepared side by side. Only the opening of pictures and videos, which takes memory, takes turns."""

    def __init__(self, builder: RequestBuilder, defaults: RequestOptions, names: tuple[str, ...]) -> None:
        self.builder = builder
        self.defaults = defaults
        self.names = names
        self.setup = builder.setup
        self.prompter = builder.prompter
        self.context = int(self.setup.options.max_model_len or 0)
        self.media_lanes = Lanes()

    def prepare(self, shape: type[Body], content: bytearray, fence: Fence) -> Prepared:
        """The work ends soon after the fence is closed."""
        body = _parse(shape, content)
        self.check_model(body.model)
        wording = Wording(self.prompter.name, self.names[0], body.option_fields(), body.subject)
        try:
            with cancellation.cancelled_by(lambda: fence.is_closed), log.collecting() as notes, reading("The request"):
                options = self.defaults.updated(body.values())
                if isinstance(body, ChatCompletionRequest):
                    requests, reply = self._chat(body, options, fence)
                else:
                    assert isinstance(body, CompletionRequest)
                    requests, reply = self._completion(body, options)
                self._check_logprobs(requests, wording.fields["top_logprobs"])
        except TpinferError as error:
            if errors.is_clients_fault(error):
                raise wording.error(error) from None
            raise
        stream = (body.stream_options or StreamOptions()) if body.stream else None
        return Prepared(requests, reply, stream, wording, list(map(wording.note, notes)))

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name!r:.100} is not served here. This server has {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")

    def _chat(self, body: ChatCompletionRequest, options: RequestOptions, fence: Fence) -> tuple[list[Request], Reply]:
        turns = parse_messages(body.conversation(), options)
        check_media(self.prompter, media_parts(turns), self.setup.options.limit_mm_per_prompt)
        turns = [self._fetched(turn, fence) for turn in turns]
        lines = replace(self.builder.lines, fence=fence)
        if not self.setup.model_options.speech_model:
            lines = replace(lines, transcribe=None)
        request = self.builder.build(turns, options, self._open, Remarks(passed_over={HINT}), lines)
        reply = ChatReply(self.names[0], options.n or 1, self._token_bytes, body.include_reasoning is not False)
        return [self._with_room(request, body)], reply

    def _completion(self, body: CompletionRequest, options: RequestOptions) -> tuple[list[Request], Reply]:
        options = replace(options, max_tokens=options.max_tokens or COMPLETION_TOKENS, tools=None, tool_choice=None)
        requests = []
        for prompt in body.prompts:
            cancellation.check()
            requests.append(self._with_room(self.builder.build_raw(prompt, options), body, options))
        decode = self.prompter.tokenizer.decode
        texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in body.prompts] if body.echo else []
        echoes = [Echo(text, int(request.prompt.ids[0])) for text, request in zip(texts, requests)]
        scores_prompts = options.prompt_logprobs is not None
        return requests, TextReply(self.names[0], options.n or 1, self._token_bytes, echoes, scores_prompts)

    def _fetched(self, turn: Turn, fence: Fence) -> Turn:
        """Every picture and video passes the fence here, and subtitles pass it in `LineReader`."""

        def fetched(part: MediaPart) -> MediaPart:
            return replace(part, location=fetch_media(part.location, self.setup.model_options.timeout, fence))

        return replace(turn, parts=tuple(fetched(part) if isinstance(part, MediaPart) else part for part in turn.parts))

    def _open(self, part: MediaPart) -> Media:
        return self.media_lanes.run(lambda: open_media(part.location, part.options.sample_fps))

    def _with_room(self, request: Request, body: Body, options: RequestOptions | None = None) -> Request:
        """With no limit from anyone, an answer may fill the context. A client's own limit is refused and not cut."""
        if body.only_reads:
            return replace(request, only_reads=True)
        room = self.context - len(request.prompt)
        field = body.option_fields()["max_tokens"]
        asked = getattr(body, field)
        if asked and asked > room:
            raise ApiError(
                400,
                f"The maximum context length is {self.context:,} tokens. The prompt has {len(request.prompt):,}, "
                f"which leaves {room:,}, and {field} is {asked:,}.",
                field,
                "context_length_exceeded",
            )
        if asked or (options or self.defaults).max_tokens:
            return request
        width = _logprobs_per_step(request)
        if room * width > limits.LOGPROBS:
            room = limits.LOGPROBS // width
            log.note(f"With this many log-probabilities, an answer may have {room:,} tokens.")
        return replace(request, sampling=replace(request.sampling, max_tokens=room))

    def _check_logprobs(self, requests: list[Request], field: str) -> None:
        count = sum(_logprobs_per_step(request) * (request.sampling.max_tokens or 0) for request in requests)
        for request in requests:
            if request.first_scored:
                count += len(request.prompt) * request.num_samples * max(1, request.sampling.prompt_logprobs or 0)
        if count > limits.LOGPROBS:
            message = f"The answer could have {count:,} log-probabilities, and the limit is {limits.LOGPROBS:,}."
            raise ApiError(400, f"{message} Lower max_tokens, n or {field}.", field)
        if count:
            self._token_bytes(0)  # the first call takes a second, which the event loop cannot spare

    def _token_bytes(self, token_id: int) -> bytes:
        return self.builder.grammars.vocabulary.decode_bytes([token_id])


def _logprobs_per_step(request: Request) -> int:
    sampling = request.sampling
    return 0 if sampling.top_logprobs is None else (sampling.n or 1) * max(1, sampling.top_logprobs)


def _last_part(path: re.Match[str]) -> str:
    return f".../{path[0].rstrip('/').rpartition('/')[2]}"


def _parse(shape: type[Body], content: bytearray) -> Body:
    marks = sum(map(content.count, b",[{"))
    if marks > limits.JSON_MARKS:
        raise ApiError(413, f"The body has {marks:,} commas and brackets, and the limit is {limits.JSON_MARKS:,}.")
    try:
        value = from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion" not in str(error):
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    else:
        if not _is_nested_deeper(value, limits.JSON_DEPTH):
            return _validated(shape, value)
    raise ApiError(400, f"The body is nested more than {limits.JSON_DEPTH} deep.")


def _validated(shape: type[Body], value: Any) -> Body:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise errors.from_validation(error) from None


def _is_nested_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [item for holder in holders for item in holder]
    return any(isinstance(item, dict | list) for item in level)
