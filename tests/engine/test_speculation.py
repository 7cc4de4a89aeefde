"""Drafts change how many steps an answer takes, and nothing else."""

import json
import random
import shutil
from array import array
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import tpinfer
from tests.support import oracle
from tests.support.engines import GREEDY, family_of, sizes
from tests.support.ranks import on_ranks, run
from tpinfer.engine import drafting
from tpinfer.engine.generation import Generation

LONG = GREEDY | {"max_tokens": 30}
SCHEMA = {"type": "array", "items": {"enum": ["aaaaaaaaaaaa", "abababababab"]}, "minItems": 3, "maxItems": 3}
WAYS = [
    LONG,
    LONG | {"temperature": 1.1, "seed": 3, "frequency_penalty": 0.5, "n": 2},
    {"json_schema": SCHEMA, "temperature": 1, "seed": 1, "max_tokens": 60},
]


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ("abcXYZabc", ""),
        ("abcdXYZ-abcd", "X"),
        ("abcdefXYZ-cdefQ-abcdef", "XYZ"),
        ("abcdX-abcdY+abcd", "Y"),
        ("ababababababab", "abababab"),
        ("a", ""),
    ],
)
def test_the_longest_and_then_the_latest_match_is_followed_as_far_as_it_has_earned(tokens, drafts):
    assert drafting.from_ngrams(SimpleNamespace(token_ids=array("q", map(ord, tokens)))) == list(map(ord, drafts))


def with_head(source, folder, stacked=False):
    """A copy of a Qwen3.5 stand-in, with a random head. As released, its experts are apart unless `stacked`."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name, parameter in family_of(folder, speculate="mtp").blueprint.skeleton.mtp.named_parameters(prefix="mtp"):
        values = torch.randn(parameter.shape) * parameter.shape[-1] ** -0.5
        experts, _, projection = name.rpartition(".")
        if parameter.ndim < 3 or stacked:
            tensors[name] = values
            continue
        for number, own in enumerate(values):
            parts = zip(("gate_proj", "up_proj"), own.chunk(2)) if "gate" in projection else [("down_proj", own)]
            tensors |= {f"{experts}.{number}.{part}.weight": matrix.clone() for part, matrix in parts}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def headed(standin, tmp_path_factory):
    return with_head(standin("qwen3_5_moe"), tmp_path_factory.mktemp("mtp") / "model")


def guess_well(known):
    """A random model's own guesses are seldom right. These are, but for one in five."""
    propose = Generation.propose

    def planted(self, drafts):
        drawn = [token.token_id for token in self.tokens]
        following = next((own[len(drawn) :] for own in known if own[: len(drawn)] == drawn), drafts)
        chance = random.Random(len(drawn))
        propose(self, [token if chance.random() < 0.8 else 7 for token in following[: len(drafts) or 6]])

    Generation.propose = planted


def answer_both_ways(folder, method, options, conversations):
    def answers(speculate):
        with tpinfer.Engine(folder, speculate=speculate, max_num_seqs=4, **options) as engine:
            results = [own for way in WAYS for own in engine.generate_many(conversations, progress=False, **way)]
            turn = [*conversations[0], {"role": "assistant", "content": results[-2].text}, *oracle.ask("And?")]
            return [*results, engine.generate(turn, **GREEDY)]

    plain = answers("off")
    guess_well([answer.token_ids for result in plain for answer in result.answers])
    return plain, answers(method)


@pytest.mark.parametrize(
    ("name", "method", "ranks", "options"),
    [
        ("qwen3_5_moe", "ngram", 2, sizes("-pp 2")),
        ("headed", "mtp", 3, {"max_total_tokens": 300, "max_num_batched_tokens": 50}),
        ("gemma2", "ngram", 1, {}),
    ],
)
def test_greedy_sampled_and_held_answers_are_the_same_in_fewer_steps(name, method, ranks, options, standin, request):
    folder = request.getfixturevalue(name) if name == "headed" else standin(name)
    conversations = [oracle.ask("A question that is long enough to be found again."), oracle.ask("Another. " * 9)]
    plain, guessed = on_ranks(ranks, answer_both_ways, folder, method, options, conversations)[-1]
    for expected, result in zip(plain, guessed, strict=True):
        assert [own.token_ids for own in result.answers] == [own.token_ids for own in expected.answers]
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert not any(result.accepted_drafts for result in plain)
    assert all(result.accepted_drafts > len(result.token_ids) / 5 for result in guessed[:-1])


def test_a_repeating_answer_about_a_video_is_guessed_from_the_command(moe, clip):
    words = (clip, "--model", moe, "--regex", "(ab){30}", "--temperature", 0, "--json")
    plain, guessed = (run(2, *words, "--speculate", method).json for method in ("off", "ngram"))
    oracle.assert_same(guessed, plain)
    assert guessed["accepted_drafts"] > 40


def drafts_of_the_head(folder, prompt):
    proposed, propose = [], Generation.propose
    Generation.propose = lambda self, drafts: proposed.append((len(self.tokens), drafts)) or propose(self, drafts)
    with tpinfer.Engine(folder, speculate="mtp") as engine:
        return engine.generate(prompt, **GREEDY | {"max_tokens": 12}).token_ids, proposed


@torch.inference_mode()
def test_the_head_on_two_ranks_guesses_as_transformers_own_does(headed, standin, tmp_path):
    tokens, proposed = on_ranks(2, drafts_of_the_head, headed, "Tell me more.")[0]
    # Transformers reads the head's experts only when they are stacked.
    model, processor = oracle.load(with_head(standin("qwen3_5_moe"), tmp_path / "model", stacked=True))
    model.config.get_text_config().update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    # It copies its kind of norm from the last layer, which in the released models has full attention.
    decoder = model.get_decoder()
    layers = decoder.layers
    decoder.layers = torch.nn.ModuleList(layer for layer in layers if hasattr(layer, "self_attn"))
    head = MtpModel.from_pretrained(model)
    decoder.layers = layers
    prompt = oracle.inputs_for(processor, oracle.ask("Tell me more."), [])["input_ids"][0].tolist()
    assert max(len(drafts) for _, drafts in proposed) == 3
    for count, drafts in proposed:
        ids = torch.tensor([prompt + tokens[:count] + drafts])
        hidden = decoder(ids[:, : len(prompt) + count - 1]).last_hidden_state
        for draft in drafts:
            positions = torch.arange(hidden.shape[1])[None]
            output = head.forward_layer(0, hidden, positions, None, input_ids=ids[:, 1 : hidden.shape[1] + 1])
            assert model.lm_head(output[0, -1]).argmax() == draft
            hidden = torch.cat((hidden, output[:, -1:]), dim=1)


def test_what_cannot_speculate_is_refused_before_loading(standin, headed):
    for ranks, folder, flags, message in [
        (1, standin("llama"), ("mtp",), "needs the head that Qwen3.5's checkpoints have"),
        (2, headed, ("mtp", "-pp", 2), "--speculate mtp has no -pp"),
        (1, standin("gpt_oss"), ("ngram",), "has no --speculate"),
    ]:
        outcome = run(ranks, "--prompt", "Hi", "--model", folder, "--speculate", *flags)
        assert message in outcome.error and "Loading weights" not in outcome.err
