"""Expands packed weights to floats, once for a long chunk, so that its products need not do it for every tile."""

import triton
import triton.language as tl

from tpinfer.kernels.on_gpu.matmul import FP8, INT4, PLAIN, from_fp8


@triton.jit(do_not_specialize=["first_row"])
def unpack(  # type: ignore[no-untyped-def]
    w, scales, zeros, column_groups, experts, out, first_row, count, N, K, groups, phase, part_rows,
    FORMAT: tl.constexpr, ROW_BLOCK: tl.constexpr, GROUP: tl.constexpr, IN_WORDS: tl.constexpr,
    BR: tl.constexpr, BW: tl.constexpr,
):  # fmt: skip
    """Write `count` rows from `first_row`, or those of the listed `experts`, which have N rows each.

    A tile is [BR rows, BW runs, 8 columns]. IN_WORDS: a run's columns share a scale, which is then loaded once.
    """
    places = (tl.program_id(0) * BR + tl.arange(0, BR))[:, None, None]
    runs = (tl.program_id(1) * BW + tl.arange(0, BW))[None, :, None]
    lanes = tl.arange(0, 8)[None, None, :]
    ks = runs * 8 + lanes
    has_run = (places < count) & (runs * 8 < K)
    mask = (places < count) & (ks < K)
    if experts is None:
        rows = (first_row + places).to(tl.int64)
    else:
        rows = tl.load(experts + places // N, mask=places < count, other=0) * N + places % N

    if FORMAT == INT4:
        values = (tl.load(w + rows * (K // 8) + runs, mask=has_run, other=0) << (28 - 4 * lanes)) >> 28
    else:
        values = tl.load(w + rows * K + ks, mask=mask, other=0)
    if FORMAT == FP8:
        values = from_fp8(values)

    if FORMAT != PLAIN:
        if IN_WORDS:
            group, has_scale = (runs * 8 + phase) // GROUP, has_run
        elif column_groups is None:
            group, has_scale = (ks + phase) // GROUP, mask
        else:
            group, has_scale = tl.load(column_groups + rows // part_rows * K + ks, mask=mask, other=0), mask
        at = rows // ROW_BLOCK * groups + group
        values = values.to(tl.float32)
        if zeros is not None:
            values = values - tl.load(zeros + at, mask=has_scale, other=0).to(tl.float32)
        values = values * tl.load(scales + at, mask=has_scale, other=0.0)
    tl.store(out + places.to(tl.int64) * K + ks, values.to(out.dtype.element_ty), mask=mask)
