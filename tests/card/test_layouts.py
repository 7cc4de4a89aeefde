"""Stages, replicas, a divided cache and an FP8 cache, down the CUDA branches."""

import pytest

import tpinfer
from tests.simulator import environment
from tests.support import oracle
from tests.support.engines import GREEDY, sizes
from tests.support.ranks import on_ranks, run

FEW = GREEDY | {"max_tokens": 4, "fps": 1, "progress": False}


def answer_and_count(folder, conversations, options):
    from tests.simulator import runtime, stream

    with tpinfer.Engine(folder, max_num_batched_tokens=64, max_num_seqs=4, **options) as engine:
        results = engine.generate_many(conversations, **FEW)
    return [result.to_dict() for result in results], stream.replays, runtime.contexts


@pytest.mark.parametrize(
    ("card", "ranks", "name", "flags"),
    [("3090", 4, "qwen3_vl_moe_deep", "-pp 2 -dcp 2"), ("h100", 4, "qwen3_5", "-dp 2 -pp 2")],
)
def test_video_and_text_give_stocks_answers_with_graphs_on_every_rank(card, ranks, name, flags, standin, clip):
    folder, conversations = standin(name), [oracle.ask("What?", clip), oracle.ask("One"), oracle.ask("And two")]
    outcomes = on_ranks(ranks, answer_and_count, folder, conversations, sizes(flags), env=environment(card, ranks))
    for rank, (results, replays, contexts) in enumerate(outcomes):
        assert replays and contexts == {rank}
        for messages, result in zip(conversations, results):
            oracle.assert_same(result, oracle.answer(folder, messages, result))


def weigh(folder, messages, options):
    with tpinfer.Engine(folder, max_num_batched_tokens=64, max_num_seqs=4, **options) as engine:
        [score] = engine.score(messages, ["A cat."])
        chosen = engine.generate(messages, choice=["yes", "no"])
        held = engine.generate(messages, regex="yes|no", temperature=0)
        return score.logprobs, chosen.choice_probabilities, held.text


def test_scores_choices_and_respelling_give_on_cards_what_they_do_on_the_cpu(standin, pictures):
    arguments = (standin("qwen3_vl"), oracle.ask("What?", pictures[0]), sizes("-pp 2"))
    logprobs, shares, text = on_ranks(2, weigh, *arguments)[0]
    on_cards = on_ranks(2, weigh, *arguments, env=environment("3090", 2))
    assert on_cards == [(pytest.approx(logprobs, abs=1e-3), pytest.approx(shares, abs=1e-3), text)] * 2


def test_an_fp8_cache_on_a_card_with_no_fp8_units_gives_what_it_does_on_the_cpu(standin):
    arguments = (standin("qwen3_vl_moe_deep"), [oracle.ask("What is kept?")], {"kv_cache_dtype": "fp8"})
    [([on_cpu], _, _)] = on_ranks(1, answer_and_count, *arguments)
    [([on_card], replays, _)] = on_ranks(1, answer_and_count, *arguments, env=environment("turing", 1))
    oracle.assert_same(on_card, on_cpu, tolerance=0.02)
    assert replays


def hang_the_second_stages_link():
    import os

    from tests.card.test_faults import hang_inside

    if int(os.environ["RANK"]) >= 2:
        hang_inside("prefill")


def test_a_stuck_collective_in_a_later_stage_names_its_ranks(standin):
    flags = ("--prompt", "Hi", "--model", standin("qwen3_vl"), "-pp", 2, "--timeout", 10)
    error = run(4, *flags, before=hang_the_second_stages_link, env=environment("3090", 4)).error
    assert "Ranks 2 to 3 have waited in one collective" in error and "NCCL_P2P_DISABLE=1" in error
