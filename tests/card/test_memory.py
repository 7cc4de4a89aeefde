"""The plan against the bytes that the card's allocator has counted."""

import json

import pytest
import torch

import tpinfer
from tests.simulator import environment
from tests.simulator.cards import MIB
from tests.support import standins
from tests.support.ranks import on_ranks, run

CONTEXT = 30_000


def allocated(folder):
    with tpinfer.Engine(folder, max_model_len=CONTEXT, max_num_seqs=1, kernels="torch") as engine:
        result = engine.generate("Hi", max_tokens=1)
        return result.ranks, engine.runner.cache.bytes, torch.cuda.memory_allocated()


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe", "qwen3_vl"])
def test_planned_bytes_are_the_allocated_ones(name, copy_of):
    folder, env = copy_of(name), environment("3090", 3)
    if name == "qwen3_vl":  # its config ties the head, which this checkpoint holds apart
        embedding = "model.language_model.embed_tokens.weight"
        standins.edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors[embedding] + 1})
    plan = run(1, "plan", "--model", folder, "--max-model-len", CONTEXT, "--json", env=env).json["ranks"]
    for rank, (reported, cache_bytes, total) in enumerate(on_ranks(3, allocated, folder, env=env)):
        weight_bytes, kv_bytes = plan[rank]["weight_bytes"], plan[rank]["kv_bytes"]
        assert (reported[rank]["weight_bytes"], cache_bytes) == (weight_bytes, kv_bytes)
        assert 0 <= total - weight_bytes - kv_bytes <= 6 * MIB  # the allocator rounds a large tensor up to 2 MiB


def test_a_batch_sizes_its_cache_from_what_is_free_and_holds_some_back(copy_of, tmp_path):
    """The libraries take 1 GiB more than the plan allows for, and the pool is asked to be larger than the card."""
    folder, total, libraries = copy_of("qwen3_vl"), 2400 * MIB, 1536 * MIB
    standins.edit_json(folder / "generation_config.json", eos_token_id=list(range(293)))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"id": n, "prompt": "Hi"}) + "\n" for n in range(64)))
    flags = ("--output", tmp_path / "out.jsonl", "--max-total-tokens", 10**7, "--enforce-eager")
    flags += ("--kernels", "torch")
    env = environment("3090", 1, memory=total, libraries=libraries)
    outcome = run(1, "batch", tmp_path / "rows.jsonl", "--model", folder, *flags, "--json", env=env)
    assert outcome.code == 0 and outcome.json["answered"] == 64, outcome.err
    assert "Memory holds fewer tokens than --max-total-tokens" in outcome.err
    peak = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[-1])["ranks"][0]["peak_bytes"]
    free = total - 400 * MIB - libraries
    assert free / 2 < peak < free - 0.05 * (total - 1024 * MIB)
