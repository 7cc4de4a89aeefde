"""The Triton kernels, launched as on a card: compiled for its architecture, and run by Triton's interpreter."""

import pytest
import torch

from tests.kernels import cases
from tests.simulator import environment
from tests.support.ranks import on_ranks
from tpinfer.kernels import select
from tpinfer.kernels.attention import Attending


def chosen(dtype):
    kernels, cause = select(torch.device("cuda"), dtype)
    assert cause is None and kernels.static
    return kernels


def compare(dtype, forms):
    from tpinfer.kernels.on_gpu import products

    products.PROGRAMS = 4  # the interpreter runs programs one at a time
    kernels = chosen(dtype)
    for form in forms:
        cases.check_experts(kernels, dtype, form, "cuda", token_counts=(1, 9, 40))  # by pair, sorted, in large tiles
        if form:
            cases.check_linear(kernels, dtype, form, "cuda", token_counts=(1, 70))
    cases.check_decode_step(kernels, dtype, "cuda")
    cases.check_prefill_attention(dtype, "cuda")
    cases.check_delta_rule(kernels, dtype, "cuda")


@pytest.mark.parametrize(
    ("card", "dtype", "forms"),
    [
        ("turing", torch.float16, [None, "int4 zeros reordered", "int4 zeros aligned"]),
        ("3090", torch.bfloat16, [None, "fp8", "fp8 aligned"]),
        ("h100", torch.float32, [None, "int8 zeros aligned"]),
    ],
)
def test_kernels_match_their_definitions(card, dtype, forms):
    on_ranks(1, compare, dtype, forms, env=environment(card, 1, tritons_interpreter=1))


def launch_at_real_widths(dtypes):
    """Qwen3-VL-30B's on eight ranks, and Qwen3.5's heads. Triton itself refuses a kernel that does not fit."""
    from tests.simulator.triton_driver import launches

    for dtype, form in [
        (dtypes[0], None),
        (dtypes[1], None),
        (dtypes[0], "fp8 aligned"),
        (dtypes[1], "int4 zeros aligned"),
    ]:
        kernels = chosen(dtype)
        gate_up, down, dense = (
            cases.weight(shape, form, dtype, "cuda") for shape in [(128, 192, 2048), (128, 2048, 96), (512, 2048)]
        )
        for tokens in (1, 64, 512):
            x, ids = torch.zeros(tokens, 2048, dtype=dtype).cuda(), torch.zeros(tokens, 8, dtype=torch.long).cuda()
            kernels.experts(gate_up, down)(x, ids, ids.to(dtype))
            kernels.linear(dense, None)(x)
        for dim, how in [] if form else [(128, Attending(0.1)), (256, Attending(0.1, 512, 50.0))]:
            cases.launch_attention(kernels, dtype, dim, how, "cuda")
    return set(launches)


@pytest.mark.parametrize("card", ["turing", "3090", "a100", "h100"])
def test_kernels_compile_and_fit_in_shared_memory_at_real_widths(card):
    dtypes = (torch.float16 if card == "turing" else torch.bfloat16, torch.float16)
    [launched] = on_ranks(1, launch_at_real_widths, dtypes, env=environment(card, 1, runs_kernels=0))
    assert launched == {
        *("grouped_matmul", "matvec", "rotate", "store_heads", "attend_part", "merge_parts"),
        *("delta_step", "delta_chunks"),
    }
