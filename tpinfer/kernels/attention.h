// Attention with a running softmax, in float32: one token of each sequence, or many tokens of one.

enum { KEYS = 64 };  // scored between two updates of the running softmax

// One query head over n <= KEYS keys, of which the s-th starts at element at[s].
// `state` is the unnormalised output, then the largest score and the mass. TWO_BF16 needs a multiple of 64 in `dim`.
INLINE void attend_block(int format, const float *q, const char *keys, const char *values, const long *at, long n,
                         long dim, float scale, float softcap, float *state) {
    float scores[KEYS + 8], top = state[dim];
    for (long s = 0; s < n; s += 4) {
        vec dots[4] = {0};
        for (long i = 0; i < dim / 2 && format == TWO_BF16; i += 8)
            UNROLL for (int j = 0; j < 4; j++)
                dots[j] = add_product(format, dots[j], load8(F32, q, i), load8(F32, keys + 2 * at[MIN(s + j, n - 1)], i));
        for (long i = 0; i < dim && format != TWO_BF16; i += 8)
            UNROLL for (int j = 0; j < 4; j++)
                dots[j] += load8(F32, q, i) * load_some(format, keys, at[MIN(s + j, n - 1)] + i, dim - i);
        UNROLL for (int j = 0; j < 4; j++) scores[s + j] = total(dots[j]) * scale * load_gain(format);
    }
    for (long s = 0; s < n; s++) {
        if (softcap) scores[s] = softcap * tanhf(scores[s] / softcap);
        top = scores[s] > top ? scores[s] : top;
    }
    store8(F32, scores, n, splat(-INFINITY));
    vec mass = {0};
    for (long s = 0; s < n; s += 8) {
        vec weights = exp8(load8(F32, scores, s) - top);
        store8(F32, scores, s, weights);
        mass += weights;
    }
    float fade = expf(state[dim] - top);
    long i = 0;
    for (; i < dim && format == TWO_BF16; i += 64) {
        vec evens[4] = {0}, odds[4] = {0};  // a weight beside a zero picks one of each two values
        for (long s = 0; s < n; s++) {
            const uvec odd = ((uvec)splat(scores[s]) + 0x8000) & 0xffff0000;
            UNROLL for (int j = 0; j < 4; j++) {
                const vec twos = load8(F32, values + 2 * (at[s] + i), 8 * j);
                evens[j] = add_product(format, evens[j], (vec)(odd >> 16), twos);
                odds[j] = add_product(format, odds[j], (vec)odd, twos);
            }
        }
        for (int j = 0; j < 32; j++) {
            state[i + 2 * j] = state[i + 2 * j] * fade + evens[j / 8][j % 8];
            state[i + 2 * j + 1] = state[i + 2 * j + 1] * fade + odds[j / 8][j % 8];
        }
    }
    for (; i + 32 <= dim; i += 32) {
        vec sums[4];
        UNROLL for (int j = 0; j < 4; j++) sums[j] = load8(F32, state, i + 8 * j) * fade;
        for (long s = 0; s < n; s++)
            UNROLL for (int j = 0; j < 4; j++) sums[j] += scores[s] * load8(format, values, at[s] + i + 8 * j);
        UNROLL for (int j = 0; j < 4; j++) store8(F32, state, i + 8 * j, sums[j]);
    }
    for (; i < dim; i += 8) {
        vec sum = load_some(F32, state, i, dim - i) * fade;
        for (long s = 0; s < n; s++) sum += scores[s] * load_some(format, values, at[s] + i, dim - i);
        store_some(F32, state, i, dim - i, sum);
    }
    state[dim] = top;
    state[dim + 1] = state[dim + 1] * fade + total(mass);
}

typedef struct {
    const int *page_tables;
    const long *rows, *lengths;
    long table_width, page_size;
} Paging;  // as _Paging in cpu.py

// Fills at[] with where n of a sequence's tokens, from `first`, start among one head's elements.
static void locate(const Paging *paging, long sequence, long first, long n, long dim, long *at) {
    const int *page = paging->page_tables + paging->rows[sequence] * paging->table_width + first / paging->page_size;
    for (long s = 0, offset = first % paging->page_size; s < n; s++) {
        at[s] = (*page * paging->page_size + offset) * dim;
        if (++offset == paging->page_size) page++, offset = 0;
    }
}

