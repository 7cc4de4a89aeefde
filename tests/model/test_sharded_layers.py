"""Stock `generate` on the model that `load_model` returns."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoProcessor

import tpinfer
from tests.support import oracle
from tests.support.ranks import on_ranks


def generations(model, folder, picture, seed):
    processor = AutoProcessor.from_pretrained(folder)
    # Padding brings a mask, and with it the code that a stale ratio of queries to KV heads breaks.
    padded = processor(text=["Hi", "A longer prompt"], padding=True, padding_side="left", return_tensors="pt")
    seen = oracle.inputs_for(processor, oracle.ask("What is it?", picture), [{"path": picture}])
    torch.manual_seed(seed)
    settings = [(padded, {}), (seen, {}), (seen, {"do_sample": True, "temperature": 2.0}), (seen, {"num_beams": 2})]
    return [model.generate(**inputs, **own, max_new_tokens=8).tolist() for inputs, own in settings]


def sharded(folder, picture, own_group):
    if own_group:
        dist.init_process_group("gloo")
    model = tpinfer.load_model(folder)
    assert type(model).__module__.startswith("transformers.")
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    return generations(model, folder, picture, seed=dist.get_rank())


@pytest.mark.parametrize(("name", "ranks", "own_group"), [("qwen3_vl_moe", 5, False), ("qwen3_5_moe", 3, True)])
def test_stock_generate_works_and_every_rank_takes_rank_zeros_sample(name, ranks, own_group, standin, pictures):
    folder = standin(name)
    expected, other_seed = (generations(oracle.load(folder)[0], folder, pictures[0], seed) for seed in (0, 1))
    assert expected != other_seed
    assert on_ranks(ranks, sharded, folder, pictures[0], own_group) == [expected] * ranks
