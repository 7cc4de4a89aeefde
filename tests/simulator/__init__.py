"""A simulated GPU, so that the lines which only CUDA reaches can run on any machine.

A process whose environment comes from `environment` calls `install`, and from then on torch, Triton and NCCL answer
as that card would. Values are computed on the CPU. This shows logic, and nothing of speed, NCCL itself or races.
"""

import os
from pathlib import Path

from tests.simulator.cards import CARDS

ROOT = Path(__file__).parents[2]


def environment(card, count, **changes):
    """`count` cards of one kind. `changes` replace fields of `cards.Card`."""
    assert card in CARDS
    return {
        "SIMULATED_CARD": card,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "PYTHONPATH": f"{Path(__file__).parent / 'site'}:{ROOT}",
        "TRITON_CACHE_DIR": str(ROOT / "build" / "triton"),
        **{f"SIMULATED_{name.upper()}": str(value) for name, value in changes.items()},
    }


def install():
    if "SIMULATED_CARD" not in os.environ:
        return
    from tests.simulator import attention, nccl, runtime, tensor, triton_driver

    for part in (runtime, tensor, attention, nccl, triton_driver):
        part.install()
