"""Python objects between a program and the ranks that it has started. No other process can reach these sockets."""

import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tpinfer.errors import first_line

LENGTH_BYTES = 8


class Wire:
    """One end of a pair of sockets. One thread may send while another receives."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def send(self, message: Any) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(len(pickled).to_bytes(LENGTH_BYTES), socket.MSG_NOSIGNAL)
        self.socket.sendall(pickled, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Raises `ConnectionError` once either end has closed."""
        return pickle.loads(self._read(int.from_bytes(self._read(LENGTH_BYTES))))

    def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest:
            count = self.socket.recv_into(rest)
            if not count:
                raise ConnectionResetError("The other end has closed.")
            rest = rest[count:]
        return content

    def hang_up(self) -> None:
        """Wake any thread that is waiting, at either end."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.socket.close()


class CallMessage(NamedTuple):
    """The first message of a call."""

    #: "tokenizer", "stream" or "answer_all".
    method: str
    #: The program's working directory, from which its relative paths count.
    folder: str
    #: The call's options, checked and without any logits processors.
    options: dict[str, Any]
    num_conversations: int
    num_processors: int


class CallbackFailed(NamedTuple):
    kind: str
    message: str


def answer_callbacks(wire: Wire, functions: Sequence[Callable[..., Any]]) -> None:
    """Run the program's functions for rank 0, until it closes the wire."""
    with wire.socket, suppress(OSError):
        while True:
            index, arguments = wire.receive()
            try:
                wire.send(functions[index](*arguments))
            except Exception as error:
                wire.send(CallbackFailed(type(error).__name__, first_line(error)))


class Callbacks:
    """Rank 0's side of `answer_callbacks`. The functions stay in the program, along with whatever they refer to."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.lock = threading.Lock()

    def call(self, index: int, *arguments: Any) -> Any:
        with self.lock:
            self.wire.send((index, arguments))
            reply = self.wire.receive()
        if isinstance(reply, CallbackFailed):  # the error's own class may exist in the program alone
            raise type(reply.kind, (Exception,), {})(reply.message)
        return reply
