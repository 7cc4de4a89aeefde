"""How one quantised matrix lies on disk, whichever tool wrote it, and how a rank holds a slice of it."""

import math
from dataclasses import dataclass
from typing import Literal, NoReturn

from tpinfer.errors import InputError
from tpinfer.kernels.weights import FOUR_BIT_FORMATS, INT4_PER_WORD, Format, Packing
from tpinfer.model.partition import ALIGNMENT

#: "bytes" has one value in each and "nibbles" two, as a rank holds them. The others have unsigned values in 32-bit
#: words: "words" along each row; "gptq" and "gptq_v2" likewise but transposed; and "awq" along each column, shuffled.
Storage = Literal["bytes", "nibbles", "words", "gptq", "gptq_v2", "awq"]


@dataclass(frozen=True)
class Scheme:
    format: Format
    storage: Storage
    #: A scale covers this many rows and columns. 0 is all of them.
    block_rows: int
    group: int
    has_zeros: bool = False
    #: Each column names its group, as with GPTQ's desc_act.
    is_reordered: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.format in FOUR_BIT_FORMATS else 8

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / (self.block_rows or rows)), math.ceil(columns / (self.group or columns))

    def packing(self, rows: tuple[range, ...], columns: range, all_columns: int) -> tuple[Packing, range]:
        """How a slice of a matrix is held, and which groups of columns it touches."""
        group = self.group or all_columns
        if columns.start % INT4_PER_WORD or (self.storage != "bytes" and len(columns) % self.per_word):
            raise InputError(f"A quantised matrix cannot be cut at column {columns.start}; use another rank count.")
        # Scales are repeated down to a block of rows that every cut respects.
        row_block = math.gcd(self.block_rows, ALIGNMENT, *(edge for span in rows for edge in (span.start, span.stop)))
        if self.is_reordered:
            return Packing(self.format, row_block, group), range(math.ceil(all_columns / group))
        groups = range(columns.start // group, math.ceil(columns.stop / group)) if columns else range(0)
        return Packing(self.format, row_block, group, columns.start % group), groups


NVFP4 = Scheme("fp4", "nibbles", block_rows=1, group=16)
MXFP4 = Scheme("fp4", "nibbles", block_rows=1, group=32)


class Quantization:
    """A checkpoint's `quantization_config`. Names are those of modules, with experts one by one."""

    def scheme(self, name: str) -> Scheme:
        """Of a module that is packed."""
        raise NotImplementedError

    def packs(self, name: str, is_in_decoder: bool) -> bool:
        """According to the config, for planning before the checkpoint is at hand."""
        raise NotImplementedError

    #: What tpinfer does otherwise than the config says.
    remark: str | None = None


def integer_scheme(method: str, storage: Storage, bits: object, group: int | None, **traits: bool) -> Scheme:
    if bits not in (4, 8) or (storage, bits) in (("awq", 8), ("bytes", 4)):
        refuse(f"{method} at {bits} bits")
    group = max(0, group or 0)
    if group % INT4_PER_WORD:
        refuse(f"{method} in groups of {group}, which is no multiple of {INT4_PER_WORD}")
    return Scheme("int4" if bits == 4 else "int8", storage, 1, group, **traits)


def refuse(what: str) -> NoReturn:
    raise InputError(
        f"This checkpoint is quantised with {what}. "
        "tpinfer reads FP8 (E4M3), NVFP4, MXFP4, and integers of 4 or 8 bits from AWQ, GPTQ, AutoRound and "
        "compressed-tensors."
    )
