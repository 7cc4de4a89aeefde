"""A decode step's attention over the paged cache."""

import triton
import triton.language as tl

from tpinfer.kernels.on_gpu.matmul import FP8, from_fp8


@triton.jit
def cached_tile(pointers, mask, FORMAT: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = tl.load(pointers, mask=mask, other=0)
    if FORMAT == FP8:
        tile = from_fp8(tile).to(DTYPE)
    return tile


@triton.jit
def divide(lengths, batch, shares, WINDOW: tl.constexpr, BS: tl.constexpr, BB: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the tokens in a share, which is whole blocks of BS, and the number of parts that each sequence has."""
    sequences = tl.arange(0, BB)
    seen = tl.load(lengths + sequences, mask=sequences < batch, other=0).to(tl.int32)
    if WINDOW > 0:
        seen = tl.minimum(seen, WINDOW)
    share = tl.maximum((tl.sum((seen + BS - 1) // BS, 0) + shares - 1) // shares, 1) * BS
    return share, (seen + share - 1) // share


@triton.jit(do_not_specialize=["table_width", "batch", "shares"])
def attend_part(  # type: ignore[no-untyped-def]
    q, keys, values, page_tables, rows, lengths, outs, masses, slots, table_width, scale, batch, shares,
    PAGE: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    FORMAT: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr, BB: tl.constexpr,
):  # fmt: skip
    """One KV head's queries over one part of a sequence's context. A long sequence has more parts than a short one."""
    part, head = tl.program_id(0), tl.program_id(1)
    share, parts = divide(lengths, batch, shares, WINDOW, BS, BB)
    is_before = tl.cumsum(parts, 0) <= part
    row = tl.sum(is_before.to(tl.int32), 0)
    if row >= batch:  # the grid allows for the most parts
        return
    page_table = page_tables + tl.load(rows + row) * table_width
    end = tl.load(lengths + row).to(tl.int32)
    first = (part - tl.sum(tl.where(is_before, parts, 0), 0)) * share
    if WINDOW > 0:
        first += tl.maximum(end - WINDOW, 0)
    end = tl.minimum(end, first + share)

    gs, ds = tl.arange(0, BG), tl.arange(0, BD)
    heads = (row * tl.num_programs(1) + head) * GROUP + gs
    own = (gs < GROUP)[:, None] & (ds < DIM)[None, :]
    queries = tl.load(q + heads[:, None] * DIM + ds[None, :], mask=own, other=0.0)
    top, mass = tl.full((BG,), -1e30, tl.float32), tl.zeros((BG,), tl.float32)
    out = tl.zeros((BG, BD), tl.float32)
    for start in range(first, end, BS):
        ss = start + tl.arange(0, BS)
        pages = tl.load(page_table + ss // PAGE, mask=ss < end, other=0).to(tl.int64)
        at = (head.to(tl.int64) * slots + pages * PAGE + ss % PAGE)[:, None] * DIM + ds[None, :]
        mask = (ss < end)[:, None] & (ds < DIM)[None, :]
        k = cached_tile(keys + at, mask, FORMAT, q.dtype.element_ty)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2.0 / (1.0 + tl.exp(-2.0 / SOFTCAP * scores)) - 1.0)
        scores = tl.where((ss < end)[None, :], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        v = cached_tile(values + at, mask, FORMAT, q.dtype.element_ty)
        out = out * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, mass = higher, mass * fade + tl.sum(weights, 1)
    places = (part * tl.num_programs(1) + head) * GROUP + gs
    tl.store(outs + places[:, None] * DIM + ds[None, :], out / mass[:, None], mask=own)
    tl.store(masses + places, top + tl.log(mass), mask=gs < GROUP)


@triton.jit(do_not_specialize=["shares"])
def merge_parts(  # type: ignore[no-untyped-def]
    outs, masses, lengths, y, log_sum_exp, shares,
    WINDOW: tl.constexpr, BS: tl.constexpr, BB: tl.constexpr, DIM: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Weigh one head's parts by their log-sum-exp. A sequence with no tokens has no parts, and gives zeros."""
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    ds = tl.program_id(2) * BD + tl.arange(0, BD)
    _, parts = divide(lengths, tl.num_programs(0), shares, WINDOW, BS, BB)
    first = tl.sum(tl.where(tl.arange(0, BB) < row, parts, 0), 0)
    end = tl.sum(tl.where(tl.arange(0, BB) <= row, parts, 0), 0)
    top, total, out = tl.full((), -1e30, tl.float32), tl.full((), 1e-30, tl.float32), tl.zeros((BD,), tl.float32)
    for start in range(first, end, BP):
        ps = start + tl.arange(0, BP)
        mass = tl.load(masses + ps * heads + head, mask=ps < end, other=-1e30)
        mask = (ps < end)[:, None] & (ds < DIM)[None, :]
        each = tl.load(outs + (ps * heads + head)[:, None] * DIM + ds[None, :], mask=mask, other=0.0)
        higher = tl.maximum(top, tl.max(mass, 0))
        weights, fade = tl.exp(mass - higher), tl.exp(top - higher)
        out = out * fade + tl.sum(each * weights[:, None], 0)
        top, total = higher, total * fade + tl.sum(weights, 0)
    tl.store(y + (row * heads + head) * DIM + ds, (out / total).to(y.dtype.element_ty), mask=ds < DIM)
    if log_sum_exp is not None:
        tl.store(log_sum_exp + row * heads + head, top + tl.log(total), mask=tl.program_id(2) == 0)


@triton.jit
def finished_head(  # type: ignore[no-untyped-def]
    x, gain, eps, cos, sin, token, ds, DIM: tl.constexpr, HALF: tl.constexpr
):  # fmt: skip
    """After any norm and any rotation, which mixes each of the first 2 * HALF features with the one HALF away."""
    is_rotated, partners = ds < 2 * HALF, tl.where(ds < HALF, ds + HALF, ds - HALF)
    own = tl.load(x + ds, mask=ds < DIM, other=0.0).to(tl.float32)
    partner = tl.load(x + partners, mask=is_rotated, other=0.0).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 0) / DIM + eps)
        own = own * shrink * tl.load(gain + ds, mask=ds < DIM, other=0.0)
        partner = partner * shrink * tl.load(gain + partners, mask=is_rotated, other=0.0)
    if cos is not None:
        at = token * 2 * HALF + ds
        own = own * tl.load(cos + at, mask=is_rotated, other=1.0).to(tl.float32)
        own += tl.where(ds < HALF, -partner, partner) * tl.load(sin + at, mask=is_rotated, other=0.0).to(tl.float32)
    return own


