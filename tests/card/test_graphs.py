import json
import os

from tests.simulator import environment
from tests.support import oracle
from tests.support.ranks import run, until
from tpinfer.engine.graphs import CudaRecorder
from tpinfer.engine.inbox import Inbox


def fail_at_two_sequences():
    record = CudaRecorder.record

    def failing(self, step, inputs):
        replay = record(self, step, inputs)
        if inputs.shape[1] == 2 and os.environ["RANK"] == "1":
            raise RuntimeError("planted")
        return replay

    CudaRecorder.record = failing
    # Both rows start at one step, or the first could record its own graph before the failure.
    Inbox._wait = lambda inbox: until(lambda: inbox.group.rank or len(inbox) == 2)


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
