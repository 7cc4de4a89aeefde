"""The options that shape an answer, through the engine. Random weights never keep to a form of their own accord."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers as tf

import tpinfer
from tests.support import clips, oracle, standins
from tests.support.engines import GREEDY
from tests.support.ranks import on_ranks, run
from tests.support.standins import IDS

SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["cat", "dög"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["label", "count"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "zoom", "arguments": {"by": 2}}</tool_call>'
PLAIN = standins.template(*standins.QWEN_MEDIA)
THINKING = standins.template(*standins.QWEN_MEDIA, opening="<think>\n")
WITH_TOOLS = "{{ tools | tojson }} go in <tool_call>" + PLAIN


class Verdict(pydantic.BaseModel, extra="forbid"):
    mood: Literal["calm", "wild"]
    sure: bool


def saying(tokenizer, text):
    """A logits processor that makes the model say this."""
    tokens = iter(tokenizer.encode(text))
    return lambda _, scores: torch.nn.functional.one_hot(torch.tensor([next(tokens)]), scores.shape[1]).log()


def fail(*_):
    raise KeyError("oops")


def answer_in_every_way(folder, video):
    def ask(messages="Hi", **options):
        try:
            return engine.generate(messages, **{"temperature": 1, "seed": 1, "max_tokens": 60} | options)
        except tpinfer.TpinferError as error:
            return str(error)

    with tpinfer.Engine(folder) as engine:
        prefilled, prefill = [], engine.runner.prefill
        engine.runner.prefill = lambda batch, *rest: prefilled.extend(batch.chunks) or prefill(batch, *rest)
        found = {"n": ask(oracle.ask("What?", video), n=3, max_tokens=8, ignore_eos=True, top_logprobs=2)}
        found["prefilled"] = sum(chunk.stop - chunk.start for chunk in prefilled)
        found["one"] = ask(oracle.ask("What?", video), max_tokens=8, ignore_eos=True)
        found["stream"] = list(engine.stream("Hi", n=2, temperature=1, seed=1, regex="[a-z]{9}"))
        crowd = engine.generate_many(["Ho", "Hi", "Hum"], temperature=1, seed=1, json_schema=SCHEMA, progress=False)
        stopped = saying(engine.tokenizer, "one, two. three")
        return found | {
            "schema": ask(json_schema=SCHEMA),
            "crowded": crowd[1],
            "cut off": ask(json_schema=SCHEMA, max_tokens=9),
            "pydantic": ask(json_schema=Verdict),
            "regex": ask(regex=r" [A-Z]{2}-[0-9]{3} "),
            "choice": ask(choice=["yes", "yes and no"]),
            "thought": ask(json_schema=SCHEMA, chat_template=THINKING, thinking_budget=7),
            "no thought": ask(chat_template=THINKING, thinking_budget=0, logit_bias={IDS["<|im_end|>"]: 100}),
            "tight budget": ask(chat_template=THINKING, thinking_budget=500, max_tokens=12, choice="ok"),
            "stop": ask(stop=[". t", "four"], logits_processors=[stopped]),
            "tools": ask(
                tools=TOOLS,
                chat_template=WITH_TOOLS,
                max_tokens=99,
                logits_processors=[saying(engine.tokenizer, f"So.{CALL}<|im_end|>")],
            ),
            "one call": ask(
                tools=TOOLS,
                parallel_tool_calls=False,
                chat_template=WITH_TOOLS,
                max_tokens=999,
                logits_processors=[saying(engine.tokenizer, f"{CALL}{CALL}<|im_end|>")],
            ),
            "continued": ask(
                [*oracle.ask("Hi"), {"role": "assistant", "content": "Well"}],
                continue_final_message=True,
                logits_processors=[saying(engine.tokenizer, " then.<|im_end|>")],
            ),
            "failing": ask(logits_processors=[fail], n=2),
            "nothing left": ask(logits_processors=[lambda _, scores: scores - torch.inf]),
            "bad id": ask(logit_bias={10**6: 1}),
            "penalised": ask(**GREEDY | {"max_tokens": 12}, repetition_penalty=1.8, top_logprobs=3),
            "processed": ask(
                **GREEDY | {"max_tokens": 12}, logits_processors=[tf.RepetitionPenaltyLogitsProcessor(1.8)]
            ),
        }


@pytest.fixture(scope="module")
def by_rank(moe, clip):
    return on_ranks(1, answer_in_every_way, moe, clip) + on_ranks(3, answer_in_every_way, moe, clip)


@pytest.fixture(scope="module")
def found(by_rank):
    return by_rank[-1]


def test_every_rank_and_rank_count_gives_the_same(by_rank):
    def essence(value):
        if isinstance(value, tpinfer.Result):
            return [(own.text, own.token_ids, own.finish_reason, own.tool_calls) for own in value.answers]
        return essence(value[-1].result) if isinstance(value, list) else value

    first, *others = ({name: essence(value) for name, value in own.items()} for own in by_rank)
    assert others == [first] * 3


def test_without_parallel_calls_the_answer_ends_after_the_first(found):
    result = found["one call"]
    assert (len(result.tool_calls), len(result.token_ids), result.finish_reason) == (1, len(CALL), "tool_calls")


def test_a_schema_a_regex_and_a_choice_are_kept(found):
    jsonschema.validate(json.loads(found["schema"].text), SCHEMA)
    Verdict.model_validate_json(found["pydantic"].text)
    assert re.fullmatch(r" [A-Z]{2}-[0-9]{3} ", found["regex"].text) and found["choice"].text in ("yes", "yes and no")
    assert {found[name].finish_reason for name in ("schema", "pydantic", "regex", "choice")} == {"stop"}
    assert found["cut off"].finish_reason == "length"
    assert found["crowded"].token_ids == found["schema"].token_ids


def test_thinking_is_free_until_its_budget_and_an_answer_follows(found):
    assert found["thought"].token_ids.index(IDS["</think>"]) == 7 and found["thought"].reasoning
    assert found["thought"].text.startswith("{")
    jsonschema.validate(json.loads(found["thought"].text), SCHEMA)
    assert (found["no thought"].token_ids[0], len(found["no thought"].token_ids)) == (IDS["</think>"], 5)
    assert (found["tight budget"].text, found["tight budget"].finish_reason) == ("ok", "stop")


def test_samples_differ_and_share_one_prefill(found):
    result = found["n"]
    assert len({tuple(sample.token_ids) for sample in result.samples}) == 3
    assert result.token_ids == result.samples[0].token_ids == found["one"].token_ids and found["one"].samples is None
    assert found["prefilled"] == result.prompt_tokens + 2  # a sample runs the last token for itself
    *_, last = deltas = found["stream"]
    assert [delta.result is None for delta in deltas].count(False) == 1
    for number, sample in enumerate(last.result.samples):
        assert "".join(delta.text for delta in deltas if delta.sample == number) == sample.text


def test_stop_tools_and_continuing(found):
    assert (found["stop"].text, found["stop"].finish_reason, len(found["stop"].token_ids)) == ("one, two", "stop", 11)
    assert (found["tools"].text, found["tools"].finish_reason) == ("So.", "tool_calls")
    assert [call["function"] for call in found["tools"].tool_calls] == [{"name": "zoom", "arguments": '{"by": 2}'}]
    assert found["continued"].text == " then."


def test_a_failure_in_sampling_belongs_to_its_request(found):
    assert "KeyError: 'oops'" in found["failing"] and "No token is left" in found["nothing left"]
    assert "token id 1000000" in found["bad id"]


def test_a_penalty_equals_stocks_and_top_logprobs_come_before_it(found, moe):
    model, processor = oracle.load(moe)
    inputs = oracle.inputs_for(processor, oracle.ask("Hi"), [])
    settings = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**inputs, max_new_tokens=12, repetition_penalty=1.8, **settings)
    assert found["penalised"].token_ids == found["processed"].token_ids == stock.sequences[0, -12:].tolist()
    for top, logits in zip(found["penalised"].top_logprobs, stock.logits, strict=True):
        logprobs, ids = logits[0].log_softmax(0).topk(3)
        assert [(own["token_id"], own["token"]) for own in top] == [(n, processor.decode([n])) for n in ids.tolist()]
        assert [own["logprob"] for own in top] == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_the_options_work_as_flags_and_in_rows(moe, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    flags = ("--model", moe, "--temperature", 1, "--seed", 1)
    single = run(2, "--prompt", "Hi", "--choice", "a,b", "--choice", "1e3", "--num-samples", 4, *flags)
    assert len(single.out.splitlines()) == 4 and set(single.out.splitlines()) <= {"a,b", "1e3"}, single.err

    video = clips.write_video(tmp_path / "a.mov", map(clips.numbered, range(30)), "mjpeg", pix_fmt="yuvj420p")
    clips.spoil_frames(video, [29])
    rows = [
        {"id": "file", "prompt": "Hi", "json_schema": "schema.json", "logit_bias": {"5": -1}},
        {"id": "inline", "prompt": "Hi", "json_schema": SCHEMA, "n": 2, "top_logprobs": 1},
        {"id": "damaged", "prompt": "What?", "media": "a.mov", "video_tokens": 9, "regex": "x{40}y"},
        # It takes the video from the cache, and ends before the row that decoded it.
        {"id": "cached", "prompt": "Why?", "media": "a.mov", "video_tokens": 9, "regex": "xy"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ("batch", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--regex", "x+y", "--json", *flags)
    outcome = run(2, *command)
    assert outcome.json["answered"] == 4 and outcome.err.count("1 frame could not be decoded") == 1
    lines = {line["id"]: line for line in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    for text in (lines["file"]["text"], *(sample["text"] for sample in lines["inline"]["samples"])):
        jsonschema.validate(json.loads(text), SCHEMA)
    for line in (lines["damaged"], lines["cached"]):
        [entry] = line["media"]
        assert re.fullmatch("x+y", line["text"]) and entry["damaged_frames"] == 1 and entry["tokens"] <= 9
    assert lines["cached"]["cached_tokens"] > 9
    assert run(1, *command).json["skipped"] == 4
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA | {"required": []}))
    assert "json_schema was" in run(1, *command).error
