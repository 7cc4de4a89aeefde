import pytest
import torch
import transformers as tf

from tests.support.standins import IDS, tokenizer
from tpinfer.engine.results import Transcript
from tpinfer.engine.sampling import Sampler, with_checkpoint_defaults
from tpinfer.options import Sampling


@pytest.mark.parametrize("settings", [{"top_k": 4}, {"top_p": 0.7}, {"top_k": 6, "top_p": 0.9}, {}])
def test_draws_follow_stocks_distribution_and_report_the_raw_log_probability(settings):
    logits = torch.randn(12, generator=torch.Generator().manual_seed(1))
    stock = tf.LogitsProcessorList(
        [
            tf.TemperatureLogitsWarper(0.7),
            tf.TopKLogitsWarper(settings.get("top_k", 12)),
            tf.TopPLogitsWarper(settings.get("top_p", 1)),
        ]
    )
    expected = stock(None, logits[None])[0].softmax(0)
    sampler = Sampler(Sampling(temperature=0.7, seed=0, **settings), tf.GenerationConfig(), torch.tensor([0]))
    tokens, logprobs = torch.stack([sampler.draw(logits) for _ in range(3000)]).T
    shares = tokens.long().bincount(minlength=12) / 3000
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)
    assert not shares[expected == 0].any()
    torch.testing.assert_close(logprobs, logits.log_softmax(0)[tokens.long()])


def test_the_checkpoints_repetition_penalty_counts_the_prompt_and_the_answer():
    sampler = Sampler(Sampling(temperature=0), tf.GenerationConfig(repetition_penalty=2.0), torch.tensor([0]))
    assert [int(sampler.draw(torch.tensor([4.0, 3.0, 2.5]))[0]) for _ in range(3)] == [1, 2, 0]


def test_defaults_come_from_the_checkpoint():
    def filled(config, **given):
        sampling = with_checkpoint_defaults(Sampling(**given), config)
        return sampling.temperature, sampling.top_p, sampling.top_k

    sampled, greedy = tf.GenerationConfig(do_sample=True, temperature=0.7, top_p=0.8, top_k=20), tf.GenerationConfig()
    assert filled(sampled) == (0.7, 0.8, 20)
    assert filled(sampled, temperature=0, top_k=0) == (0, 0.8, 0)
    assert filled(greedy) == (0, None, None)
    assert filled(greedy, top_p=0.5) == (1, 0.5, None)


@pytest.mark.parametrize(
    ("thinking", "generated", "reasoning", "answer"),
    [
        (True, "Hm, é.\n</think>\n\nA cat 🐈\n", "Hm, é.", "A cat 🐈"),
        (False, "<think>\nHm.</think> Yes", "Hm.", "Yes"),
        (True, "Still going", "Still going", ""),
        (False, "The tag </think> or <think> is text", "", "The tag </think> or <think> is text"),
    ],
)
def test_reasoning_is_kept_apart_and_characters_stream_whole(thinking, generated, reasoning, answer):
    own = tokenizer()
    transcript, ids = Transcript(own, (IDS["<think>"], IDS["</think>"]), thinking), own.encode(generated)
    deltas = [transcript.add(token, False, index == len(ids) - 1) for index, token in enumerate(ids)]
    assert "".join(delta.reasoning for delta in deltas) == transcript.reasoning.text == reasoning
    assert "".join(delta.text for delta in deltas) == transcript.answer.text == answer
