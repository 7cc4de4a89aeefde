"""`--server`: one question or a chat, answered by a running server. It imports no torch."""

import signal
from collections.abc import Sequence
from functools import partial
from typing import Any, TextIO

from tpinfer.chat.terminal import Pipe
from tpinfer.cli.arguments import Arguments, GeneralOptions, RankOptions, RemoteOptions
from tpinfer.cli.chat_host import ChatHost
from tpinfer.cli.printer import Printer, summarise
from tpinfer.cli.prompts import check_drawing, read_question
from tpinfer.engine.outputs.results import Result
from tpinfer.errors import EXIT_ROWS_FAILED, InputError, TpinferError
from tpinfer.locations import is_upload_id
from tpinfer.messages import MediaPart, Turn
from tpinfer.options import EngineOptions, ModelOptions, ParallelOptions, RequestOptions, ServerOptions, flag
from tpinfer.remote.asking import chat_body, deltas
from tpinfer.remote.connection import Connection

SERVERS_OWN = {*ModelOptions.names(), *EngineOptions.names(), *ParallelOptions.names(), *RankOptions.names()} - {
    "model"
}


def main(arguments: Arguments, out: TextIO) -> int:
    values = arguments.values
    for name in sorted(values.keys() & SERVERS_OWN):
        raise InputError(f"{flag(name)} is set where the server is started, and does not go with --server.")
    options = RemoteOptions.pick(values)
    connection = Connection(options.server or "", options.api_key or next(iter(ServerOptions().keys), None))
    return (_chat if arguments.command == "chat" else _answer_one)(arguments, connection, out)


def _answer_one(arguments: Arguments, connection: Connection, out: TextIO) -> int:
    if "save_frames" in arguments.values:
        raise InputError(
            "--save-frames needs the model's processor. Give it to `tpinfer plan`, which loads no weights."
        )
    turns, options = read_question(arguments)
    drawing = check_drawing(arguments, turns)
    printer = Printer(out, GeneralOptions.pick(arguments.values).json)
    for delta in deltas(connection, chat_body(connection, arguments.values.get("model"), turns, options), turns):
        printer.show(delta)
    assert printer.result
    summarise(printer.result)
    if drawing:
        _draw(drawing, printer.result)
    return 0


def _draw(path: str, result: Result) -> None:
    from tpinfer.media import Document, Media, open_media
    from tpinfer.media.drawing import save_drawing

    def media_at(index: int) -> Media:
        entry = result.media[index]
        media = open_media(entry["path"])
        return media.pages[entry["page"] - 1] if isinstance(media, Document) else media

    save_drawing(path, result.boxes, result.media, media_at)


def _chat(arguments: Arguments, connection: Connection, out: TextIO) -> int:
    def build(turns: Sequence[Turn], options: RequestOptions) -> dict[str, Any]:
        return chat_body(connection, arguments.values.get("model"), turns, options)

    connection.get("/v1/models")  # so that a wrong address or key is found before a question is typed
    host = ChatHost(arguments, out, partial(_look_at, connection))
    host.open_input()
    try:
        while body := host.next_request(build):
            _answer(host, connection, body)
    finally:
        host.input.restore()
    return EXIT_ROWS_FAILED if host.has_failed and not host.input.is_interactive else 0


def _answer(host: ChatHost, connection: Connection, body: dict[str, Any]) -> None:
    source: Pipe = host.input
    between_answers = signal.signal(signal.SIGINT, lambda *_: connection.stop())
    try:
        with source.watching(connection.stop):
            for delta in deltas(connection, body, host.asked or ()):
                host.show(delta)
    except TpinferError as error:
        host.report(error)
    finally:
        signal.signal(signal.SIGINT, between_answers)


def _look_at(connection: Connection, part: MediaPart) -> bool:
    """A URL is read only with its question, and is taken for a video."""
    location = connection.reachable(part.location)
    return not is_upload_id(location) or connection.get(f"/v1/files/{location}/media")["kind"] == "video"
