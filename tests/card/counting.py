"""How many operations a recorded decode step launches on the card."""

import tpinfer
from tests.simulator import stream
from tpinfer.engine.scheduling.batches import CacheUpdate, DecodeBatch, DecodeToken
from tpinfer.engine.scheduling.sequence import RequestId


def operations_in_a_step(folder):
    """And how many of them are all-reduces. No value is read, so the card need not run its kernels."""
    recorded, record = [], stream.Graph.record
    stream.Graph.record = lambda *args: recorded.append(1) or record(*args)
    with tpinfer.Engine(folder, dtype="bfloat16", max_num_seqs=1) as engine:
        runner, token = engine.runner, DecodeToken(RequestId(0, 0), 5, 0, 1, (0,), 0, 0, 0)
        runner.update_cache(CacheUpdate(1))
        before = runner.group.communicator.num_calls
        runner.decode(DecodeBatch(CacheUpdate(1), (token,)), use_graphs=True)
        return len(recorded), (runner.group.communicator.num_calls - before) // 2  # it ran once, and was recorded once
