"""Checkpoints from the quantising tools themselves, and floats that are packed as they load."""

import functools
import shutil

import pytest
import torch

from tests.support import oracle, quantisers, standins
from tests.support.engines import answer_all, family_of, whole_weights
from tests.support.ranks import on_ranks, run
from tpinfer.errors import InputError
from tpinfer.model.partition import ModelPart

#: Thirds of these widths miss the edges of groups.
SIZES = {"hidden_size": 128, "num_attention_heads": 8, "moe_intermediate_size": 256, "num_experts": 3}
SIZES |= {"num_experts_per_tok": 2, "intermediate_size": 128, "mlp_only_layers": [0]}
QUESTION = oracle.ask("What is packed?")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return standins.write(tmp_path_factory.mktemp("floats"), *standins.qwen3_vl_moe(**SIZES))


@pytest.fixture(scope="module")
def checkpoints(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    torch.manual_seed(0)
    for form, tool in quantisers.TOOLS.items():
        quantisers.write(source, root / form, root / f"{form} floats", *tool())
    return {form: (root / form, root / f"{form} floats") for form in quantisers.TOOLS}


@pytest.fixture(scope="module")
def answers(checkpoints):
    def on(ranks):
        options = {"kernels": "torch"} if ranks == 2 else {}
        cases = [(packed, options, [QUESTION]) for packed, _ in checkpoints.values()]
        return {form: result for form, [result] in zip(checkpoints, on_ranks(ranks, answer_all, cases)[0])}

    return functools.cache(on)


@pytest.mark.parametrize("form", quantisers.TOOLS)
def test_each_format_equals_its_tools_own_unpacking_on_any_rank_count(form, checkpoints, answers):
    packed, floats = checkpoints[form]
    torch.testing.assert_close(whole_weights(packed), whole_weights(floats), rtol=1e-6, atol=1e-7)
    for ranks in (1, 2, 3):
        result = answers(ranks)[form]
        oracle.assert_same(result, oracle.answer(floats, QUESTION, result))


@pytest.mark.parametrize("form", quantisers.TOOLS)
def test_the_config_alone_gives_the_exact_bytes(form, checkpoints, answers, source, tmp_path):
    shutil.copy(checkpoints[form][0] / "config.json", tmp_path)
    planned, floats = (
        [
            sum(own.bytes for own in family_of(folder).blueprint.holdings(ModelPart(3, rank)).values())
            for rank in range(3)
        ]
        for folder in (tmp_path, source)
    )
    assert [rank["weight_bytes"] for rank in answers(3)[form]["ranks"]] == planned
    assert sum(planned) < 0.8 * sum(floats)


def test_a_bias_that_the_model_lacks_is_passed_over_only_if_it_is_zero(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["gptq asymmetric"][0], tmp_path / "model")
    standins.edit_tensors(folder, lambda own: {k: v + 1 if k.endswith("o_proj.bias") else v for k, v in own.items()})
    with pytest.raises(InputError, match=r"unexpected tensors .*o_proj\.bias"):
        whole_weights(folder)


def test_floats_that_are_packed_as_they_load_give_one_answer_on_any_rank_count(source, tmp_path):
    exact, rounded = whole_weights(source), whole_weights(source, quantization="fp8")
    changed = [name for name in exact if not torch.equal(exact[name], rounded[name])]
    assert len(changed) == 13 and all("language_model.layers" in name for name in changed)
    torch.testing.assert_close(rounded, exact, rtol=2**-4, atol=1e-4)
    floats = shutil.copytree(source, tmp_path / "floats")
    standins.edit_tensors(floats, lambda _: rounded)
    released = shutil.copytree(source, tmp_path / "released")
    standins.edit_tensors(released, standins.fused_transposed)
    cases = [(folder, {"quantization": "fp8"}, [QUESTION]) for folder in (source, released)]
    for [result] in on_ranks(3, answer_all, cases)[0]:
        oracle.assert_same(result, oracle.answer(floats, QUESTION, result))


@pytest.mark.parametrize("model", ["Qwen3-VL-30B-A3B-Instruct", "reconstructed/Qwen2.5-VL-32B-Instruct"])
def test_two_small_cards_are_offered_fp8(model, shared):
    words = ("plan", "--model", shared(f"models/{model}"), "--gpus", 2, "--gpu-memory", 23.5, "--json")
    assert "It fits with --quantization fp8." in run(1, *words).json["advice"]
    assert run(1, *words, "--quantization", "fp8").json["fits"]
