"""Calls to a server, with its refusals as tpinfer's own errors."""

import hashlib
import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

import requests

from tpinfer import log
from tpinfer.errors import ContextTooLong, InputError, TpinferError, first_line
from tpinfer.locations import local_path

CONNECT_SECONDS = 10


class Connection:
    def __init__(self, url: str, key: str | None) -> None:
        """`url` is as the server prints it, with or without the scheme and the /v1."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.session = requests.Session()
        if key:
            self.session.headers["Authorization"] = f"Bearer {key}"
        self.streaming: requests.Response | None = None
        self.is_stopped = False

    def get(self, route: str) -> Any:
        with self._failures():
            return self._send("GET", route).json()

    def events(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield a stream's events. It ends early if `stop` is called."""
        self.is_stopped = False
        with self._failures(), closing(self._send("POST", route, json=body, stream=True)) as self.streaming:
            for line in self.streaming.iter_lines(log.MIB) if not self.is_stopped else ():
                data = line.removeprefix(b"data: ")
                if data == b"[DONE]":
                    return
                event = json.loads(data) if data else {}
                if "error" in event:
                    raise TpinferError(event["error"]["message"])
                yield event
            if not self.is_stopped:
                raise TpinferError(f"The server at {self.url} closed the connection before its answer ended.")

    def stop(self) -> None:
        """End the stream, from any thread."""
        self.is_stopped = True
        if self.streaming is not None:
            with suppress(OSError, RuntimeError, ValueError):
                self.streaming.raw.shutdown()

    def reachable(self, location: Any) -> Any:
        """Return what the server knows the location by. A file is uploaded, unless the server still has it."""
        if isinstance(location, list | tuple):
            return list(map(self.reachable, location))
        path = local_path(location)
        if not path:
            return location
        if os.path.isdir(path):
            raise InputError(
                f"{location}: a folder of frames cannot be sent to a server. List its files in --messages."
            )
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                fingerprint = _fingerprint(path, os.fstat(file.fileno()))
                known = (card for card in self.get("/v1/files")["data"] if card.get("fingerprint") == fingerprint)
                return (next(known, None) or self._upload(file, os.path.basename(path), fingerprint))["id"]
        except FileNotFoundError:
            raise InputError(f"{location}: no such file.") from None
        except OSError as error:
            raise InputError(f"{location}: {error.strerror}.") from None

    def _upload(self, file: BinaryIO, name: str, fingerprint: str) -> Any:
        """requests would read a form's file into memory, so the form is written here."""
        boundary = secrets.token_hex(16)
        quoted = name.translate({ord('"'): "%22", ord("\\"): "%5C", ord("\r"): "%0D", ord("\n"): "%0A"})
        field = f"--{boundary}\r\nContent-Disposition: form-data; name="

        def form() -> Iterator[bytes]:
            yield f'{field}"fingerprint"\r\n\r\n{fingerprint}\r\n'.encode()
            yield f'{field}"file"; filename="{quoted}"\r\n\r\n'.encode(errors="replace")
            with closing(log.Progress(f"Sending {name}", os.fstat(file.fileno()).st_size, "B")) as progress:
                while chunk := file.read(log.MIB):
                    progress.advance(len(chunk))
                    yield chunk
            yield f"\r\n--{boundary}--\r\n".encode()

        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        with self._failures():
            return self._send("POST", "/v1/files", data=form(), headers=headers).json()

    def _send(self, method: str, route: str, **settings: Any) -> requests.Response:
        response = self.session.request(method, self.url + route, timeout=(CONNECT_SECONDS, None), **settings)
        if response.ok:
            return response
        try:
            error = response.json()["error"]
            message, code = error["message"], error["code"]
        except (ValueError, KeyError, TypeError):
            raise TpinferError(f"{self.url} answered {response.status_code}. Is it a tpinfer server?") from None
        if response.status_code == 401:
            raise InputError(f"{message} Give it with --api-key or TPINFER_API_KEY.")
        if code == "context_length_exceeded":
            raise ContextTooLong(message)
        raise InputError(message) if response.status_code in (400, 404, 413) else TpinferError(message)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (requests.RequestException, json.JSONDecodeError, UnicodeError) as error:
            if self.is_stopped:
                return
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            why = getattr(cause, "strerror", None) or first_line(cause)
            raise TpinferError(f"No answer from {self.url}: {why}. Is `tpinfer serve` running there?") from None


def _fingerprint(path: str, status: os.stat_result) -> str:
    facts = (socket.gethostname(), path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
