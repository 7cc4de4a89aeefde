"""Released weights against stock Transformers."""

import torch

import tpinfer
from tests.support import oracle
from tests.support.engines import forced_logits
from tests.support.ranks import on_ranks, run

SMOLVLM, GRANITE = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
EXACT = ("--dtype", "float32", "--temperature", 0, "--max-tokens", 8, "--ignore-eos", "--json")
QUESTION = "Explain why the sky is blue."


def test_smolvlm_on_two_ranks_equals_stock_on_a_video(released, clip):
    folder = released(SMOLVLM)
    result = run(2, clip, "--model", SMOLVLM, "--prompt", "What is it?", "--max-frames", 2, *EXACT).json
    oracle.assert_same(result, oracle.answer(folder, oracle.ask("What is it?", clip), result))


def test_smolvlm_on_two_ranks_equals_stock_on_a_tiled_picture(released, pictures, tmp_path):
    for file in released(SMOLVLM).iterdir():
        if "preprocessor" in file.name:
            (tmp_path / file.name).write_text(file.read_text().replace("2048", "700"))
        else:
            (tmp_path / file.name).symlink_to(file)
    result = run(2, pictures[0], "--model", tmp_path, "--prompt", "What is it?", *EXACT).json
    assert result["prompt_tokens"] // 64 == 5  # four tiles and the whole
    oracle.assert_same(result, oracle.answer(tmp_path, oracle.ask("What is it?", pictures[0]), result))


def test_granite_on_three_ranks_equals_stock(released):
    folder = released(GRANITE)
    result = run(3, "--model", GRANITE, "--prompt", QUESTION, *EXACT).json
    oracle.assert_same(result, oracle.answer(folder, oracle.ask(QUESTION), result))


def in_bfloat16(folder, tokens):
    with tpinfer.Engine(folder, dtype="bfloat16") as engine:
        return forced_logits(engine, QUESTION, tokens).numpy()


def test_the_fast_bfloat16_path_strays_no_more_than_twice_as_far_as_stocks(released):
    folder = released(GRANITE)
    model, tokenizer = oracle.load(folder)
    prompt = oracle.inputs_for(tokenizer, oracle.ask(QUESTION), [])["input_ids"]
    tokens = tokenizer.encode(
        "Sunlight holds every colour, and the molecules of the air scatter short waves far more than long ones. "
        "Blue light therefore reaches the eye from every part of the sky, while red light passes almost straight "
        "through. At sunset the path is longer, so the blue is lost on the way and the sun looks red."
    )
    whole = torch.cat([prompt, torch.tensor([tokens[:-1]])], dim=1)
    with torch.inference_mode():
        exact = model(whole, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
        del model
        stock = oracle.load(folder, torch.bfloat16)[0](whole, logits_to_keep=len(tokens)).logits[0]

    def divergence(logits):
        return float((exact.exp() * (exact - logits.float().log_softmax(-1))).sum(-1).mean())

    for ranks in (1, 2):
        fast = divergence(torch.from_numpy(on_ranks(ranks, in_bfloat16, folder, tokens)[0]))
        print(f"KL from float32: {fast:.5f} on {ranks} ranks, and {divergence(stock):.5f} for stock")
        assert fast <= 2 * divergence(stock)
