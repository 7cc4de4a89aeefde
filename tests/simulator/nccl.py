"""NCCL's part, played by gloo: it takes tensors on the card alone, can be captured, and does not block the host."""

import os

import torch.distributed as dist

from tests.simulator import stream
from tests.simulator.tensor import CardTensor

#: Called with each collective's tensor before it starts. A test replaces it, to make one hang or fail.
before_collective = None


def hang(warning=None):
    """From now on nothing finishes. NCCL writes a warning only if it has been asked to."""
    stream.hung = True
    if warning and os.environ.get("NCCL_DEBUG") in ("WARN", "INFO") and "NCCL_DEBUG_FILE" in os.environ:
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
            file.write(
                f"NCCL version 2.29.7\n\n[2026-01-01 00:00:00] node:1:2 [0] misc/socket.cc:59 NCCL WARN {warning}\n"
            )


def _on_card(collective):
    def queued(tensor, *args, **kwargs):
        if not isinstance(tensor, CardTensor):
            raise RuntimeError("No backend type associated with device type cpu")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if before_collective:
            before_collective(tensor)
        values = tensor.values
        stream.launch(lambda: stream.hung or collective(values, *args, **kwargs), [tensor])

    return queued


def install():
    start, destroy = dist.init_process_group, dist.destroy_process_group
    make_group, gather_on_all, gather_on_one = dist.new_group, dist.all_gather, dist.gather

    def init_process_group(backend, **settings):
        assert backend == "nccl"
        start("gloo", **settings)

    def destroy_process_group():
        stream.synchronize()
        destroy()

    def new_group(*args, backend=None, **settings):
        return make_group(*args, backend="gloo", **settings)

    def all_gather(outputs, tensor, **settings):
        values = [output.values for output in outputs]
        return _on_card(lambda own: gather_on_all(values, own, **settings))(tensor)

    def gather(tensor, outputs, **settings):
        values = outputs and [output.values for output in outputs]
        return _on_card(lambda own: gather_on_one(own, values, **settings))(tensor)

    dist.new_group, dist.all_gather, dist.gather = new_group, all_gather, gather
    dist.init_process_group, dist.destroy_process_group = init_process_group, destroy_process_group
    dist.all_reduce, dist.broadcast = _on_card(dist.all_reduce), _on_card(dist.broadcast)
