"""Signals, crashes and stalls, on real processes."""

import os
import signal
import time

import pytest

from tests.support import clips
from tests.support.ranks import run, start, until
from tpinfer.distributed.communicator import Communicator
from tpinfer.engine import loading
from tpinfer.engine.running.runner import Runner

ENDLESS = ("--prompt", "Hi", "--max-tokens", 30_000, "--ignore-eos", "--temperature", 1)
#: Long enough that a healthy rank keeps within it while other tests share the cores.
TIMEOUT = 6


def answering(moe, *more, ranks=3):
    job = start(ranks, *ENDLESS, "--model", moe, *more)
    until(lambda: job.read("out"))
    return job


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, [0, 1, 2]), (signal.SIGINT, [2]), (signal.SIGUSR1, [0])]
)
def test_a_doubled_signal_to_any_rank_stops_them_all(number, ranks, moe):
    job = answering(moe)
    for rank in ranks * 2:
        os.kill(job.processes[rank].pid, number)
    outcome = job.wait(20)
    assert outcome.code == 128 + number and outcome.err.count(f"Stopped by {number.name}") == 1
    assert "error" not in outcome.err


@pytest.mark.parametrize(("victim", "kernels"), [(1, "auto"), (2, "torch"), (0, "auto")])
def test_a_killed_rank_is_named(victim, kernels, moe):
    job = answering(moe, "--kernels", kernels)
    job.processes[victim].kill()
    assert f"lost rank {victim} on " in job.wait(30, but=[victim]).error


@pytest.mark.parametrize(("victim", "kernels"), [(1, "auto"), (0, "torch")])
def test_a_frozen_rank_is_named_and_not_the_one_that_waits(victim, kernels, moe):
    job = answering(moe, "--timeout", TIMEOUT, "--kernels", kernels)
    os.kill(job.processes[victim].pid, signal.SIGSTOP)
    assert f"stalled: rank {victim} on " in job.wait(30, but=[victim]).error


def on_rank_one(owner, name, replacement):
    if os.environ["RANK"] == "1":
        setattr(owner, name, replacement)


def raise_in_decode():
    on_rank_one(Runner, "decode", lambda *_: {}["planted"])


def hang_in_decode():
    on_rank_one(Runner, "decode", lambda *_: time.sleep(100))


def hang_in_the_first_collective():
    on_rank_one(Communicator, "all_reduce", lambda *_: time.sleep(100))


def load_slowly():
    load = loading.load_shard
    on_rank_one(loading, "load_shard", lambda *args: time.sleep(2 * TIMEOUT) or load(*args))


def test_a_rank_that_raises_gives_its_host_and_the_real_cause(moe):
    error = run(3, *ENDLESS, "--model", moe, before=raise_in_decode).error
    assert f"rank 1 on {os.uname().nodename}: KeyError: 'planted'" in error


def test_a_rank_that_lives_but_never_arrives_is_named(moe):
    assert (
        "stalled: rank 1 on "
        in start(2, *ENDLESS, "--model", moe, "--timeout", TIMEOUT, before=hang_in_decode).wait(40).error
    )


def test_a_slow_load_is_not_a_stall(moe):
    outcome = run(2, "--prompt", "Hi", "--max-tokens", 2, "--model", moe, "--timeout", TIMEOUT, before=load_slowly)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("settings", "what"),
    [
        ({"absent": [1]}, "rank 1 never joined"),
        ({"absent": [0]}, "nothing answered"),
        ({"before": hang_in_the_first_collective}, "first collective hung"),
    ],
)
def test_ranks_that_do_not_meet_give_the_address_and_what_to_check(settings, what, moe):
    outcome = start(2, *ENDLESS, "--model", moe, "--timeout", TIMEOUT, **settings).wait(30)
    first = outcome.err.splitlines()[0]
    assert outcome.code == 1 and all(
        part in first for part in (what, "127.0.0.1:", "MASTER_ADDR", "NCCL_SOCKET_IFNAME")
    )
    assert "Loading" not in outcome.err


def close_stdout():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)


def test_a_closed_stdout_ends_quietly(moe):
    outcome = start(2, *ENDLESS, "--model", moe, before=close_stdout).wait(30)
    assert outcome.code == 0 and "rror" not in outcome.err and "pipe" not in outcome.err.lower()


def test_damage_found_midway_ends_every_rank_with_one_line(moe, tmp_path):
    path = clips.write_video(tmp_path / "damaged.mp4", (clips.noise(160, 96, seed) for seed in range(60)))
    outcome = run(3, clips.spoil_frames(path, range(25, 45)), "--model", moe)
    assert (outcome.code, outcome.out) == (2, "") and "damaged.mp4: the video is damaged" in outcome.error