@triton.jit
def store_heads(  # type: ignore[no-untyped-def]
    q, k, v, q_token, q_head, k_token, k_head, v_token, v_head,  # strides
    q_gain, q_eps, k_gain, k_eps, cos, sin,
    out, keys, values, slots, num_slots, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """One head of one token. The heads of q come first, and then those of k and v."""
    token, head, ds = tl.program_id(0), tl.program_id(1), tl.arange(0, BD)
    if head < HEADS:
        query = finished_head(q + token * q_token + head * q_head, q_gain, q_eps, cos, sin, token, ds, DIM, HALF)
        tl.store(out + (token * HEADS + head) * DIM + ds, query.to(out.dtype.element_ty), mask=ds < DIM)
    else:
        head -= HEADS
        at = (head.to(tl.int64) * num_slots + tl.load(slots + token)) * DIM + ds
        key = finished_head(k + token * k_token + head * k_head, k_gain, k_eps, cos, sin, token, ds, DIM, HALF)
        tl.store(keys + at, key.to(keys.dtype.element_ty), mask=ds < DIM)
        tl.store(values + at, tl.load(v + token * v_token + head * v_head + ds, mask=ds < DIM), mask=ds < DIM)


@triton.jit
def rotate(  # type: ignore[no-untyped-def]
    q, k, cos, sin, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr
):  # fmt: skip
    """One head of one token, in place. The heads of q come first, and then those of k."""
    token, head, ds = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BH)
    if head < HEADS:
        x = q + (token * HEADS + head) * DIM + ds
    else:
        x = k + (token * (tl.num_programs(1) - HEADS) + head - HEADS) * DIM + ds
    mask, at = ds < HALF, token * 2 * HALF + ds
    a, b = tl.load(x, mask=mask).to(tl.float32), tl.load(x + HALF, mask=mask).to(tl.float32)
    first = a * tl.load(cos + at, mask=mask) - b * tl.load(sin + at, mask=mask)
    second = b * tl.load(cos + at + HALF, mask=mask) + a * tl.load(sin + at + HALF, mask=mask)
    tl.store(x, first.to(q.dtype.element_ty), mask=mask)
    tl.store(x + HALF, second.to(q.dtype.element_ty), mask=mask)
