"""A real two-node SLURM cluster on loopback, in a folder of its own."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.ranks import ENVIRONMENT, NO_GPU, free_port, until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")


def configuration(folder):
    host = socket.gethostname().split(".")[0]
    settings = {  # cred_expire also sets how long a requeued job is held back, two minutes by default
        "ClusterName": "test", "SlurmctldHost": f"{host}(127.0.0.1)", "SlurmctldPort": free_port(), "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "ProctrackType": "proctrack/linuxproc", "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres", "SelectTypeParameters": "CR_Core", "GresTypes": "gpu", "MpiDefault": "none",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny", "SlurmdParameters": "config_overrides",
        "StateSaveLocation": f"{folder}/state", "SlurmdSpoolDir": f"{folder}/%n", "ReturnToService": 2,
        "SlurmctldPidFile": f"{folder}/controller.pid", "SlurmdPidFile": f"{folder}/%n.pid", "MailProg": "/bin/true",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    }  # fmt: skip
    lines = [f"{key}={value}" for key, value in settings.items()]
    # Neither node's name resolves, as on many clusters.
    lines += [
        f"NodeName=node{n} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2 Gres=gpu:2" for n in (1, 2)
    ]
    return "\n".join([*lines, "PartitionName=main Nodes=ALL MaxTime=30 State=UP", ""])


@contextmanager
def cluster(folder):
    """Yields the environment in which SLURM's commands reach it."""
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    (folder / "slurm.conf").write_text(configuration(folder))
    for name in ("gpu0", "gpu1"):
        (folder / name).symlink_to("/dev/null" if name == "gpu0" else "/dev/zero")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    whole = ENVIRONMENT | NO_GPU | env

    def ask(*command):
        return subprocess.run(command, env=whole, capture_output=True, text=True).stdout

    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "daemons.log", "w"))

        def daemon(*command):
            process = stack.enter_context(subprocess.Popen(command, env=whole, stdout=log, stderr=log))
            stack.callback(process.terminate)

        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        daemon("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        until((folder / "munge.socket").exists)
        daemon("slurmctld", "-D", "-c")
        time.sleep(0.5)
        for node in ("node1", "node2"):
            daemon("slurmd", "-D", "-N", node)
        until(lambda: ask("sinfo", "-h", "-o", "%D %t").strip() == "2 idle")
        try:
            yield env
        finally:
            ask("scancel", "--partition=main")
            until(lambda: not ask("squeue", "-h"))
