"""The fewest cards of each size that hold a model, by the planner: python -m benchmarks.fit_table MODEL [MODEL ...]"""

import sys
from pathlib import Path

from benchmarks.common import table
from tests.support.engines import family_of
from tpinfer.log import GIB
from tpinfer.model.partition import ModelPart, most_ranks
from tpinfer.options import EngineOptions, RequestOptions
from tpinfer.planner.case import Case
from tpinfer.planner.target import Target

#: A card's usable memory is a little under its label.
CARDS = {"16 GB": 15.5, "24 GB": 23.5, "48 GB": 44, "80 GB": 79}
CONTEXT = EngineOptions(max_model_len=32_768)


def fewest(family, gib):
    counts = range(1, most_ranks(family.blueprint.blocks) + 1)
    return next(
        (
            n
            for n in counts
            if Case(family, Target(True, (int(gib * GIB),) * n), CONTEXT, RequestOptions(), 0).plan().fits
        ),
        "-",
    )


rows = []
for name in sys.argv[1:]:
    family = family_of(name, dtype="bfloat16")
    weights = sum(holding.bytes for holding in family.blueprint.holdings(ModelPart()).values())
    rows.append([Path(name).name, f"{weights / GIB:.0f} GiB", *(fewest(family, gib) for gib in CARDS.values())])
table(["model", "weights", *CARDS], rows)
