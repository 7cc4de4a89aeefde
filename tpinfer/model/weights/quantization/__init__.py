"""Quantised checkpoints. `methods.py` reads a config, and `tensors.py` what is on disk. Kernels know neither."""

from collections.abc import Callable, Mapping
from typing import Any

from tpinfer.errors import InputError
from tpinfer.model.weights.quantization import methods
from tpinfer.model.weights.quantization.scheme import Quantization, Scheme, refuse

METHODS: dict[str, Callable[[Mapping[str, Any]], Quantization]] = {
    "fp8": methods.Fp8,
    "awq": methods.Awq,
    "gptq": methods.Gptq,
    "auto-round": methods.AutoRound,
    "compressed-tensors": methods.CompressedTensors,
}
#: For --quantization fp8. A scale goes by the whole matrix's columns, so that no rank count changes a value.
PACKED_AT_LOAD = Scheme("fp8", "bytes", block_rows=1, group=128)


def read_quantization(settings: Mapping[str, Any] | None, asked: str | None = None) -> Quantization | None:
    """`asked` is --quantization, which for a checkpoint that is already quantised may only name its method."""
    if not settings:
        if asked not in (None, "fp8"):
            raise InputError(f"--quantization {asked} was given for a checkpoint in floats, which takes only fp8.")
        return None
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
    if method not in METHODS:
        refuse(method)
    if asked not in (None, method):
        raise InputError(f"--quantization {asked} was given, and this checkpoint is already quantised with {method}.")
    return METHODS[method](settings)
