"""Models that keep Transformers' own cache. `make census` has one case of each type; these are the engine's side."""

import pytest

import tpinfer
from tests.support import oracle
from tests.support.engines import GREEDY, family_of
from tests.support.ranks import on_ranks, run
from tpinfer.model.partition import ModelPart

#: For each, a parameter that is hard to cut.
CUT = {
    "olmo2": "model.layers.0.self_attn.k_norm.weight",
    "gpt_oss": "model.layers.0.self_attn.sinks",
    "kimi_k25": "model.language_model.layers.0.self_attn.kv_b_proj.weight",
    "llama4": "language_model.model.layers.0.feed_forward.experts.gate_up_proj",
    "qwen4": "model.language_model.layers.1.self_attn.q_proj.weight",
    "gemma4": "model.language_model.layers.3.self_attn.q_proj.weight",
    "gpt2": "transformer.wte.weight",
}
CROWD = [f"{letter} is a question that is longer than a window." for letter in "ABC"]


def answer_a_crowd(folders):
    answers = []
    for folder in folders:
        with tpinfer.Engine(folder, dtype="float32", max_num_batched_tokens=29, max_total_tokens=170) as engine:
            results = engine.generate_many(CROWD, progress=False, **GREEDY | {"max_tokens": 14})
            engine.generate("Hi", max_tokens=1)
            assert len(engine.runner.histories) == 1, "a finished sequence's cache is kept"
            answers.append([result.to_dict() for result in results])
    return answers


@pytest.fixture(scope="module")
def answers(standin):
    return dict(zip(CUT, on_ranks(3, answer_a_crowd, list(map(standin, CUT)))[2]))


@pytest.mark.parametrize("name", CUT)
def test_requests_that_run_together_on_three_ranks_give_stocks_answers(name, answers, standin):
    for question, result in zip(CROWD, answers[name], strict=True):
        oracle.assert_same(result, oracle.answer(standin(name), oracle.ask(question), result))
    assert family_of(standin(name)).blueprint.holdings(ModelPart(3, 0))[CUT[name]].cut


def cached_elements(folder):
    with tpinfer.Engine(folder, max_num_seqs=1) as engine:
        tokens = engine.generate("A long question. " * 20, max_tokens=2).prompt_tokens + 1
        [history] = engine.runner.histories.values()
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in history.cache.layers)
        return held, engine.runner.cache.spec.bytes(tokens), tokens


@pytest.mark.parametrize(("name", "bytes_per_token"), [("gemma3", 2 * 4 * 16 * 4), ("kimi_k25", 2 * (16 + 8) * 4)])
def test_a_window_and_a_latent_cache_stay_small_and_are_planned(name, bytes_per_token, standin):
    """One of Gemma's two layers has a window. Both of Kimi's keep only the compressed keys."""
    [(held, planned, tokens)] = on_ranks(1, cached_elements, standin(name))
    assert tokens * bytes_per_token <= held <= planned < 1.1 * tokens * bytes_per_token


def test_pictures_that_attend_both_ways_are_never_cut_between_chunks(standin, pictures):
    words = (*pictures[:2], "--prompt", "What?", "--max-tokens", 3, "--ignore-eos", "--max-num-batched-tokens", 3)
    outcome = run(2, *words, "--model", standin("gemma3"), "--json")
    oracle.assert_same(outcome.json, oracle.answer(standin("gemma3"), oracle.ask("What?", *pictures[:2]), outcome.json))
    assert "keeps Transformers' own cache" in outcome.err
    assert "has no -pp or -dcp" in run(2, *words, "--model", standin("gemma3"), "-pp", 2).error
    assert not family_of(standin("gemma3"), language_model_only=True).blueprint.paging_obstacle
