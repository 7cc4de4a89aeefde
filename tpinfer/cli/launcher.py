"""The `tpinfer` script: starts torchrun over the visible GPUs, and exits with the code of the rank that failed."""

import logging
import os
import signal
import sys
from typing import NoReturn

from tpinfer import log
from tpinfer.cli import main as rank_main
from tpinfer.cli.arguments import Arguments, GeneralOptions, RankOptions, parse
from tpinfer.cli.signals import SIGNALS
from tpinfer.errors import InputError, TpinferError, first_line
from tpinfer.options import ModelOptions, ServerOptions
from tpinfer.place import current_place, meeting_point, tasks_per_node, under_srun


def main() -> NoReturn:
    rank_main.finish(_run(sys.argv[1:]))


def _run(argv: list[str]) -> int:
    try:
        arguments = parse(argv)
        # Where something else has started one process for each rank, this is one of them.
        crowded = under_srun() and max(tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])) > 1
        if arguments.wants_help or arguments.command == "plan" or "RANK" in os.environ or crowded:
            return rank_main.main(argv)
        rank_main.prepare_process(GeneralOptions.pick(arguments.values).verbose)
        return _launch(argv, arguments)
    except TpinferError as error:
        return rank_main.report(error)


def _nodes() -> tuple[int, int]:
    """How many nodes there are, and which this is."""
    if under_srun():
        return current_place().size, current_place().rank
    try:
        nodes, node = int(os.environ.get("TPINFER_NODES", 1)), int(os.environ.get("TPINFER_NODE_RANK", 0))
    except ValueError:
        nodes = node = 0
    if not 0 <= node < nodes:
        raise InputError("The number of nodes must be 1 or more, and this node's number from 0 to one less than that.")
    return nodes, node


def _launch(argv: list[str], arguments: Arguments) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from tpinfer.distributed import machine
    from tpinfer.distributed.nccl import NETWORK_ADVICE
    from tpinfer.distributed.watchdog import JOIN_SECONDS

    options, is_server = ModelOptions.pick(arguments.values), arguments.command == "serve"
    gpus, (nodes, node) = machine.gpu_count(options.device), _nodes()
    ranks = RankOptions.pick(arguments.values).on_each_node(nodes) or gpus or 1
    seconds = options.timeout or JOIN_SECONDS
    machine.check_enough_gpus(ranks, gpus)
    if ranks == nodes == 1:
        return rank_main.main(argv)
    where, flags = "this machine", ["--standalone", "--local-addr=127.0.0.1"]
    if nodes > 1:
        host, port = meeting_point()
        where = f"{host}:{port}"
        flags = [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
        flags.append(f"--rdzv-conf=timeout={seconds:.0f}")
    os.environ["PET_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in (*SIGNALS, signal.SIGHUP, signal.SIGQUIT))
    if is_server:  # torchrun kills its ranks this long after it has passed a signal on
        draining = ServerOptions.pick(arguments.values).shutdown_timeout
        os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(round(draining) + 10)
    if not log.verbose:
        logging.disable()
    try:
        # After "--", torchrun does not take one of our words for an abbreviation of its own flags.
        torchrun.main([*flags, f"--nproc-per-node={ranks}", "-m", "--", "tpinfer", *argv])
    except SignalException as stopped:
        return 0 if is_server and stopped.sigval in SIGNALS else 128 + stopped.sigval
    except ChildFailedError as failed:
        rank, first = failed.get_first_failure()
        if first.exitcode < 0:
            log.say(f"error: Rank {rank} was ended by {signal.Signals(-first.exitcode).name}.")
        return int(first.exitcode if first.exitcode > 0 else 128 - first.exitcode)
    except RuntimeError as error:
        log.say(
            f"error: The {nodes} nodes did not meet at {where} within {seconds:g} s ({first_line(error)}). "
            f"Check MASTER_ADDR, MASTER_PORT and that every node has started. {NETWORK_ADVICE}"
        )
        return 1
    return 0
