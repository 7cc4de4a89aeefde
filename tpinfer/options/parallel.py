"""The sizes that a user gives for the layout, and the ones that follow from the rank count."""

import math
from dataclasses import dataclass

from tpinfer.errors import InputError
from tpinfer.layout import Layout, all_layouts
from tpinfer.log import plural
from tpinfer.options.base import Options, flag, option
from tpinfer.options.parsers import count

#: The sizes whose product is the rank count. The first that is left out takes the ranks that remain.
FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


@dataclass(frozen=True, kw_only=True)
class ParallelOptions(Options):
    """Layout"""

    tensor_parallel_size: int | None = option(count, "N", "or -tp: ranks that split each layer", alias="-tp")
    pipeline_parallel_size: int | None = option(count, "N", "or -pp: stages that divide the layers", alias="-pp")
    data_parallel_size: int | None = option(count, "N", "or -dp: replicas that divide the requests", alias="-dp")
    decode_context_parallel_size: int = option(
        count, "N", "or -dcp: ranks that divide the tokens of a KV head that they share", 1, alias="-dcp"
    )

    @property
    def given(self) -> dict[str, int]:
        return {name: size for name in FACTORS if (size := getattr(self, name))}

    @property
    def fewest_ranks(self) -> int:
        return math.prod(self.given.values())

    def ranks_on_each_node(self, nodes: int, gpus: int) -> int:
        """When nothing else says how many ranks there are. Without -tp, all of a node's `gpus` are used."""
        if gpus and not self.tensor_parallel_size:
            return gpus
        return math.ceil(self.fewest_ranks / nodes)

    def layout(self, ranks: int) -> Layout:
        sizes = self.given
        left_out = [name for name in FACTORS if name not in sizes]
        if left_out:
            sizes[left_out[0]] = ranks // self.fewest_ranks
        tp, pp, dp = (sizes.get(name, 1) for name in FACTORS)
        layout = Layout(tp, pp, dp, self.decode_context_parallel_size)
        if layout.size != ranks:
            raise InputError(self._mismatch(ranks))
        return layout

    def _mismatch(self, ranks: int) -> str:
        given = " with ".join(f"{flag(name)} {size}" for name, size in self.given.items())
        need = f"{self.fewest_ranks}{'' if len(self.given) == len(FACTORS) else ', or a multiple of that'}"
        possible = ", ".join(own.flags for own in all_layouts(ranks) if own.dcp == 1)
        return (
            f"{given} was given to {plural(ranks, 'rank')}, and needs {need}. "
            f"With {plural(ranks, 'rank')} there can be: {possible}."
        )
