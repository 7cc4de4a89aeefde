"""The simulated card must be able to fail: each test plants a fault that a real card would show."""

import pytest
import torch

from tests.simulator import environment
from tests.support.ranks import on_ranks, run
from tpinfer.engine.running.runner import Runner

QUESTION = ("--prompt", "Hi", "--max-tokens", 4, "--temperature", 0, "--ignore-eos")


def answer(standin, before):
    return run(1, *QUESTION, "--model", standin("qwen3_vl"), before=before, env=environment("3090", 1))


def positions_on_the_host():
    forward = Runner._forward
    Runner._forward = lambda self, positions, *rest, **inputs: forward(self, positions.cpu(), *rest, **inputs)


def test_a_tensor_on_the_wrong_device_is_caught(standin):
    assert "Expected all tensors to be on the same device" in answer(standin, positions_on_the_host).error


def read_in_the_step():
    step = Runner.decode_step
    Runner.decode_step = lambda self, inputs: step(self, inputs) * int(inputs[0, 0] >= 0)


def test_a_host_read_inside_a_capture_is_caught(standin):
    outcome = answer(standin, read_in_the_step)
    assert outcome.code == 0 and "without CUDA graphs" in outcome.err and "when stream is capturing" in outcome.err


def move_the_cache():
    decode = Runner.decode

    def moving(self, *args):
        self.cache.kv[0] = [tensor.clone() for tensor in self.cache.kv[0]]
        return decode(self, *args)

    Runner.decode = moving


def test_a_stale_buffer_in_a_replay_is_caught(standin):
    assert "the graph uses a buffer that has been freed" in answer(standin, move_the_cache).error


def enlarge_the_tiles():
    from tpinfer.kernels.on_gpu.attention import attend_part

    launch = attend_part.run
    attend_part.run = lambda *args, **settings: launch(*args, **settings | {"BS": 512, "BD": 64})


def test_a_kernel_that_overflows_shared_memory_is_caught(standin):
    assert "out of resource: shared memory" in answer(standin, enlarge_the_tiles).error


def capture_and_replay():
    state, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = state.add_(1) * 2
    seen = [state.tolist(), doubled.isnan().all().item()]
    graph.replay()
    graph.replay()
    return [*seen, doubled.tolist()]


def test_a_capture_runs_nothing_and_a_replay_runs_what_was_recorded():
    assert on_ranks(1, capture_and_replay, env=environment("3090", 1)) == [[[0] * 3, True, [4] * 3]]


def fill_the_card():
    first = torch.empty(61 * 2**20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == 62 * 2**20
    with pytest.raises(torch.OutOfMemoryError):
        first.clone()
    view = first[:1]
    del first
    held = torch.cuda.memory_allocated()
    del view
    return held, torch.cuda.memory_allocated()


def test_the_allocator_counts_rounds_and_runs_out():
    small = environment("3090", 1, memory=100 * 2**20, context=0)
    assert on_ranks(1, fill_the_card, env=small) == [(62 * 2**20, 0)]
