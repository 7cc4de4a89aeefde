"""Layers with a sliding window keep little more than that, in the paged cache too."""

import pytest

import tpinfer
from tests.support import oracle
from tests.support.engines import GREEDY
from tests.support.ranks import on_ranks

LONG = " ".join(map(str, range(250)))
QUESTIONS = [f"{LONG} What?", f"{LONG} Why not?", f"{LONG[:400]} Who?"]


def read_at_length(folder):
    with tpinfer.Engine(folder, max_num_seqs=1, max_num_batched_tokens=50) as engine:
        results = [engine.generate(text, **GREEDY | {"max_tokens": 20}).to_dict() for text in QUESTIONS]
        cache = engine.runner.cache
        assert cache.bytes == cache.spec.bytes(cache.num_pages * 16)
        return results, [keys.shape[1] for keys, _ in cache.kv.values()]


@pytest.mark.parametrize(("name", "is_windowed"), [("gemma2", [True, False]), ("mixtral", [True, True])])
def test_a_long_text_gives_stocks_answer_and_is_reused_while_its_last_window_is_there(name, is_windowed, standin):
    [(results, slots), _] = on_ranks(2, read_at_length, standin(name))
    for text, result in zip(QUESTIONS, results):
        oracle.assert_same(result, oracle.answer(standin(name), oracle.ask(text), result))
    assert [count < results[0]["prompt_tokens"] / 3 for count in slots] == is_windowed
    assert results[1]["cached_tokens"] > len(LONG) and results[2]["cached_tokens"] == 0
