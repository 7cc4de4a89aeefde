"""The CPU's counterpart of CUDA graphs."""

import pytest
import torch

import tpinfer
from tests.support.engines import GREEDY
from tests.support.ranks import on_ranks
from tpinfer.engine.running.tape import Tape


def taped(folder):
    with tpinfer.Engine(folder) as engine:
        forwards = []
        engine.runner.model.register_forward_hook(lambda *_: forwards.append(1))
        engine.generate("Hello", **GREEDY)
    return len(forwards)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_on_cpu_the_model_runs_once_for_prefill_and_once_for_all_decoding(name, standin):
    assert on_ranks(2, taped, standin(name)) == [2, 2]  # so the parity tests are tests of the tape


@pytest.mark.parametrize("step", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: -x if x.any() else x])
def test_a_step_that_reads_its_values_is_not_taped(step):
    tape = Tape(2**24)
    tape.warm_up(step, torch.ones(3))
    with pytest.raises(RuntimeError, match="reads its own values"):
        tape.record(step, torch.ones(3))
