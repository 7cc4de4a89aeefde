"""What can be counted of the GPU's decode step with no GPU, on a simulated 3090: python -m benchmarks.gpu_step

The operations that the 30B's step launches, and the machine instructions for each weight in its experts' inner loops.
"""

import re
import tempfile
from pathlib import Path

import torch

from benchmarks.common import table
from tests.card.counting import operations_in_a_step
from tests.simulator import environment
from tests.support import standins
from tests.support.ranks import on_ranks
from tpinfer import kernels
from tpinfer.kernels.weights import STORED_DTYPES, Packing, Weight

FORMS = {"bfloat16": None, "FP8": Packing("fp8", 32, 128), "Int4": Packing("int4", 1, 128)}
#: The 30B's gate and up rows on one of eight ranks.
SHAPE = (128, 192, 2048)


def weight(shape, packing):
    if packing is None:
        return Weight(torch.empty(shape, dtype=torch.bfloat16, device="cuda"))
    experts, rows, columns = shape
    data = torch.empty(
        experts, rows, columns // packing.per_element, dtype=STORED_DTYPES[packing.format], device="cuda"
    )
    return Weight(data, torch.empty(experts, rows // packing.row_block, -(-columns // 128), device="cuda"), packing)


def inner_loop(sass):
    """The instructions in the longest loop."""
    lines = sass.splitlines()
    labels = {line.rstrip(":"): number for number, line in enumerate(lines) if line.endswith(":")}
    branches = [(number, re.search(r"BRA (\w+)", line)) for number, line in enumerate(lines)]
    loops = [lines[labels[found[1]] : number + 1] for number, found in branches if found and labels[found[1]] < number]
    return max(sum(not line.endswith(":") for line in loop) for loop in loops)


def count():
    from tpinfer.kernels.on_gpu.matmul import grouped_matmul
    from tpinfer.kernels.on_gpu.matvec import matvec

    fast, _ = kernels.select(torch.device("cuda", 0), torch.bfloat16)
    counts, launches = {}, []
    for kernel in (matvec, grouped_matmul):
        kernel.run = lambda *args, run=kernel.run, **named: launches.append((named, run(*args, **named)))
    for form, packing in FORMS.items():
        experts = fast.experts(weight(SHAPE, packing), weight((128, 2048, 96), packing))
        for tokens in (1, 32):
            x, ids = torch.empty(tokens, 2048).bfloat16().cuda(), torch.zeros(tokens, 8).long().cuda()
            launches.clear()
            experts(x, ids, ids.bfloat16())
            named, compiled = launches[0]
            weights = named["BR"] * named["BW"] * named["PER_WORD"] if tokens == 1 else 2 * named["BN"] * named["BK"]
            counts[form, tokens] = inner_loop(compiled.asm["sass"]) * 32 * compiled.metadata.num_warps / weights
    return counts


def main():
    with tempfile.TemporaryDirectory() as folder:  # its layers, heads and experts, at small widths
        model = standins.write(Path(folder), *standins.qwen3_vl_moe(num_hidden_layers=48))
        operations, sums = on_ranks(2, operations_in_a_step, model, env=environment("3090", 2, runs_kernels=0))[0]
    print(f"A step of 48 layers on several ranks: {operations} operations, of which {sums} are all-reduces.")
    [counts] = on_ranks(1, count, env=environment("3090", 1, runs_kernels=0))
    table(
        ["", "one token", "over bfloat16", "32 tokens", "over bfloat16"],
        [
            [
                form,
                *(f"{own:.1f}" for n in (1, 32) for own in (counts[form, n], counts[form, n] / counts["bfloat16", n])),
            ]
            for form in FORMS
        ],
    )


if __name__ == "__main__":
    main()
