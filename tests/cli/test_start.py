"""What overlaps at the start of a command."""

import os
import re
import threading

from tests.support import oracle
from tests.support.ranks import run, until
from tpinfer.engine.running import starting
from tpinfer.families.qwen import QwenEncoder
from tpinfer.options import ModelOptions
from tpinfer.startup import head_start


def load_only_once_frames_are_decoded():
    pixels, load, decoded = QwenEncoder.pixels, starting.load_weights, threading.Event()

    def noting(*args):
        os.write(2, b"[decoding]")
        for piece in pixels(*args):
            decoded.set()
            yield piece

    QwenEncoder.pixels = noting
    starting.load_weights = lambda setup: decoded.wait(30) and load(setup)


def test_each_rank_decodes_its_first_frames_once_while_loading_and_verbose_gives_the_times(moe, clip):
    flags = ("--prompt", "What?", "--model", moe, "--max-tokens", 3, "--ignore-eos", "--temperature", 0, "--json")
    outcome = run(2, clip, *flags, "--verbose", before=load_only_once_frames_are_decoded)
    oracle.assert_same(outcome.json, oracle.answer(moe, oracle.ask("What?", clip), outcome.json))
    assert outcome.err.count("[decoding]") == 2
    timed = re.findall(r"tpinfer: ([\w ]+): \d+\.\d\d s", outcome.err)
    assert {"Imports", "Loading the weights", "Preparing the kernels", "The vision tower"} <= set(timed)


def test_during_the_imports_the_kernels_compile_and_a_rank_reads_its_turns_of_the_weights(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(bytes(50))
    compiled, read = threading.Event(), []
    monkeypatch.setattr(head_start, "PIECE_BYTES", 10)
    monkeypatch.setattr(head_start, "compiled_kernels", compiled.set)
    monkeypatch.setattr(os, "sendfile", lambda out, file, start, count: read.append(start))
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with head_start.head_start(ModelOptions(model=str(tmp_path), device="cpu")):
        until(lambda: read == [0, 20, 40] and compiled.is_set(), seconds=10)