// `format` is that of q and out, and `cached` that of the rest.
void decode_attention(long format, long cached, const char *q, const char *keys, const char *values,
                      const Paging *paging, long batch, long heads, long kv_heads, long slots, long dim, float scale,
                      long window, float softcap, char *out, float *log_sum_exp) {
    const long group = heads / kv_heads, line = byte_count(cached, dim), size = dim + 2;
    // A context is cut in parts when whole KV heads would not keep the threads evenly busy.
    const long parts = batch * kv_heads % threads ? threads : 1;
    const int in_twos = HAS_TWO_BF16 && cached == BF16 && dim % 64 == 0;
    float *states = arena(SUMS, batch * heads * parts * size * sizeof(float));
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < batch * kv_heads * parts; task++) {
        long i = task / parts, part = task % parts, row = i / kv_heads;
        long first = 0, length = paging->lengths[row];
        if (window && length > window) first += length - window, length = window;
        float queries[group][padded(dim)];
        memset(queries, 0, sizeof queries);
#define STATE(g) (states + ((i * group + g) * parts + part) * size)
        for (long g = 0; g < group; g++) {
            const char *own = q + byte_count(format, (i * group + g) * dim);
            if (in_twos) memcpy(queries[g], own, line);
            else widen(format, own, queries[g], dim);
            memset(STATE(g), 0, size * sizeof(float));
            STATE(g)[dim] = -INFINITY;
        }
        const char *k_head = keys + i % kv_heads * slots * line, *v_head = values + i % kv_heads * slots * line;
        for (long s = length * part / parts, stop = length * (part + 1) / parts; s < stop; s += KEYS) {
            long at[KEYS], n = MIN(KEYS, stop - s);
            locate(paging, row, first + s, n, dim, at);
            for (long t = 0; t < n; t++)
                for (long ahead = 0; ahead < line; ahead += 64) __builtin_prefetch(v_head + byte_count(cached, at[t]) + ahead);
            for (long g = 0; g < group; g++)
                if (in_twos) attend_block(TWO_BF16, queries[g], k_head, v_head, at, n, dim, scale, softcap, STATE(g));
                else if (cached == BF16) attend_block(BF16, queries[g], k_head, v_head, at, n, dim, scale, softcap, STATE(g));
                else if (cached == F16) attend_block(F16, queries[g], k_head, v_head, at, n, dim, scale, softcap, STATE(g));
                else if (cached == FP8) attend_block(FP8, queries[g], k_head, v_head, at, n, dim, scale, softcap, STATE(g));
                else attend_block(F32, queries[g], k_head, v_head, at, n, dim, scale, softcap, STATE(g));
        }
    }
    for (long h = 0; h < batch * heads; h++) {
        float *own = states + h * parts * size, merged[dim], top = -INFINITY, mass = 0;
        memset(merged, 0, sizeof merged);
        for (long p = 0; p < parts; p++) top = fmaxf(top, own[p * size + dim]);
        const long filled = paging->lengths[h / heads] ? parts : 0;
        for (long p = 0; p < filled; p++) mass += own[p * size + dim + 1] * expf(own[p * size + dim] - top);
        for (long p = 0; p < filled; p++) {
            float share = expf(own[p * size + dim] - top) / mass * load_gain(cached);
            for (long i = 0; i < dim; i++) merged[i] += share * own[p * size + i];
        }
        narrow(format, merged, out + byte_count(format, h * dim), dim);
        if (log_sum_exp) log_sum_exp[h] = top + logf(mass);
    }
}

typedef struct {
    const char *data;
    long heads, tokens, head_step, token_step;
} Heads;  // [heads, tokens, dim], as _Heads in cpu.py

INLINE const char *token_of(int format, const Heads *x, long head, long t) {
    return x->data + byte_count(format, head * x->head_step + t * x->token_step);
}

enum { PANELS = 128 / SPAN };  // of queries in one task, which share each widened block of keys

static void widen_tokens(int format, const Heads *x, long head, long first, long n, long dim, float *to, long step) {
    for (long t = 0; t < n; t++)
        widen(format, token_of(format, x, head, first + t), to + t * step, dim);
}

#define LOG2_E 1.44269504f
INLINE vec larger(vec a, vec b) { return pick(b > a, b, a); }

