"""`load_model` in the place of `from_pretrained`."""

import json
import re
import shutil

import pytest
import torch

import tpinfer
from tests.support import oracle
from tests.support.ranks import on_ranks, run

MLP_ONLY = {"layers.*.mlp.gate_proj": "colwise", "layers.*.mlp.up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
COMMIT = "0123456789" * 4


def load_in_several_ways(cache, target):
    usual = {"torch_dtype": torch.float32, "attn_implementation": "eager", "low_cpu_mem_usage": True, "token": "hf_x"}
    where = {"cache_dir": cache, "local_files_only": True, "subfolder": "inner"}
    model = tpinfer.load_model("someone/tiny", tp_plan="auto", device_map="auto", **usual, **where)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(tpinfer.TpinferError, match="holds a part"):
        model.save_pretrained(target)
    planned = tpinfer.load_model("someone/tiny", tp_plan=MLP_ONLY, **where)
    layer = planned.model.layers[0]
    assert (layer.self_attn.q_proj.out_features, layer.mlp.up_proj.out_features in (80, 96)) == (128, True)
    for wrong, said in [
        ({"tp_plan": {"layers.*.mlp.fc1": "colwise"}}, "fc1, which matches no linear layer"),
        ({"attn_implementation": "quick"}, "quick"),
        ({"dtype": "float16", "torch_dtype": "float32"}, "not both"),
    ]:
        with pytest.raises(tpinfer.InputError, match=said):
            tpinfer.load_model("someone/tiny", **wrong, **where)
    return [own(torch.tensor([[1, 2, 3]])).logits.tolist() for own in (model, planned)]


def test_it_takes_from_pretraineds_keywords_and_refuses_to_save_a_share(standin, tmp_path):
    repository = tmp_path / "cache/models--someone--tiny"
    shutil.copytree(standin("llama"), repository / "snapshots" / COMMIT / "inner")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    expected = oracle.load(standin("llama"))[0](torch.tensor([[1, 2, 3]])).logits
    for logits in on_ranks(2, load_in_several_ways, tmp_path / "cache", tmp_path / "saved")[1]:
        torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)
    assert not (tmp_path / "saved").exists()


def test_what_a_plan_leaves_out_is_held_whole_and_said(standin, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(MLP_ONLY))
    words = ("--model", standin("llama"), "--prompt", "Hi", "--max-tokens", 4, "--ignore-eos", "--json")
    outcome = run(3, *words, "--tp-plan", tmp_path / "plan.json")
    assert re.search(r"\d+% of the language weights", outcome.err) and "attention that is not split" in outcome.err
    oracle.assert_same(outcome.json, oracle.answer(standin("llama"), oracle.ask("Hi"), outcome.json))
