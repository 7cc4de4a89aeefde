"""The `tpinfer` script: starts torchrun over the visible GPUs, and exits with the code of the rank that failed."""

import logging
import os
import signal
import sys
from typing import NoReturn

from tpinfer import log
from tpinfer.cli import main as rank_main
from tpinfer.cli.arguments import Arguments, GeneralOptions, RankOptions, read_command_line
from tpinfer.cli.signals import LAUNCHER_PID, SIGNALS
from tpinfer.errors import InputError, TpinferError, first_line
from tpinfer.options import ModelOptions, ParallelOptions, ServerOptions
from tpinfer.place import current_place, in_pod, meeting_point, tasks_per_node, under_srun


def main() -> NoReturn:
    rank_main.finish(_run(sys.argv[1:]))


def _run(argv: list[str]) -> int:
    try:
        arguments = read_command_line(argv)
        if arguments.reply or not arguments.has_ranks or _is_a_rank(arguments):
            return rank_main.main(argv)
        rank_main.prepare_process(GeneralOptions.pick(arguments.values).verbose)
        return _launch(argv, arguments)
    except TpinferError as error:
        return rank_main.report(error)


def _is_a_rank(arguments: Arguments) -> bool:
    """Whether something else has started one process for each rank. Kubeflow sets RANK too, for a whole pod."""
    env = os.environ
    if "RANK" not in env:
        return under_srun() and max(tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])) > 1
    is_node = in_pod() or env.get("WORLD_SIZE", "1") == "1" or "gpus" in arguments.values
    return "LOCAL_RANK" in env or not is_node


def _nodes() -> tuple[int, int]:
    """How many nodes there are, and which this is."""
    env = os.environ
    if under_srun() and "RANK" not in env:
        return current_place().size, current_place().rank
    preset = (env.get("PET_NNODES", env.get("WORLD_SIZE", "1")), env.get("PET_NODE_RANK", env.get("RANK", "0")))
    usual = preset if "RANK" in env or "PET_NNODES" in env else ("1", "0")
    try:
        nodes = int(env.get("TPINFER_NODES", usual[0]))
        node = int(env.get("TPINFER_NODE_RANK", usual[1]))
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

    options = ModelOptions.pick(arguments.values)
    is_server = arguments.command == "serve"
    gpus = machine.gpu_count(options.device)
    nodes, node = _nodes()
    parallel = ParallelOptions.pick(arguments.values)
    ranks = RankOptions.pick(arguments.values).gpus or parallel.ranks_on_each_node(nodes, gpus)
    if parallel.given:  # otherwise the nodes may differ in size
        parallel.layout(ranks * nodes)
    seconds = options.timeout or JOIN_SECONDS
    machine.check_enough_gpus(ranks, gpus)
    for name in ("RANK", "WORLD_SIZE"):  # a pod's, which its ranks must not take for their own
        os.environ.pop(name, None)
    if ranks == nodes == 1:
        return rank_main.main(argv)
    where = "this machine"
    flags = ["--standalone", "--local-addr=127.0.0.1"]
    if nodes > 1:
        host, port = meeting_point()
        where = f"{host}:{port}"
        flags = [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
        flags.append(f"--rdzv-conf=timeout={seconds:.0f}")
    os.environ["PET_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in (*SIGNALS, signal.SIGHUP, signal.SIGQUIT))
    os.environ[LAUNCHER_PID] = str(os.getpid())
    if is_server:  # torchrun kills its ranks this long after it has passed a signal on
        draining = ServerOptions.pick(arguments.values).shutdown_timeout
        os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(round(draining) + 10)
    if not log.verbose:
        logging.disable()
    try:
        # After "--", torchrun does not take one of our words for an abbreviation of its own flags.
        # It also reads each as a template, in which $$ is a dollar sign.
        words = [word.replace("$", "$$") for word in argv]
        torchrun.main([*flags, f"--nproc-per-node={ranks}", "-m", "--", "tpinfer", *words])
    except SignalException as stopped:
        return 0 if is_server and stopped.sigval in SIGNALS else 128 + stopped.sigval
    except ChildFailedError as failed:
        rank, first = failed.get_first_failure()
        if first.exitcode < 0:
            log.say(f"error: Rank {rank} was ended by {signal.Signals(-first.exitcode).name}.")
        return int(first.exitcode if first.exitcode > 0 else 128 - first.exitcode)
    except RuntimeError as error:
        if "EADDRINUSE" in str(error):
            raise InputError(
                f"The port of {where} is in use, probably by another job. Give each job its own, on all its nodes: "
                "HOST:PORT for multi_node.sh, or MASTER_PORT."
            ) from None
        log.say(
            f"error: The {nodes} nodes did not meet at {where} within {seconds:g} s ({first_line(error)}). "
            f"Check MASTER_ADDR, MASTER_PORT and that every node has started. {NETWORK_ADVICE}"
        )
        return 1
    return 0
