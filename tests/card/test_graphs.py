import gc
import json
import os

import tpinfer
from tests.card.counting import recorded_step
from tests.engine.test_speculation import with_head
from tests.simulator import environment
from tests.support import oracle
from tests.support.engines import GREEDY, family_of
from tests.support.ranks import on_ranks, run, until
from tpinfer.engine.ranks.inbox import Inbox
from tpinfer.engine.running.graphs import CudaRecorder


def fail_at_two_sequences():
    record = CudaRecorder.record

    def failing(self, step, inputs):
        replay = record(self, step, inputs)
        if inputs.shape[-1] == 2 and os.environ["RANK"] == "1":
            raise RuntimeError("planted")
        return replay

    CudaRecorder.record = failing
    # Both rows start at one step, or the first could record its own graph before the failure.
    take = Inbox.take

    def take_both(inbox, wait_seconds):
        until(lambda: inbox.group.rank or len(inbox.commands) == 2)
        Inbox.take = take
        return take(inbox, wait_seconds)

    Inbox.take = take_both


def test_a_size_that_one_rank_cannot_record_leaves_the_other_sizes_their_graphs(standin, tmp_path):
    folder, lengths = standin("qwen3_5"), {"One": 6, "Two": 11}
    rows = [{"id": text, "prompt": text, "max_tokens": count} for text, count in lengths.items()]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ("--model", folder, "--output", tmp_path / "out.jsonl", "--temperature", 0, "--ignore-eos", "--verbose")
    flags += ("--max-num-batched-tokens", 64)
    outcome = run(2, "batch", tmp_path / "rows.jsonl", *flags, before=fail_at_two_sequences, env=environment("3090", 2))
    assert outcome.err.count("Decoding 2 sequences goes on without CUDA graphs, more slowly: on rank 1, planted") == 1
    assert "Recorded CUDA graphs for 1 sequence" in outcome.err.partition("planted")[2]
    results = [row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()) if "token_ids" in row]
    assert len(results) == 2
    for result in results:
        oracle.assert_same(result, oracle.answer(folder, oracle.ask(result["id"]), result))


def test_a_layer_of_a_recorded_step_is_thirteen_operations_and_a_shared_expert_adds_no_sum(standin):
    env = environment("3090", 2, runs_kernels=0)
    shallow, deep, hybrid = (
        on_ranks(2, recorded_step, standin(name), env=env)[0]
        for name in ("qwen3_vl_moe", "qwen3_vl_moe_deep", "qwen3_5_moe")
    )
    few, many, mixed = (
        family_of(standin(name)).blueprint.layers for name in ("qwen3_vl_moe", "qwen3_vl_moe_deep", "qwen3_5_moe")
    )
    assert deep[0] - shallow[0] == 13 * (many - few)
    assert hybrid[1] == 2 * mixed + 2  # with the embedding's and the head's


def outlive_another_engine(folder):
    with tpinfer.Engine(folder, max_num_seqs=1) as kept:
        with tpinfer.Engine(folder, max_num_seqs=1) as closed:
            first = [engine.generate("Hi", **GREEDY).token_ids for engine in (closed, kept)]
        gc.collect()
        return [*first, kept.generate("Hi", **GREEDY).token_ids]


def test_closing_one_engine_leaves_the_other_its_cublas_workspace(standin):
    [answers] = on_ranks(1, outlive_another_engine, standin("qwen3_vl"), env=environment("3090", 1))
    assert answers[0] == answers[1] == answers[2]


def test_drafts_of_both_kinds_run_in_graphs_through_recurrent_layers(standin, tmp_path):
    folder = with_head(standin("qwen3_5_moe"), tmp_path / "model")
    words = ("--prompt", "Hi", "--model", folder, "--temperature", 0, "--json", "--verbose")
    for method, form in [("ngram", ("--regex", "(ab){9}")), ("mtp", ("--max-tokens", 6))]:
        outcome = run(2, *words, *form, "--speculate", method, env=environment("3090", 2))
        oracle.assert_same(outcome.json, run(1, *words, *form).json)
        assert "Recorded CUDA graphs for 4 sequences" in outcome.err and "without CUDA graphs" not in outcome.err
