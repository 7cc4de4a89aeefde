import functools
import shutil

import pytest
import torch

from tests.support import oracle, standins
from tests.support.engines import answer_all, family_of
from tests.support.quantise import quantise
from tests.support.ranks import on_ranks, run
from tpinfer.errors import InputError
from tpinfer.model.load import load_shard
from tpinfer.model.partition import ModelPart

#: Several blocks in both directions, and a width whose thirds, fifths and eighths miss the block edges.
SIZES = {"hidden_size": 256, "moe_intermediate_size": 384, "num_experts": 4, "num_experts_per_tok": 2}
FORMS = ["fused fp8", "fp8", "gptq7", "gptq8"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each form, the packed folder and the same values as floats."""
    root = tmp_path_factory.mktemp("quantised")
    fused = standins.write(root / "fused", *standins.qwen3_vl_moe(**SIZES))
    standins.edit_tensors(fused, standins.fused_transposed)
    separate = standins.write(root / "separate", *standins.qwen3_5_moe(**SIZES, shared_expert_intermediate_size=272))
    for form in FORMS:
        quantise(fused if form == "fused fp8" else separate, root / form, root / f"{form} floats", form.split()[-1])
    return {form: (root / form, root / f"{form} floats") for form in FORMS}


@pytest.fixture(scope="module")
def answers(checkpoints, pictures):
    def on(ranks):
        options = {"kernels": "torch"} if ranks == 2 else {}
        cases = [(checkpoints[form][0], options, [oracle.ask("What is it?", pictures[0])]) for form in FORMS]
        return dict(zip(FORMS, on_ranks(ranks, answer_all, cases)[0]))

    return functools.cache(on)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
def test_packed_weights_equal_the_same_values_as_floats(ranks, form, answers, checkpoints, pictures):
    [result] = answers(ranks)[form]
    oracle.assert_same(result, oracle.answer(checkpoints[form][1], oracle.ask("What is it?", pictures[0]), result))


@pytest.mark.parametrize("form", FORMS)
def test_weights_stay_packed_and_the_config_alone_plans_them_exactly(form, answers, checkpoints, tmp_path):
    packed, floats = checkpoints[form]
    shutil.copy(packed / "config.json", tmp_path)
    planned, unpacked = (
        [sum(h.bytes for h in family_of(folder).blueprint.holdings(ModelPart(5, rank)).values()) for rank in range(5)]
        for folder in (tmp_path, floats)
    )
    assert [rank["weight_bytes"] for rank in answers(5)[form][0]["ranks"]] == planned
    assert sum(planned) < 0.65 * sum(unpacked)


@pytest.mark.parametrize("form", FORMS[:3])
def test_verify_agrees(form, checkpoints):
    assert run(2, "verify", "--model", checkpoints[form][0], "--dtype", "bfloat16", "--json").json["agrees"]


@pytest.mark.parametrize(
    ("form", "ending", "change", "message"),
    [
        ("fused fp8", "down_proj_scale_inv", None, "lacks tensor .*scale_inv"),
        ("fp8", "o_proj.weight_scale_inv", lambda scales: scales[:1], "scale_inv has shape"),
        ("gptq8", "qzeros", lambda zeros: zeros + 1, "asymmetric"),
        ("gptq8", "g_idx", lambda groups: groups.flip(0), "desc_act"),
    ],
)
def test_scales_that_would_be_misread_are_errors(form, ending, change, message, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints[form][0], tmp_path / "model")
    standins.edit_tensors(
        folder,
        lambda t: {k: change(v) if k.endswith(ending) else v for k, v in t.items() if change or not k.endswith(ending)},
    )
    with pytest.raises(InputError, match=message):
        load_shard(family_of(folder).blueprint, ModelPart(2, 0), torch.device("cpu"))
