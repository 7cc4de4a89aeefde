"""The entry point of every rank: picks the command, and turns failures into one line and an exit code."""

import gc
import os
import sys
import traceback
import warnings
from contextlib import nullcontext, suppress
from importlib import import_module
from types import ModuleType
from typing import NoReturn, TextIO

from tpinfer import log
from tpinfer.cli import signals
from tpinfer.cli.arguments import Arguments, GeneralOptions, read_command_line
from tpinfer.errors import Stopped, TpinferError, explained
from tpinfer.options import ModelOptions, VllmOptions
from tpinfer.place import current_place
from tpinfer.spinning import spin_briefly
from tpinfer.startup.head_start import head_start
from tpinfer.startup.model_index import keep_model_index
from tpinfer.startup.postponed import postpone_imports


def main(argv: list[str] | None = None) -> int:
    try:
        arguments = read_command_line(sys.argv[1:] if argv is None else argv)
    except TpinferError as error:
        return report(error)
    if arguments.reply:
        if current_place().rank == 0:
            with suppress(BrokenPipeError):
                print(arguments.reply, flush=True)
        return 0
    if current_place().rank and not arguments.has_ranks:
        return 0
    signals.end_with_launcher()
    prepare_process(GeneralOptions.pick(arguments.values).verbose)
    for remark in VllmOptions.pick(arguments.values).remarks():
        log.note(remark)
    code = _dispatch(arguments, _take_stdout())
    joining = sys.modules.get("tpinfer.distributed.joining")
    if joining:
        joining.leave()
    return code if current_place().local_rank == 0 else 0


def finish(code: int) -> NoReturn:
    """Exit without unloading torch, which takes a second, and without waiting for a download that nobody needs."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def report(error: TpinferError) -> int:
    """For an error that every rank has.

    Only each node's first rank exits with the code. Were another to fail first, torchrun could kill rank 0 unheard.
    """
    log.note(str(error) if isinstance(error, Stopped) else f"error: {error}")
    return error.exit_code if current_place().local_rank == 0 else 0


def _dispatch(arguments: Arguments, out: TextIO) -> int:
    try:
        command = import_command(arguments)
        log.lap("Imports")
        return int(command.main(arguments, out))
    except BrokenPipeError:
        return 0
    except Exception as error:
        if log.verbose:
            traceback.print_exc()
        watchdog = signals.watchdog()
        if isinstance(error, TpinferError) and (error.shared or current_place().size == 1):
            return report(error)
        if isinstance(error, TpinferError) and watchdog is None:
            # The ranks have not met, and another node may not have this error, so each node's first rank says it.
            if current_place().local_rank == 0:
                log.say(f"error: {error}")
            return error.exit_code
        message = str(explained(error))
        code = explained(error).exit_code
        if watchdog:
            watchdog.end_job(f"The job failed at {watchdog.name(watchdog.rank)}: {message}", code)
        log.say(f"error: {message}")
        sys.exit(code)


def import_command(arguments: Arguments) -> ModuleType:
    """Importing torch and Transformers makes a million lasting objects, which the collector would scan many times."""
    name = f"tpinfer.cli.{'remote' if 'server' in arguments.values else arguments.command}"
    if name in sys.modules:  # the launcher has imported it, and has made the head start
        return sys.modules[name]
    gc.disable()
    try:
        with head_start(ModelOptions.pick(arguments.values)) if arguments.has_ranks else nullcontext():
            return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _take_stdout() -> TextIO:
    """Keep stdout for the answer. Whatever a library prints there, from C++ too, goes to stderr."""
    out = open(os.dup(1) if current_place().rank == 0 else os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    os.dup2(2, 1)
    return out


def prepare_process(verbose: bool) -> None:
    signals.install()
    log.verbose = verbose
    spin_briefly()
    postpone_imports()
    keep_model_index()
    if not verbose:
        warnings.simplefilter("ignore")
        for name, value in {
            "TRANSFORMERS_VERBOSITY": "error",
            "HF_HUB_VERBOSITY": "error",
            "TORCH_CPP_LOG_LEVEL": "FATAL",
        }.items():
            os.environ.setdefault(name, value)
