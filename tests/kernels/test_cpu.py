import platform

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels import cases
from tpinfer.kernels import Weight, native
from tpinfer.kernels.attention import Attending, attend, lower_right_attention
from tpinfer.kernels.cpu import CpuKernels
from tpinfer.kernels.weights import Packing

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
#: So that this machine runs other machines' code. "portable" has no intrinsics, and panels as wide as AVX-512's.
TARGETS = {
    "native": ("-march=native",),
    "portable": ("-DLANES=16", *["-march=x86-64"] * (platform.machine() == "x86_64")),
} | ({"avx2": ("-march=haswell",)} if torch.backends.cpu.get_cpu_capability() == "AVX512" else {})


@pytest.fixture(scope="module", params=TARGETS)
def kernels(request):
    return CpuKernels(native.library(TARGETS[request.param]))


@pytest.mark.parametrize(
    "form",
    [
        None,
        "fp8",
        "int4",
        "int8",
        "int4 zeros",
        "int8 zeros reordered",
        "int4 reordered",
        "fp4",
        "fp4 sixteens",
        "fp4 thirty-twos",
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_match_their_references(kernels, dtype, form):
    cases.check_linear(kernels, dtype, form)
    cases.check_experts(kernels, dtype, form)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_norm_and_rotation_match_their_references(kernels, dtype):
    cases.check_decode_step(kernels, dtype)
    cases.check_divided_fp8_attention(cases.REFERENCE, dtype)
    cases.check_chunk_attention(kernels, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_delta_rule_and_its_reference_match_transformers(kernels, dtype):
    cases.check_delta_rule(kernels, dtype)
    cases.check_delta_rule(cases.REFERENCE, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_results_round_as_torch_rounds_and_keep_nan_and_infinity(kernels, dtype):
    values = torch.cat(
        [torch.randn(500) * torch.logspace(-9, 6, 500), torch.tensor([torch.nan, torch.inf, -torch.inf, 0])]
    )
    fast = kernels.linear(Weight(values[:, None].clone()), None)(torch.ones(1, 1, dtype=dtype))
    torch.testing.assert_close(fast[0], values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_fp8_value_is_read_exactly(kernels):
    data = torch.tensor([[byte] for byte in range(256) if byte & 127 != 127], dtype=torch.uint8)
    fast = kernels.linear(Weight(data, torch.ones(254, 1), Packing("fp8", 1, 128)), None)(torch.ones(1, 1))
    assert torch.equal(fast[0], data.view(torch.float8_e4m3fn).float()[:, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_prefill_attention_equals_the_textbook_formula(dtype):
    cases.check_prefill_attention(dtype)


@pytest.mark.parametrize("context", [5, 40])
def test_the_gpus_form_of_prefill_attention_equals_the_cpus(context):
    q, (k, v) = torch.randn(6, 5, 16), torch.randn(2, 2, context, 16)
    out = lower_right_attention(q.unflatten(0, (2, 3)), k[:, None], v[:, None], 0.3)
    torch.testing.assert_close(out.flatten(0, 1).transpose(0, 1), attend(q, k, v, Attending(0.3)))


def test_prefill_attention_builds_no_mask_and_repeats_no_kv():
    q, keys = torch.randn(8, 256, 16), torch.randn(1, 20_000, 16)
    made = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.extend(t.untyped_storage().nbytes() for t in (result if isinstance(result, tuple) else [result]))
            return result

    with Sizes():
        attend(q, keys, keys, Attending(0.25))
    assert max(made) <= keys.nbytes < 256 * 20_000