// Each lane is one query, so the softmax needs no sums across a vector.
// Scores become weights, and what `sums` holds of earlier blocks fades. The first query sees `seen` of the n keys.
static void weigh(wide (*scores)[2], long n, long seen, float *tops, float *masses, wide (*sums)[2], long dim) {
    for (long s = seen > 0 ? seen : 0; s < n; s++)
        for (long i = 0; i < MIN(SPAN, s + 1 - seen); i++) ((float *)scores[s])[i] = -INFINITY;
    for (long i = 0; i < SPAN; i += 8) {
        vec before = load8(F32, tops, i), top = before, other = before, mass = {0};
        for (long s = 0; 2 * s < n; s++) {  // from both ends, so that neither waits for the other
            top = larger(top, load8(F32, scores[s], i));
            other = larger(other, load8(F32, scores[n - 1 - s], i));
        }
        top = larger(top, other);
        for (long s = 0; s < n; s++) {
            vec weights = power_of_two8((load8(F32, scores[s], i) - top) * LOG2_E);
            store8(F32, scores[s], i, weights);
            mass += weights;
        }
        vec fade = power_of_two8((before - top) * LOG2_E);
        for (long d = 0; d < dim; d++) store8(F32, sums[d], i, load8(F32, sums[d], i) * fade);
        store8(F32, tops, i, top);
        store8(F32, masses, i, load8(F32, masses, i) * fade + mass);
    }
}

// Turns `sums`, [panels, step] of SPAN queries, and divides each by its mass. `room` holds 9 * step floats.
static void write_outputs(int format, wide (*sums)[2], long step, const float *masses, long count, long dim, float *room,
                          char *out, long heads) {
    float *line = room + 8 * step;
    for (long t = 0; t < count; t++) {
        if (t % 8 == 0)
            for (long d = 0; d < dim; d += 8) transpose8((float *)sums[t / SPAN * step + d] + t % SPAN, SPAN, room + d, step);
        for (long d = 0; d < dim; d += 8) store8(F32, line, d, load8(F32, room, t % 8 * step + d) / masses[t]);
        narrow(format, line, out + byte_count(format, t * heads * dim), dim);
    }
}

// One head's `count` queries from `first`.
static void attend_in_floats(int format, const Heads *q, const Heads *keys, const Heads *values, long head, long first,
                             long count, long dim, float scale, long seen, char *out) {
    const long step = (dim + 23) / 24 * 24, kv_head = head / (q->heads / keys->heads);  // whole tiles and vectors
    const long size = 2 * step * (PANELS * SPAN + BLOCK) * sizeof(float);
    wide(*queries)[2] = memset(arena(PANEL, size), 0, size), (*sums)[2] = queries + PANELS * step;
    float *k = (float *)(sums + PANELS * step), *v = k + BLOCK * step, tops[PANELS * SPAN], masses[PANELS * SPAN] = {0};
    for (long t = 0; t < count; t += 8) {
        widen_tokens(format, q, head, first + t, MIN(8, count - t), dim, k, step);
        for (long d = 0; d < dim; d += 8) transpose8(k + d, step, (float *)queries[t / SPAN * step + d] + t % SPAN, SPAN);
    }
    for (long d = 0; d < PANELS * step; d++) queries[d][0] *= scale, queries[d][1] *= scale;
    for (long t = 0; t < PANELS * SPAN; t++) tops[t] = -INFINITY;
    for (long s = 0, stop = MIN(keys->tokens, seen + first + count - 1); s < stop; s += BLOCK) {
        const long n = MIN(BLOCK, stop - s);
        widen_tokens(format, keys, kv_head, s, n, dim, k, step);
        widen_tokens(format, values, kv_head, s, n, dim, v, step);
        for (long p = 0; p * SPAN < count; p++) {
            wide scores[BLOCK][2] = {0}, (*own)[2] = sums + p * step;
            for (long r = 0; r < n; r += 6) panel_tile(0, 2, k + r * step, step, 1, queries[p * step], dim, scores + r, 0, 0);
            weigh(scores, n, seen + first + p * SPAN - s, tops + p * SPAN, masses + p * SPAN, own, dim);
            for (long d = 0; d < dim; d += 6) panel_tile(0, 2, v + d, 1, step, scores[0], n, own + d, 0, 0);
        }
    }
    write_outputs(format, sums, step, masses, count, dim, k, out + byte_count(format, (first * q->heads + head) * dim), q->heads);
}

#include "attention_bf16.h"

// `out` is [tokens, heads, dim]. The first query sees `seen` keys, and each one after it sees one more.
void attend(long format, const Heads *q, const Heads *keys, const Heads *values, long dim, float scale, long seen,
            char *out) {
    const long runs = (q->tokens - 1) / (PANELS * SPAN) + 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = runs * q->heads - 1; task >= 0; task--) {  // the longest first
        const long head = task % q->heads, first = task / q->heads * PANELS * SPAN, count = MIN(PANELS * SPAN, q->tokens - first);
#if HAS_TWO_BF16
        if (format == BF16 && dim % 2 == 0) attend_in_twos(q, keys, values, head, first, count, dim, scale, seen, out);
        else
#endif
            attend_in_floats(format, q, keys, values, head, first, count, dim, scale, seen, out);
    }
}
