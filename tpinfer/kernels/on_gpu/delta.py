"""Linear attention's gated delta rule. A program keeps some columns of one head's state in registers."""

import triton
import triton.language as tl

#: Of a token and its drafts.
LONGEST_RUN = tl.constexpr(16)


@triton.jit
def advance(  # type: ignore[no-untyped-def]
    state, q, k, v, decay, beta, out, token, head, ks, ds, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Write one token's output, and return the state after it."""
    place, shared = token * HEADS + head, (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + ks
    query = tl.load(q + shared, mask=ks < KEY_DIM, other=0.0).to(tl.float32)
    key = tl.load(k + shared, mask=ks < KEY_DIM, other=0.0).to(tl.float32)
    value = tl.load(v + place * DIM + ds, mask=ds < DIM, other=0.0).to(tl.float32)
    query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * scale
    key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
    state *= tl.exp(tl.load(decay + place))
    state += key[:, None] * ((value - tl.sum(key[:, None] * state, 0)) * tl.load(beta + place))[None, :]
    tl.store(out + place * DIM + ds, tl.sum(query[:, None] * state, 0).to(out.dtype.element_ty), mask=ds < DIM)
    return state


@triton.jit(do_not_specialize=["tokens"])
def delta_step(  # type: ignore[no-untyped-def]
    q, k, v, decay, beta, states, rows, depths, out, tokens, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """One sequence's token, and then its drafts. A program that starts at a draft has nothing to do."""
    first, head, offsets = tl.program_id(0), tl.program_id(1), tl.arange(0, LONGEST_RUN)
    ks, ds = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    cells, has_cell = (head * KEY_DIM + ks[:, None]) * DIM + ds[None, :], (ks < KEY_DIM)[:, None] & (ds < DIM)[None, :]
    own_depths = tl.load(depths + first + offsets, mask=first + offsets < tokens, other=-1)
    count = tl.sum((own_depths == offsets).to(tl.int32), 0)
    state = tl.load(states + tl.load(rows + first) * (HEADS * KEY_DIM * DIM) + cells, mask=has_cell, other=0.0)
    for token in range(first, first + count):
        state = advance(state, q, k, v, decay, beta, out, token, head, ks, ds, scale, KEY_HEADS, HEADS, KEY_DIM, DIM)
        tl.store(states + tl.load(rows + token) * (HEADS * KEY_DIM * DIM) + cells, state, mask=has_cell)


@triton.jit(do_not_specialize=["tokens"])
def delta_tokens(  # type: ignore[no-untyped-def]
    q, k, v, decay, beta, state_of, out, tokens, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """One sequence's tokens, one at a time. Without tensor cores, a chunk's products would not fit in registers."""
    head, ks, ds = tl.program_id(0), tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    cells, has_cell = (head * KEY_DIM + ks[:, None]) * DIM + ds[None, :], (ks < KEY_DIM)[:, None] & (ds < DIM)[None, :]
    state = tl.load(state_of + cells, mask=has_cell, other=0.0)
    for token in range(tokens):
        state = advance(state, q, k, v, decay, beta, out, token, head, ks, ds, scale, KEY_HEADS, HEADS, KEY_DIM, DIM)
    tl.store(state_of + cells, state, mask=has_cell)


@triton.jit
def unit_rows(pointers, mask):  # type: ignore[no-untyped-def]
    rows = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def delta_chunks(  # type: ignore[no-untyped-def]
    q, k, v, decay, beta, state_of, out, tokens, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One sequence's tokens, a chunk at a time as in `Kernels.delta_rule`. Products have float16's precision."""
    head, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    ks, ds = tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    cells, has_cell = (head * KEY_DIM + ks[:, None]) * DIM + ds[None, :], (ks < KEY_DIM)[:, None] & (ds < DIM)[None, :]
    state = tl.load(state_of + cells, mask=has_cell, other=0.0)
    later, earlier = lanes[:, None], lanes[None, :]
    for start in range(0, tokens, CHUNK):
        live, own = start + lanes < tokens, (start + lanes) * HEADS + head
        shared = ((start + later) * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + ks[None, :]
        has_key, has_value = live[:, None] & (ks < KEY_DIM)[None, :], live[:, None] & (ds < DIM)[None, :]
        queries, keys = unit_rows(q + shared, has_key) * scale, unit_rows(k + shared, has_key)
        values = tl.load(v + own[:, None] * DIM + ds[None, :], mask=has_value, other=0.0).to(tl.float32)
        decays, betas = tl.load(decay + own, mask=live, other=0.0), tl.load(beta + own, mask=live, other=0.0)
        faded, whole_fade = tl.cumsum(decays, 0), tl.sum(decays, 0)
        between = tl.where(later >= earlier, tl.exp(faded[:, None] - faded[None, :]), 0.0)
        overlap = tl.dot(keys, tl.trans(keys), input_precision="tf32") * between * betas[:, None]
        written = betas[:, None] * (values - tl.exp(faded)[:, None] * tl.dot(keys, state, input_precision="tf32"))
        for done in range(CHUNK - 1):  # forward substitution
            column = tl.sum(tl.where((earlier == done) & (later > done), overlap, 0.0), 1)
            written -= column[:, None] * tl.sum(tl.where(later == done, written, 0.0), 0)[None, :]
        within = tl.dot(queries, tl.trans(keys), input_precision="tf32") * between
        outputs = tl.exp(faded)[:, None] * tl.dot(queries, state, input_precision="tf32")
        outputs += tl.dot(within, written, input_precision="tf32")
        tl.store(out + own[:, None] * DIM + ds[None, :], outputs.to(out.dtype.element_ty), mask=has_value)
        lasting = keys * tl.exp(whole_fade - faded)[:, None]
        state = state * tl.exp(whole_fade) + tl.dot(tl.trans(lasting), written, input_precision="tf32")
    tl.store(state_of + cells, state, mask=has_cell)
