"""Which quantised checkpoints are understood, and which of a model's weights they pack."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from tpinfer.errors import InputError
from tpinfer.kernels.weights import INT4_PER_WORD, Format, Packing
from tpinfer.model.partition import ALIGNMENT, Block


@dataclass(frozen=True)
class Quantization:
    format: Format
    #: A scale covers this many rows and columns on disk. A `group` of 0 is the whole row.
    block_rows: int
    group: int
    #: Patterns for the modules that stay in floats.
    skipped: tuple[str, ...]

    def packing(self, rows: tuple[range, ...], columns: range, all_columns: int) -> tuple[Packing, range]:
        """How a slice of a matrix is held, and which groups of columns it touches."""
        group = self.group or all_columns
        if columns.start % INT4_PER_WORD or (self.format == "int4" and len(columns) % INT4_PER_WORD):
            raise InputError(f"A quantised matrix cannot be cut at column {columns.start}; use another rank count.")
        # Scales are repeated down to a block of rows that every cut respects.
        row_block = math.gcd(self.block_rows, ALIGNMENT, *(edge for span in rows for edge in (span.start, span.stop)))
        groups = range(columns.start // group, -(-columns.stop // group)) if columns else range(0)
        return Packing(self.format, row_block, group, columns.start % group), groups

    def declared(self, model: Any, blocks: list[Block]) -> set[str]:
        """The packed parameters according to the config, for planning before the checkpoint is at hand."""
        decoder = set(model.get_decoder().modules())
        names = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if module in decoder and type(module) is nn.Linear
        }
        names.update(own.parameter for block in blocks if block.kind == "experts" for own in block.shardings)
        return {name for name in names if not any(re.search(pattern, name) for pattern in self.skipped)}


def read_quantization(settings: Mapping[str, Any] | None) -> Quantization | None:
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed method")
    listed = [*(settings.get("modules_to_not_convert") or []), *(settings.get("ignored_layers") or [])]
    skipped = [rf"(^|\.){re.escape(name)}(\.|$)" for name in listed]
    if method == "fp8":
        block = settings.get("weight_block_size")
        if not block or block[1] % INT4_PER_WORD:
            _refuse("fp8 without block scales")
        if settings.get("activation_scheme", "dynamic") != "dynamic" or settings.get("fmt", "e4m3") != "e4m3":
            _refuse("fp8 with static activation scales or E5M2 values")
        return Quantization("fp8", block[0], block[1], tuple(skipped))
    if method == "gptq":
        if settings.get("bits") != 4:
            _refuse(f"gptq at {settings.get('bits')} bits")
        if settings.get("desc_act") or not settings.get("sym", True):
            _refuse("gptq with desc_act or asymmetric zero points")
        if (layout := settings.get("checkpoint_format", "gptq")) not in ("gptq", "gptq_v2"):
            _refuse(f"gptq in the {layout} layout")
        skipped += [pattern[2:] for pattern in settings.get("dynamic") or {} if pattern.startswith("-:")]
        return Quantization("int4", 1, max(0, settings.get("group_size", 128)), tuple(skipped))
    _refuse(method)


def _refuse(what: str) -> NoReturn:
    raise InputError(f"This checkpoint is quantised with {what}. tpinfer reads block FP8 and symmetric GPTQ Int4.")
