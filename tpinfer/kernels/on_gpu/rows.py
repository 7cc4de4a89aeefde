"""Small operations on each token's row, each of which is several in torch."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, update, scale, total, gain, eps, y, WIDTH: tl.constexpr, BW: tl.constexpr):  # type: ignore[no-untyped-def]
    """With an update, the norm is that of x + scale * update, which is also written to `total`."""
    columns = tl.arange(0, BW)
    at, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, mask=mask, other=0.0).to(tl.float32)
    if update is not None:
        rounded = (row + scale * tl.load(update + at, mask=mask, other=0.0).to(tl.float32)).to(y.dtype.element_ty)
        tl.store(total + at, rounded, mask=mask)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(gain + columns, mask=mask, other=0.0)
    tl.store(y + at, row.to(y.dtype.element_ty), mask=mask)


@triton.jit
def silu_and_multiply(x, y, width, BW: tl.constexpr):  # type: ignore[no-untyped-def]
    start, columns = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * BW + tl.arange(0, BW)
    gate = tl.load(x + 2 * start + columns, mask=columns < width).to(tl.float32)
    up = tl.load(x + 2 * start + width + columns, mask=columns < width).to(tl.float32)
    tl.store(y + start + columns, (gate / (1.0 + tl.exp(-gate)) * up).to(y.dtype.element_ty), mask=columns < width)


@triton.jit
def route(  # type: ignore[no-untyped-def]
    logits, weights, ids, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SUMS_TO_ONE: tl.constexpr,
    BE: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    token, experts, places = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    scores = tl.load(logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=-1e30).to(tl.float32)
    top = tl.max(scores, 0)
    mass = tl.sum(tl.exp(scores - top), 0)
    chosen, chosen_ids = tl.zeros((BK,), tl.float32), tl.zeros((BK,), tl.int32)
    for place in range(TOP_K):
        best = tl.max(scores, 0)
        expert = tl.min(tl.where(scores == best, experts, EXPERTS - 1), 0)  # an expert that exists, even after NaN
        chosen = tl.where(places == place, tl.exp(best - top), chosen)
        chosen_ids = tl.where(places == place, expert, chosen_ids)
        scores = tl.where(experts == expert, -1e30, scores)
    chosen /= tl.sum(chosen, 0) if SUMS_TO_ONE else mass
    tl.store(weights + token * TOP_K + places, chosen.to(weights.dtype.element_ty), mask=places < TOP_K)
    tl.store(ids + token * TOP_K + places, chosen_ids.to(tl.int64), mask=places < TOP_K)
