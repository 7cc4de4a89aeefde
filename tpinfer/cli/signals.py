"""TERM, INT and USR1 stop a job cleanly. A second signal means no more than the first, since SLURM often sends two."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tpinfer import log
from tpinfer.errors import Stopped
from tpinfer.place import LAUNCHER_PID

if TYPE_CHECKING:
    from tpinfer.distributed.world import World

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
PR_SET_PDEATHSIG = 1


def watchdog() -> Any:
    """This job's watchdog, if it has got as far as having one. Asking does not import torch."""
    joined = getattr(sys.modules.get("tpinfer.distributed.joining"), "joined", lambda: None)()
    return joined and joined.watchdog


def end_with_launcher() -> None:
    """Ranks would outlive a SIGKILL to torchrun or to the `tpinfer` script, and hold their cards."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and LAUNCHER_PID not in os.environ:
        return
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.environ.get(LAUNCHER_PID) not in (None, str(os.getppid())):  # it has gone already
        os._exit(1)


def install() -> None:
    """Until there is work to save, a signal ends the job at once."""

    def stop(number: int, _: object) -> None:
        _handle(signal.SIG_IGN)
        stopped = Stopped(number)
        dog = watchdog()
        if dog:
            dog.check_neighbours()  # a launcher sends TERM to the survivors of a crash, and the crash is the news
            dog.end_job(str(stopped), stopped.exit_code)
        log.note(str(stopped))
        module = sys.modules.get("tpinfer.distributed.watchdog")
        if module:
            module.exit_now(stopped.exit_code, str(stopped))
        os._exit(stopped.exit_code)

    _handle(stop)


@contextmanager
def stopping_together(world: "World") -> Iterator[None]:
    """Inside, a signal stops every rank at the same step. Afterwards the job is ending anyway."""
    _handle(lambda number, _: world.signals.note(number))
    try:
        yield
    finally:
        _handle(signal.SIG_IGN)


def _handle(handler: Any) -> None:
    for number in SIGNALS:
        signal.signal(number, handler)
