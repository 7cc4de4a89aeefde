"""The GPU kernels. Their grids depend on shapes alone, so they need no synchronisation and a graph can hold them."""

import triton
import triton.language as tl

PLAIN, FP8, INT4, INT8 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)

#: How `grouped_matmul` finds a program's rows.
DENSE = tl.constexpr(0)  # consecutive rows, and one matrix
PAIRS = tl.constexpr(1)  # one (token, expert) pair: few tokens rarely share an expert, so sorting would be wasted
SORTED = tl.constexpr(2)  # a block of the pairs that chose one expert


@triton.jit
def from_fp8(byte):  # type: ignore[no-untyped-def]
    """Ampere has no FP8 type. An E4M3 byte, shifted, is the float16 of 1/256 of its value."""
    wide = byte.to(tl.int32)
    bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def weight_tile(  # type: ignore[no-untyped-def]
    w, scales, zeros, column_groups, rows, ks, mask, K, groups, phase, part_rows,
    FORMAT: tl.constexpr, ROW_BLOCK: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[len(ks), len(rows)] of W transposed, expanded in registers. `rows` counts through all the experts."""
    if FORMAT == PLAIN:
        tile = tl.load(w + rows[None, :] * K + ks[:, None], mask=mask, other=0.0)
    else:
        if FORMAT == FP8:
            values = from_fp8(tl.load(w + rows[None, :] * K + ks[:, None], mask=mask, other=0))
        elif FORMAT == INT8:
            values = tl.load(w + rows[None, :] * K + ks[:, None], mask=mask, other=0).to(tl.float32)
        else:
            word = tl.load(w + rows[None, :] * (K // 8) + ks[:, None] // 8, mask=mask, other=0)
            values = ((word << (28 - ks[:, None] % 8 * 4)) >> 28).to(tl.float32)
        if column_groups is None:
            group = (ks[:, None] + phase) // GROUP
        else:
            group = tl.load(column_groups + rows[None, :] // part_rows * K + ks[:, None], mask=mask, other=0)
        at = rows[None, :] // ROW_BLOCK * groups + group
        if zeros is not None:
            values = values - tl.load(zeros + at, mask=mask, other=0).to(tl.float32)
        tile = (values * tl.load(scales + at, mask=mask, other=0.0)).to(DTYPE)
    return tile


@triton.jit
def grouped_matmul(  # type: ignore[no-untyped-def]
    x, w, scales, zeros, column_groups, y, ids, order, ends, routing_weights, count, N, K, groups, phase, part_rows,
    MODE: tl.constexpr, GATED: tl.constexpr, TOP_K: tl.constexpr, EXPERTS: tl.constexpr, LANES: tl.constexpr,
    FORMAT: tl.constexpr, ROW_BLOCK: tl.constexpr, GROUP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """y[p] = x[p // TOP_K] W[expert of p]^T for `count` pairs p.

    GATED: W holds N gate rows and then N up rows, and y is silu(gate) * up. Otherwise an expert's result is
    multiplied by routing_weights[p]. SORTED: `order` lists the pairs by expert, and expert e's end at ends[e].
    """
    block, lanes = tl.program_id(0), tl.arange(0, BM)
    if MODE == DENSE:
        expert = block * 0
        pairs = block * BM + lanes
        live = pairs < count
    elif MODE == PAIRS:
        expert = tl.load(ids + block)
        pairs = block + lanes * 0
        live = lanes == 0
    else:
        each = tl.arange(0, LANES)
        stops = tl.load(ends + each, mask=each < EXPERTS, other=count)
        starts = tl.load(ends + each - 1, mask=(each > 0) & (each <= EXPERTS), other=0)
        blocks = tl.where(each < EXPERTS, (stops - starts + BM - 1) // BM, 0)
        reached = tl.cumsum(blocks, 0)
        expert = tl.sum((reached <= block).to(tl.int32), 0)
        if expert >= EXPERTS:  # the grid allows for the worst routing
            return
        at = tl.sum(tl.where(each == expert, starts + (block - reached + blocks) * BM, 0), 0) + lanes
        live = at < tl.sum(tl.where(each == expert, stops, 0), 0)
        pairs = tl.load(order + at, mask=live, other=0)
    pairs = pairs.to(tl.int64)
    ns = tl.program_id(1) * BN + tl.arange(0, BN)
    rows = expert.to(tl.int64) * (N * 2 if GATED else N) + ns
    first, second = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        a = tl.load(x + (pairs // TOP_K * K)[:, None] + ks[None, :], mask=live[:, None] & (ks < K)[None, :], other=0.0)
        mask = (ks < K)[:, None] & (ns < N)[None, :]
        b = weight_tile(
            w, scales, zeros, column_groups, rows, ks, mask, K, groups, phase, part_rows,
            FORMAT, ROW_BLOCK, GROUP, x.dtype.element_ty,
        )  # fmt: skip
        first = tl.dot(a, b, first, input_precision="ieee")
        if GATED:
            b = weight_tile(
                w, scales, zeros, column_groups, rows + N, ks, mask, K, groups, phase, part_rows,
                FORMAT, ROW_BLOCK, GROUP, x.dtype.element_ty,
            )  # fmt: skip
            second = tl.dot(a, b, second, input_precision="ieee")
    if GATED:
        first = first / (1.0 + tl.exp(-first)) * second
    elif MODE != DENSE:
        first = first * tl.load(routing_weights + pairs, mask=live, other=0.0).to(tl.float32)[:, None]
    tl.store(
        y + (pairs * N)[:, None] + ns[None, :], first.to(y.dtype.element_ty), mask=live[:, None] & (ns < N)[None, :]
    )


@triton.jit
def cached_tile(pointers, mask, FORMAT: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = tl.load(pointers, mask=mask, other=0)
    if FORMAT == FP8:
        tile = from_fp8(tile).to(DTYPE)
    return tile


@triton.jit(do_not_specialize=["table_width"])
def attend_part(  # type: ignore[no-untyped-def]
    q, keys, values, page_tables, rows, lengths, outs, masses, slots, table_width, scale, PAGE: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    FORMAT: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    """One KV head's queries over one part of a sequence's context. Parts keep a GPU busy at a batch of one."""
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(2)
    page_table = page_tables + tl.load(rows + row) * table_width
    end = tl.load(lengths + row)
    first = end * 0
    if WINDOW > 0:
        first = tl.maximum(first, end - WINDOW)
    share = (end - first + parts * BS - 1) // (parts * BS) * BS
    first += part * share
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
    mass = tl.maximum(mass, 1e-30)  # a part may be empty
    tl.store(outs + (heads * parts + part)[:, None] * DIM + ds[None, :], out / mass[:, None], mask=own)
    tl.store(masses + heads * parts + part, top + tl.log(mass), mask=gs < GROUP)


@triton.jit
def merge_parts(  # type: ignore[no-untyped-def]
    outs, masses, y, log_sum_exp, DIM: tl.constexpr, PARTS: tl.constexpr, BD: tl.constexpr
):  # fmt: skip
    head, ds = tl.program_id(0), tl.arange(0, BD)
    parts = head * PARTS + tl.arange(0, PARTS)
    mass = tl.load(masses + parts)
    weights = tl.exp(mass - tl.max(mass, 0))
    each = tl.load(outs + parts[:, None] * DIM + ds[None, :], mask=(ds < DIM)[None, :], other=0.0)
    out = tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(y + head * DIM + ds, out.to(y.dtype.element_ty), mask=ds < DIM)
    if log_sum_exp is not None:
        tl.store(log_sum_exp + head, tl.max(mass, 0) + tl.log(tl.sum(weights, 0)))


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
