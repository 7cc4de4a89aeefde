import functools
import os

import pytest
import torch

from tests.support.ranks import run
from tpinfer.engine import loading
from tpinfer.kernels.cpu import CpuKernels
from tpinfer.verify import compare


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen3_vl_moe", "bfloat16"), ("qwen3_5_moe", "float16"), ("gemma3", "float32"), ("blip2", "float32")],
)
def test_a_sound_model_agrees(name, dtype, standin):
    outcome = run(3, "verify", "--model", standin(name), "--dtype", dtype)
    assert outcome.code == 0, outcome.out + outcome.err
    for said in ("transformers 5.", "rank 2:", "all-reduce: 4 KiB in", "first 2 layers", "the head", "They agree."):
        assert said in outcome.out


def wrong_shard(ending):
    load = loading.load_shard

    def shifted(*args):
        model = load(*args)
        for name, parameter in model.named_parameters():
            if name.endswith(ending) and os.environ["RANK"] == "1":
                parameter.copy_(parameter.roll(16, -2))
        return model

    loading.load_shard = shifted


@pytest.mark.parametrize(
    ("ending", "stage"),
    [
        ("visual.blocks.1.attn.qkv.weight", "vision"),
        ("layers.0.self_attn.k_proj.weight", "layer 0 attention"),
        ("layers.1.mlp.experts.down_proj", "layer 1 experts"),
        ("lm_head.weight", "the head"),
    ],
)
def test_a_wrong_shard_is_found_at_its_stage(ending, stage, moe, clip):
    outcome = run(
        2,
        "verify",
        clip,
        "--model",
        moe,
        "--dtype",
        "bfloat16",
        "--json",
        before=functools.partial(wrong_shard, ending),
    )
    assert (outcome.code, outcome.json["first_difference"]) == (5, stage)
    assert "another rank count" in outcome.json["advice"]


def wrong_decode_kernel():
    attend = CpuKernels.decode_attention
    CpuKernels.decode_attention = lambda self, q, *rest: attend(self, -q, *rest)


def test_a_wrong_kernel_is_found_with_the_flag_that_avoids_it(moe):
    outcome = run(2, "verify", "--model", moe, before=wrong_decode_kernel)
    assert outcome.code == 5 and "first at layer 0 attention. --kernels torch avoids it." in outcome.out


def tighten_the_fixed_bound():
    compare.TOLERANCE[torch.bfloat16] = 0.005


def test_above_the_fixed_bound_a_stage_is_judged_by_stocks_own_rounding(standin):
    flags = ("--model", standin("qwen3_5_moe"), "--dtype", "bfloat16", "--json")
    report = run(3, "verify", *flags, before=tighten_the_fixed_bound).json
    [linear] = [stage for stage in report["stages"] if stage["name"] == "layer 0 linear attention"]
    assert report["agrees"] and 0.005 < linear["error"] <= linear["tolerance"] < 0.1
