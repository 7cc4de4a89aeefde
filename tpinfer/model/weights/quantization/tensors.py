"""The tensors that stand for one quantised matrix: finding them, checking them, and reading slices of them."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from tpinfer.errors import InputError
from tpinfer.model.weights.quantization.scheme import Quantization, Scheme
from tpinfer.model.weights.slices import SliceReader
from tpinfer.model.weights.stored import Fragment, StoredTensor

#: Where in a word AWQ puts each of eight neighbours.
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
#: By bits, a word with 1 in each value.
ONES = {4: 0x11111111, 8: 0x01010101}
#: The last names of tensors for quantised activations and caches, and of a matrix's shape, which the config gives.
UNNEEDED = re.compile(r"((.*_)?(input|activation)|output|q|k|v|kv|prob)_(scale|zero_point)|(weight|.*_proj)_shape")
#: Rows of AWQ that are unpacked at once.
AWQ_ROWS = 256


def gather(stored: dict[str, StoredTensor], quantization: Quantization) -> dict[str, Fragment]:
    """Each packed weight with its companions, under the name that it would have in floats, and all the rest."""
    left = {key: tensor for key, tensor in stored.items() if not UNNEEDED.fullmatch(key.rpartition(".")[2])}
    fragments = {}

    def take(*keys: str, is_needed: bool = True) -> StoredTensor | None:
        found = next((left.pop(key) for key in keys if key in left), None)
        if is_needed and found is None:
            raise InputError(f"The checkpoint does not match its config: it lacks tensor {keys[0]}.")
        return found

    for key, tensor in stored.items():
        module, _, leaf = key.rpartition(".")
        is_bytes = tensor.dtype in ("F8_E4M3", "I8") and not leaf.endswith(("_zero_point", "_scale"))
        if leaf != "qweight" and not leaf.endswith("_packed") and not is_bytes:
            continue
        scheme = quantization.scheme(module)
        name = f"{module}.weight" if leaf == "qweight" else key.removesuffix("_packed")
        if is_bytes != (scheme.storage == "bytes") or (
            is_bytes and (tensor.dtype == "I8") != (scheme.format == "int8")
        ):
            raise InputError(f"Tensor {key} is stored as {tensor.dtype}, which the config does not explain.")
        if leaf == "qweight":
            tensors = [take(f"{module}.{suffix}") for suffix in ("qweight", "scales", "qzeros")]
            values, scales, zeros = (tensor and tensor.flipped() for tensor in tensors)
            column_groups = take(f"{module}.g_idx", is_needed=scheme.is_reordered)
        else:
            values = take(key)
            scales = take(f"{name}_scale_inv", f"{name}_scale")
            zeros = take(f"{name}_zero_point", is_needed=scheme.has_zeros)
            column_groups = take(f"{name}_g_idx", is_needed=scheme.is_reordered)
        assert values
        fragments[name] = Fragment(values, scheme=scheme, scales=scales, zeros=zeros, column_groups=column_groups)
    return fragments | {key: Fragment(tensor) for key, tensor in left.items()}


def checked(fragment: Fragment, scheme: Scheme) -> Fragment:
    """With one scale for a whole matrix given the shape of a grid."""
    *lead, rows, columns = fragment.shape
    grid = (*lead, *scheme.scale_grid(rows, columns))
    words = math.ceil(rows / scheme.per_word)
    matrices = {"bytes": (rows, columns), "awq": (words, columns)}
    fragment.values.require_shape((*lead, *matrices.get(scheme.storage, (rows, columns // scheme.per_word))))
    assert fragment.scales
    if not scheme.block_rows and math.prod(fragment.scales.shape) == math.prod(grid):
        return replace(fragment, scales=replace(fragment.scales, shape=grid, transposed=False))
    fragment.scales.require_shape(grid)
    if fragment.zeros:
        fragment.zeros.require_shape(grid if scheme.storage == "bytes" else (*lead, words, grid[-1]))
    if fragment.column_groups:
        fragment.column_groups.require_shape((columns,))
    return fragment


def copy_values(
    target: Tensor, fragment: Fragment, scheme: Scheme, index: tuple[slice, ...], reader: SliceReader
) -> None:
    """`target[...] = piece[index]`, for a contiguous `target` that is packed as the kernels take it."""
    if scheme.storage == "bytes":
        reader.copy(target, fragment.values, index)
        return
    *lead, rows, columns = index
    words = target.view(torch.int32)
    if scheme.storage == "awq":
        for start in range(rows.start, rows.stop, AWQ_ROWS):
            some = range(start, min(start + AWQ_ROWS, rows.stop))
            stored = reader.view(fragment.values, (slice(some.start // 8, math.ceil(some.stop / 8)), columns))
            levels = _unpack_rows(stored.to(target.device), scheme)[some.start % 8 :][: len(some)]
            words[some.start - rows.start : some.stop - rows.start] = _pack_columns(levels)
    else:
        word_columns = slice(columns.start // scheme.per_word, columns.stop // scheme.per_word)
        reader.copy(words, fragment.values, (*lead, rows, word_columns))
    words ^= _as_int32(ONES[scheme.bits] << scheme.bits - 1)  # from an offset to two's complement


def read_scales(fragment: Fragment, reader: SliceReader) -> Tensor:
    assert fragment.scales
    return reader.view(fragment.scales).reshape(fragment.scales.shape)


def read_zeros(fragment: Fragment, scheme: Scheme, reader: SliceReader) -> Tensor:
    """Signed, as the values are held, and in the shape of the scales."""
    assert fragment.zeros
    stored = reader.view(fragment.zeros)
    if scheme.storage == "bytes":
        return stored
    if scheme.storage == "gptq":  # it stores each one less than it is
        stored = stored + ONES[scheme.bits]
    return _unpack_rows(stored, scheme)[..., : fragment.shape[-2], :] - 2 ** (scheme.bits - 1)


def require_as_declared(fragment: Fragment, scheme: Scheme, reader: SliceReader) -> None:
    """Tools also write the tensors that their settings make needless, and those must then hold nothing."""
    if fragment.zeros and not scheme.has_zeros:
        zeros = read_zeros(fragment, scheme, reader)
        # Writers of symmetric GPTQ disagree on whether to subtract the one, and all mean the middle value.
        allowed = {"gptq": (0, 1), "gptq_v2": (0, -1)}.get(scheme.storage, (0,))
        if not any(bool((zeros == value).all()) for value in allowed):
            raise InputError(
                f"Tensor {fragment.zeros.key} holds asymmetric zero points, and the config says symmetric."
            )
    if fragment.column_groups:
        groups = reader.view(fragment.column_groups)
        _, count = scheme.scale_grid(*fragment.shape)
        in_order = torch.arange(len(groups)) // (scheme.group or len(groups))
        if not scheme.is_reordered and not bool((groups == in_order).all()):
            raise InputError(f"Tensor {fragment.column_groups.key} reorders columns, and the config has no desc_act.")
        if int(groups.min()) < 0 or int(groups.max()) >= count:
            raise InputError(f"Tensor {fragment.column_groups.key} names a group that has no scale.")


def _unpack_rows(words: Tensor, scheme: Scheme) -> Tensor:
    """[..., words, columns] to unsigned [..., rows, columns]."""
    places = AWQ_PLACES if scheme.storage == "awq" else range(scheme.per_word)
    shifts = torch.tensor([place * scheme.bits for place in places], dtype=torch.int32, device=words.device)
    return (words[..., None, :] >> shifts[:, None] & 2**scheme.bits - 1).flatten(-3, -2)


def _pack_columns(nibbles: Tensor) -> Tensor:
    pairs = nibbles.to(torch.uint8, memory_format=torch.contiguous_format)
    return (pairs[:, 0::2] | pairs[:, 1::2] << 4).view(torch.int32)


def _as_int32(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word
