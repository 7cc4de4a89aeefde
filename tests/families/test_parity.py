"""Every family gives stock Transformers' answer in float32, on real processes."""

import functools

import pytest

from tests.support import oracle
from tests.support.engines import answer_all
from tests.support.oracle import ask
from tests.support.ranks import on_ranks

WITH_VIDEO = ["qwen3_vl_moe", "qwen3_5_moe", "qwen3_vl", "qwen3_5", "qwen2_5_vl", "internvl", "llava_onevision"]
FAMILIES = [*WITH_VIDEO, "ovis2", "blip2"]
GENERAL_ROUTE = ["llava", "gemma3", "gemma2", "mixtral", "phi3", "llama", "cohere", "qwen2_moe"]
NAMES = {1: FAMILIES + GENERAL_ROUTE, 2: FAMILIES, 3: FAMILIES + GENERAL_ROUTE, 5: ["qwen3_vl_moe"], 8: FAMILIES}
QUESTION = "What happens here, and in which order?"
#: A prime, so that chunk edges fall inside frames and pictures.
CHUNK = {"max_num_batched_tokens": 37}


@pytest.fixture(scope="module")
def conversations(clip, pictures):
    def of(name):
        if name in WITH_VIDEO:
            return [ask(QUESTION, pictures[0], clip), ask(QUESTION, *pictures[1:])]
        if name in ("ovis2", "llava"):
            return [ask(QUESTION, *pictures[:2])]
        return [ask(QUESTION, pictures[0])] if name == "blip2" else [ask(QUESTION * 3)]

    return of


@pytest.fixture(scope="module")
def answers(standin, conversations):
    @functools.cache
    def on(ranks):
        each_rank = on_ranks(ranks, answer_all, [(standin(name), CHUNK, conversations(name)) for name in NAMES[ranks]])
        return {name: [own[index] for own in each_rank] for index, name in enumerate(NAMES[ranks])}

    return on


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, names in NAMES.items() for name in names])
def test_every_rank_gives_stocks_answer(ranks, name, answers, standin, conversations):
    for results in answers(ranks)[name]:
        for messages, result in zip(conversations(name), results, strict=True):
            oracle.assert_same(result, oracle.answer(standin(name), messages, result))


def test_swapping_two_frames_would_fail_the_comparison(answers, moe, conversations):
    result = answers(1)["qwen3_vl_moe"][0][0]
    order = list(range(len(result["media"][1]["frame_times"])))
    order[2], order[5] = order[5], order[2]
    with pytest.raises(AssertionError):
        oracle.assert_same(result, oracle.answer(moe, conversations("qwen3_vl_moe")[0], result, tuple(order)))


def test_the_reference_kernels_give_stocks_answer_too(standin, conversations):
    names = ["qwen3_vl_moe", "qwen3_5_moe", "gemma2"]
    cases = [(standin(name), CHUNK | {"kernels": "torch"}, conversations(name)[:1]) for name in names]
    for (folder, _, [messages]), [result] in zip(cases, on_ranks(3, answer_all, cases)[0], strict=True):
        oracle.assert_same(result, oracle.answer(folder, messages, result))


def test_a_conversation_of_three_pictures_and_then_a_long_text(moe, pictures):
    messages = [{"role": "system", "content": "Be brief."}]
    for picture in pictures:
        messages += [*ask("And this?", picture), {"role": "assistant", "content": "A pattern."}]
    messages += ask("Now a very long turn. " * 120)
    [[result]] = on_ranks(2, answer_all, [(moe, {"max_num_batched_tokens": 500}, [messages])])[0]
    assert result["prompt_tokens"] > 2800
    oracle.assert_same(result, oracle.answer(moe, messages, result))
