"""Transformers has no DeepSeek-VL2, so the oracle here is vLLM, whose answers are on file."""

import json

import pytest

import tpinfer
from tests.support import deepseek_vl2, oracle
from tests.support.engines import GREEDY, family_of
from tests.support.ranks import on_ranks
from tpinfer.errors import InputError


def answer_all(folder):
    answers = {}
    with tpinfer.Engine(folder, max_num_batched_tokens=300) as engine:
        for question in deepseek_vl2.QUESTIONS:
            images = [{"type": "image", "image": image} for image in deepseek_vl2.pictures(question)]
            messages = [{"role": "user", "content": [*images, {"type": "text", "text": "What is it?"}]}]
            answers[question] = engine.generate(messages, **GREEDY | {"max_tokens": deepseek_vl2.TOKENS}).to_dict()
    return answers


def test_text_and_tiled_pictures_on_three_ranks_give_vllms_answers(tmp_path):
    answers = on_ranks(3, answer_all, deepseek_vl2.save(tmp_path))[0]
    for question, expected in json.loads(deepseek_vl2.ANSWERS.read_text()).items():
        oracle.assert_same(answers.pop(question), expected)
    assert not answers


def test_the_released_config_has_the_published_size(shared):
    family = family_of(shared("models/deepseek-vl2-tiny"))
    assert sum(own.numel() for own in family.blueprint.skeleton.parameters()) == pytest.approx(3.37e9, rel=0.01)
    assert family.blueprint.paging_obstacle is None


def test_the_larger_models_with_latent_attention_are_refused(tmp_path):
    config = deepseek_vl2.config()
    del config["language_config"]["use_mla"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="only those built as DeepSeek-VL2-tiny"):
        family_of(tmp_path)
