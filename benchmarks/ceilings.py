"""This machine's memory bandwidth and matmul rate. Each is the best of several tries."""

import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch


def _best(amount, job):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        job().flatten()[0].item()
        times.append(time.perf_counter() - started)
    return amount / min(times)


def ceilings(device):
    """Bytes a second, and floating-point operations a second."""
    side = 8192 if device == "cuda" else 1024
    squares = [torch.randn(side, side, device=device).to(dtype) for dtype in (torch.bfloat16, torch.float32)]
    rate = max(_best(2 * side**3, lambda square=square: square @ square) for square in squares)
    if device == "cuda":
        data = torch.ones(2**30, device=device)
        return _best(data.nbytes, data.sum), rate
    # torch's own CPU loops fall short of the hardware, which would flatter any share of them.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", f"{folder}/c.so"], check=True
        )
        probes = ctypes.CDLL(f"{folder}/c.so")
    probes.bytes_per_second.restype = probes.flops.restype = ctypes.c_double
    data = np.ones(2**28, np.float32)  # NumPy asks for huge pages, as tpinfer does
    aligned = ctypes.c_void_p(data.ctypes.data + -data.ctypes.data % 64)
    bandwidth = max(probes.bytes_per_second(aligned, ctypes.c_long(data.nbytes - 4096)) for _ in range(10))
    return bandwidth, max(rate, *(probes.flops(ctypes.c_long(10**7)) for _ in range(10)))


def work_for_one_token(model, context):
    """The bytes that a decode step must read, and the operations of one prompt token. `model` needs no weights."""
    text, head = model.config.get_text_config(), model.get_output_embeddings().weight
    active = sum(
        parameter.numel() * (text.num_experts_per_tok / len(parameter) if parameter.ndim == 3 else 1)
        for parameter in model.get_decoder().layers.parameters()
    )
    dim = text.num_hidden_layers * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    cached = 2 * context * text.num_key_value_heads * dim
    return (
        active + head.numel() + cached
    ) * head.element_size(), 2 * active + 2 * context * text.num_attention_heads * dim
