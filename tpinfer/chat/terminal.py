"""Lines from a person or a pipe, and Ctrl-C while an answer is being given."""

import os
import re
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tpinfer.errors import InputError

PROMPT = "> "
CTRL_C, CTRL_D = b"\x03", b"\x04"
POLL_SECONDS = 0.05


class Pipe:
    is_interactive = False

    def read_line(self) -> str | None:
        """None at the end of the input."""
        line = sys.stdin.buffer.readline()
        try:
            return line.decode("utf-8-sig").rstrip("\r\n") if line else None
        except UnicodeDecodeError:
            raise InputError("A line of the input is not UTF-8 text.") from None

    @contextmanager
    def watching(self, on_ctrl_c: Callable[[], None]) -> Iterator[None]:
        yield

    def restore(self) -> None:
        pass


class Terminal(Pipe):
    """Ctrl-C is read as a key. As a signal it would reach torchrun, which would end every rank."""

    is_interactive = True

    def __init__(self) -> None:
        import readline  # importing it gives `input` line editing and history

        self.readline = readline
        self.descriptor = sys.stdin.fileno()
        self.original = termios.tcgetattr(self.descriptor)
        self.typed_ahead = b""
        settings = termios.tcgetattr(self.descriptor)
        settings[tty.CC][termios.VINTR] = b"\0"
        termios.tcsetattr(self.descriptor, termios.TCSANOW, settings)
        readline.parse_and_bind(r'"\C-c": kill-whole-line')

    def read_line(self) -> str | None:
        if self.typed_ahead.startswith(CTRL_D):
            return None
        start, *rest = re.split(rb"[\r\n]", self.typed_ahead, maxsplit=1)
        text = start.decode(errors="replace")
        self.typed_ahead = b"".join(rest)
        if rest:
            print(f"{PROMPT}{text}", file=sys.stderr, flush=True)
            return text
        self.readline.set_startup_hook(lambda: self.readline.insert_text(text))
        try:
            return input(PROMPT)
        except EOFError:
            print(file=sys.stderr)
            return None

    @contextmanager
    def watching(self, on_ctrl_c: Callable[[], None]) -> Iterator[None]:
        """Other keys are kept for the next line."""
        settings = termios.tcgetattr(self.descriptor)
        done = threading.Event()
        tty.setcbreak(self.descriptor, termios.TCSANOW)
        watcher = threading.Thread(target=self._watch, args=(on_ctrl_c, done), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            termios.tcsetattr(self.descriptor, termios.TCSANOW, settings)

    def _watch(self, on_ctrl_c: Callable[[], None], done: threading.Event) -> None:
        while not done.is_set():
            if select.select([self.descriptor], [], [], POLL_SECONDS)[0]:
                keys = os.read(self.descriptor, 4096) or CTRL_D  # nothing means that the terminal has gone
                _, ctrl_c, self.typed_ahead = (self.typed_ahead + keys).rpartition(CTRL_C)
                if ctrl_c:
                    on_ctrl_c()
                if keys == CTRL_D:
                    done.wait(POLL_SECONDS)

    def restore(self) -> None:
        termios.tcsetattr(self.descriptor, termios.TCSANOW, self.original)


def open_input() -> Pipe:
    return Terminal() if sys.stdin.isatty() else Pipe()
