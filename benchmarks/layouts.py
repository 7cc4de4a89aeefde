"""Stages and replicas on Granite, with each rank on a core of its own: python -m benchmarks.layouts"""

import argparse
import os
import socket
import time
from statistics import median

import psutil
import torch

import tpinfer
from benchmarks.common import GRANITE, table
from tests.support.engines import sizes
from tests.support.ranks import Job

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT_TOKENS, ROWS, COUNTED_TOKENS = 4096, 32, 128


def text(seed, tokens):
    """Each number is a token, and so is each space. No two texts begin alike."""
    return f"{seed}: " + " ".join(str((seed + index * index) % 10) for index in range(tokens // 2))


def bytes_for_each_token(engine):
    """All that crosses the loopback interface, TCP's headers and the watchdog's beats included."""

    def sent(seed, tokens):
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        engine.generate(text(seed, 16), max_tokens=tokens, **GREEDY)
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before

    return (sent(1, 1 + COUNTED_TOKENS) - sent(2, 1)) / COUNTED_TOKENS


def prefill_rate(engine):
    result = engine.generate(text(1, PROMPT_TOKENS), max_tokens=1)
    return result.prompt_tokens / result.seconds["first_token"]


def batch_rate(engine):
    started = time.perf_counter()
    results = engine.generate_many([text(row, 64) for row in range(ROWS)], max_tokens=32, progress=False, **GREEDY)
    return sum(len(result.token_ids) for result in results) / (time.perf_counter() - started)


def as_a_node(flags, measure):
    """On one core. Ranks with different host names share no memory, and so talk over sockets."""
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    socket.gethostname = lambda: f"node{rank}"
    with tpinfer.Engine(GRANITE, **sizes(flags)) as engine:
        engine.generate_many(["Hello", "Hi"], max_tokens=3, progress=False)
        figure = measure(engine)
    if rank == 0:
        print(figure, flush=True)


def in_turn(measure, layouts, rounds):
    """`layouts` has a rank count and flags for each. Returns each one's figures."""
    figures = [[] for _ in layouts]
    for _ in range(rounds):
        for own, (ranks, flags) in zip(figures, layouts):
            outcome = Job(ranks, as_a_node, flags, measure, per_node=1).wait(3600)
            if outcome.code:
                raise SystemExit(outcome.err)
            own.append(float(outcome.out))
            print(f"{measure.__name__} with {flags}: {own[-1]:,.1f}", flush=True)
    return figures


COMPARISONS = {
    "traffic": ("bytes between two nodes for each token", bytes_for_each_token, (2, "-pp 2"), (2, "-tp 2")),
    "prefill": (f"prefill of {PROMPT_TOKENS:,} tokens, tokens/s", prefill_rate, (1, "-tp 1"), (2, "-pp 2")),
    "batch": (f"a batch of {ROWS}, generated tokens/s", batch_rate, (1, "-tp 1"), (2, "-dp 2")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=COMPARISONS, nargs="+", default=list(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    for label, measure, *layouts in (COMPARISONS[name] for name in options.only):
        figures = in_turn(measure, layouts, options.rounds)
        ratios = sorted(second / first for first, second in zip(*figures))
        cells = [f"`{flags}`: {median(own):,.1f}" for (_, flags), own in zip(layouts, figures)]
        rows.append([label, *cells, f"{median(ratios):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"])
    table(["", "", "", "ratio", "over the rounds"], rows)


if __name__ == "__main__":
    main()
