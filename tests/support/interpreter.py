"""Triton's interpreter, for a process that has TRITON_INTERPRET=1."""

import importlib
import sys

import numpy as np
import torch


def interpreted_kernels():
    # The process that ranks are forked from has imported Triton already, set up for compiling.
    for name in [name for name in sys.modules if name.startswith("triton") and not name.startswith("triton._C")]:
        del sys.modules[name]
    interpreter = importlib.import_module("triton.runtime.interpreter")
    gpu = importlib.import_module("tpinfer.kernels.gpu")
    gpu.PROGRAMS = 4  # the interpreter runs programs one at a time
    builder, language = interpreter.InterpreterBuilder, interpreter.tl
    multiply = builder.create_dot

    def widened(handle):
        """The interpreter holds bfloat16 as uint16, and would multiply those integers."""
        if handle.dtype != language.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), language.float32)

    builder.create_dot = lambda self, a, b, *rest: multiply(self, widened(a), widened(b), *rest)
    cast = builder.cast_impl

    def rounded(self, source, target):
        """It also truncates to bfloat16, where a GPU rounds to nearest."""
        if source.dtype.scalar != language.float32 or target.scalar != language.bfloat16:
            return cast(self, source, target)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), target.scalar)

    builder.cast_impl = rounded
    return gpu.TritonKernels()
