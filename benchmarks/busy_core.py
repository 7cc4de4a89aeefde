"""Decoding with and without another program on one of the cores: python -m benchmarks.busy_core

Set GOMP_SPINCOUNT=300000 to see OpenMP's own default.
"""

import subprocess
import sys
from statistics import median

import tpinfer
from benchmarks.common import table

TOKENS, ROUNDS = 32, 5


def rate(engine):
    return (TOKENS - 1) / engine.generate("Hello", max_tokens=TOKENS, ignore_eos=True).seconds["decode"]


with tpinfer.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16") as engine:
    rounds = []
    for _ in range(ROUNDS):
        alone = rate(engine)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                rounds.append((alone, rate(engine)))
            finally:
                other.kill()
alone, beside = map(median, zip(*rounds))
table(["alone, tokens/s", "beside a busy core", "share"], [[f"{alone:.0f}", f"{beside:.0f}", f"{beside / alone:.0%}"]])
