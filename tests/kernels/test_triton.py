"""The GPU kernels without a GPU: run by Triton's interpreter, and compiled for the cards that users have."""

import importlib.util

import pytest
import torch

from tests.kernels import cases
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
#: The least that any of the targets gives one program.
SHARED_MEMORY_BYTES = 99 * 1024


def interpret(dtype, forms):
    from tests.support.interpreter import interpreted_kernels

    kernels = interpreted_kernels()
    for form in forms:
        cases.check_experts(kernels, dtype, form, token_counts=(1, 9, 40))  # by pair, sorted, and in large tiles
        if form:
            cases.check_linear(kernels, dtype, form, token_counts=(1, 70))
    cases.check_decode_attention(kernels, dtype)
    cases.check_norm_and_rope(kernels, dtype)


@pytest.mark.parametrize(
    ("dtype", "forms"), [(torch.float16, [None, "int4"]), (torch.bfloat16, [None, "fp8"]), (torch.float32, [None])]
)
def test_interpreted_kernels_match_their_twins(dtype, forms):
    on_ranks(1, interpret, dtype, forms, env={"TRITON_INTERPRET": "1"})


def compile_launches(capability):
    """Catch the launches that real calls make at Qwen3-VL-30B's widths, and compile those for one card."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from tpinfer.kernels.attention import Attending
    from tpinfer.kernels.gpu import TritonKernels

    shared = {}

    def build(kernel, *args, grid, warmup, num_stages=3, **constants):
        given = dict(zip(kernel.arg_names, args))
        signature = {name: mangle_type(value) for name, value in given.items()} | dict.fromkeys(constants, "constexpr")
        aligned = [
            index
            for index, value in enumerate(args)
            if torch.is_tensor(value) or (type(value) is int and value % 16 == 0)
        ]
        source = triton.compiler.ASTSource(
            kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned}
        )
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": num_stages})
        assert compiled.asm["cubin"]
        shared[compiled.hash] = compiled.metadata.shared

    JITFunction.run = build
    kernels = TritonKernels()
    for dtype, form in [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.bfloat16, "fp8"),
        (torch.float16, "int4"),
    ]:
        with torch.device("meta"):
            gate_up, down, dense = (
                cases.weight(shape, form, dtype, "meta") for shape in [(128, 192, 2048), (128, 2048, 96), (512, 2048)]
            )
            for tokens in (1, 2048):
                x, ids = torch.empty(tokens, 2048, dtype=dtype), torch.empty(tokens, 8, dtype=torch.long)
                kernels.experts(gate_up, down)(x, ids, ids.to(dtype))
            kernels.linear(dense, None)(x[:1])
            if not form:
                dim, how = (128, Attending(0.1)) if dtype == torch.bfloat16 else (256, Attending(0.1, 512, 50.0))
                q, keys = torch.empty(1, 4, 1, dim, dtype=dtype), torch.empty(1, 9000, dim, dtype=dtype)
                kernels.rope(q, q[:, :1], q[:, 0], q[:, 0])
                kernels.decode_attention(q, q[:, :1], q[:, :1], keys, keys, torch.empty(2, 1, dtype=torch.long), how)
    return list(shared.values())


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_kernels_compile_and_fit_in_shared_memory(capability):
    [shared] = on_ranks(1, compile_launches, capability)
    assert len(shared) == 24
    assert max(shared) <= SHARED_MEMORY_BYTES
