"""Starts a process for each rank on this host, and sees to it that none outlives the engine."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from tpinfer import log
from tpinfer.engine.calling.settings import EngineSettings
from tpinfer.engine.calling.wire import Wire
from tpinfer.errors import TpinferError
from tpinfer.place import LISTENER_VARIABLE

#: Each rank is a new interpreter that runs this module. The program's own script is never imported again.
RANK_MODULE = "tpinfer.engine.calling.rank_process"


class RankProcesses:
    """Each rank has a wire to the program. It sends None once it is ready, and its error if it fails."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.wires: list[Wire] = []
        #: Why the ranks have gone.
        self.failure: TpinferError | None = None
        self.has_ended = threading.Event()
        self.lock = threading.RLock()

    def start(self, settings: EngineSettings) -> None:
        """Return once the model is loaded. If that fails or is interrupted, no rank is left."""
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                for rank in range(settings.num_ranks_to_start):
                    self._start_rank(rank, settings, listener)
            for _ in self.wires:
                failure = self._next_message()
                if failure:
                    raise failure
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=lambda: self.stop(self._next_message()), daemon=True).start()

    def stop(self, failure: TpinferError | None = None) -> None:
        """Kill the ranks and wait for them. They hold nothing that needs saving."""
        if os.getpid() != self.owner:  # a process that the program has forked is exiting
            return
        with self.lock:
            self.failure = self.failure or failure or TpinferError("This engine has been closed.")
            for process in self.processes:
                process.kill()
            for process in self.processes:
                process.wait()
            for wire in self.wires:
                wire.hang_up()
            self.has_ended.set()

    def _start_rank(self, rank: int, settings: EngineSettings, listener: socket.socket) -> None:
        size = settings.num_ranks_to_start
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": listener.getsockname()[1]}
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, **place, **meeting}
        environment[LISTENER_VARIABLE] = listener.fileno()
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = socket.socketpair()
        self.wires.append(Wire(ours))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", RANK_MODULE, str(theirs.fileno()), str(self.owner)],
                env={name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), listener.fileno()),
                start_new_session=True,  # so that Ctrl-C reaches the program alone
            )
        self.processes.append(process)
        with suppress(ConnectionError):  # a rank that could not start is reported by `_next_message`
            self.wires[rank].send((settings, log.verbose))

    def _next_message(self) -> TpinferError | None:
        """Wait until any rank says that it is ready, says why it has failed, or ends."""
        with selectors.DefaultSelector() as selector:
            for rank, wire in enumerate(self.wires):
                selector.register(wire.socket, selectors.EVENT_READ, rank)
            rank = min(key.data for key, _ in selector.select())
        try:
            message: TpinferError | None = self.wires[rank].receive()
            return message
        except ConnectionError:
            return _lost(rank, self.processes[rank].wait())


def _lost(rank: int, code: int) -> TpinferError:
    if code >= 0:
        return TpinferError(f"The engine lost rank {rank}, which exited with {code}. Its own error is on stderr.")
    cause = " The usual killer is a host that is out of memory." if code == -signal.SIGKILL else ""
    return TpinferError(f"The engine lost rank {rank}, which was ended by {signal.Signals(-code).name}.{cause}")
