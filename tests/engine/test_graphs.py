"""What CUDA graphs need of the decode step, and the ranks' agreement about them, shown on CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tpinfer
from tests.support.engines import GREEDY
from tests.support.ranks import Job, on_ranks
from tpinfer import kernels
from tpinfer.engine.graphs import CudaRecorder
from tpinfer.engine.runner import Runner
from tpinfer.engine.tape import Tape


def trace_on_meta(folder):
    """Meta tensors have no values, so any read of data raises, and so does any shape that depends on it."""
    from triton.runtime.jit import JITFunction

    from tpinfer.kernels.gpu import TritonKernels
    from tpinfer.parallel import styles

    launches, reduced = [], []
    JITFunction.run = lambda kernel, *_, grid, **__: launches.append((kernel.fn.__name__, grid))
    engine = tpinfer.Engine(folder, kernels="torch", dtype="bfloat16")
    family, group, model = engine.runner.family, engine.runner.group, engine.runner.model.to("meta")
    group.device, group.all_reduce = torch.device("meta"), lambda tensor: reduced.append(tensor.shape) or tensor
    styles.use_weight_kernels(model, TritonKernels(), every_linear=True)
    styles.join_ranks(model, family.blueprint.shares(2, group.rank), group)
    tpinfer.engine.adapt.use_step_kernels(model, TritonKernels())
    runner, host = Runner(family, model, group, TritonKernels(), seats=4), []
    runner.cache.resize(100)

    class HostTensors(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if any(torch.is_tensor(leaf) and not leaf.is_meta and leaf.ndim for leaf in tree_leaves((args, result))):
                host.append(str(func))  # a copy from the host cannot be captured either
            return result

    with torch.inference_mode(), HostTensors():
        logits = runner.decode_step(torch.empty(5, 4, dtype=torch.long, device="meta"))
    return tuple(logits.shape), {name for name, _ in launches}, len(reduced), host


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe", "internvl"])
def test_the_decode_step_has_static_shapes_and_reads_no_data(name, standin):
    pytest.importorskip("triton")
    shape, launched, reductions, host = on_ranks(2, trace_on_meta, standin(name))[0]
    assert shape == (4, 293) and reductions >= 6 and not host
    assert launched == {"rotate", "attend_part", "merge_parts"} | ({"grouped_matmul"} if "moe" in name else set())


def replaying(folder, failing_rank):
    """A stand-in for CUDA's recorder: it pads, runs nothing when it records, and replays from one input buffer."""
    replays = []

    class Recorder(CudaRecorder):
        sizes = (3,)

        def __init__(self, group):
            self.rank = group.rank

        def record(self, step, inputs):
            if self.rank == failing_rank:
                raise RuntimeError("capture failed")
            return lambda: replays.append(inputs.shape[1]) or step(inputs)

    with tpinfer.Engine(folder, enforce_eager=True) as engine:
        eager = engine.generate("Hello", **GREEDY).logprobs
        assert not engine.runner.graphs.recorded
    with tpinfer.Engine(folder) as engine:
        engine.runner.graphs.kind = Recorder
        assert engine.generate("Hello", **GREEDY).logprobs == pytest.approx(eager, abs=1e-5)
    return replays


def test_graphs_are_recorded_lazily_and_padding_changes_nothing(standin):
    assert on_ranks(2, replaying, standin("qwen3_5_moe"), None) == [[3] * 4] * 2


def test_if_one_rank_cannot_record_all_go_on_eagerly_and_say_so(standin):
    outcome = Job(2, replaying, standin("qwen3_5_moe"), 1).wait()
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("without CUDA graphs, more slowly: on rank 1, capture failed") == 1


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
    tape = Tape(group=None)
    tape.warm_up(step, torch.ones(3))
    with pytest.raises(RuntimeError, match="reads its own values"):
        tape.record(step, torch.ones(3))


def test_an_old_card_takes_the_twins_and_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    chosen, cause = kernels.select(torch.device("cuda"), torch.float16)
    assert not chosen.static and "this card has 7.5" in cause
