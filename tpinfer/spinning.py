"""Keeps torch's threads from spinning for long while they wait for each other."""

import os

#: Some microseconds. OpenMP's own 300,000 keep a core from the very thread that is awaited, if another program is busy.
SPINS_BEFORE_SLEEP = 300


def spin_briefly() -> None:
    """OpenMP reads its settings once, as torch is imported. The user's own are kept."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS_BEFORE_SLEEP))
