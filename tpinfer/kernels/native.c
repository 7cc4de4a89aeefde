// The CPU kernels, compiled on first use by compiler.py. reference.py says what each must compute.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "vectors.h"
#include "matmul.h"
#include "attention.h"

// With an update, the norm is that of x + scale * update, which is also written to `sum`.
void rms_norm(const float *gain, long width, float eps, long format, const char *x, long rows, const char *update,
              float scale, char *sum, char *y) {
    const int own = plain(format);
#pragma omp parallel for num_threads(threads) if (rows * width > 32768)
    for (long r = 0; r < rows; r++) {
        const long at = r * width;
        for (long i = 0, n = width; i < width && update; i += 8, n -= 8)
            store_some(own, sum, at + i, n, load_some(own, x, at + i, n) + scale * load_some(own, update, at + i, n));
        const char *input = update ? sum : x;
        vec squares = {0};
        for (long i = 0; i < width; i += 8) {
            vec v = load_some(own, input, at + i, width - i);
            squares += v * v;
        }
        float shrink = 1 / sqrtf(total(squares) / width + eps);
        for (long i = 0, n = width; i < width; i += 8, n -= 8)
            store_some(own, y, at + i, n, load_some(own, input, at + i, n) * shrink * load_some(F32, gain, i, n));
    }
}

void silu_and_multiply(long format, char *x, long rows, long width, char *y) {
    const Rows in = {x, format, 2 * width};
    for (long r = 0; r < rows; r++)
        for (long i = 0; i < width; i += 8)
            store_some(plain(format), y, r * width + i, width - i, input8(&in, row_of(&in, r), i, width, 1));
}

// By tanh, which is a sigmoid of twice the argument.
void gelu(long format, const char *x, long count, char *y) {
#pragma omp parallel for num_threads(threads)
    for (long i = 0; i < count; i += 8) {
        vec v = load_some(plain(format), x, i, count - i);
        store_some(plain(format), y, i, count - i, v / (1 + exp8(v * (-1.59576912f - 0.07135481f * v * v))));
    }
}

void route(long format, const char *logits, long tokens, long count, long top_k, long sums_to_one, char *weights, long *ids) {
#pragma omp parallel for num_threads(threads) if (tokens > 32)
    for (long t = 0; t < tokens; t++) {
        float scores[count], chosen[top_k], mass = 0;
        widen(format, logits + byte_count(format, t * count), scores, count);
        for (long k = 0; k < top_k; k++) {
            long best = 0;
            for (long e = 1; e < count; e++) best = scores[e] > scores[best] ? e : best;
            ids[t * top_k + k] = best, chosen[k] = scores[best], scores[best] = -INFINITY;
        }
        const float top = chosen[0];
        for (long k = 0; k < top_k; k++) mass += chosen[k] = expf(chosen[k] - top);
        for (long e = 0; e < count && !sums_to_one; e++) mass += expf(scores[e] - top);
        for (long k = 0; k < top_k; k++) chosen[k] /= mass;
        narrow(format, chosen, weights + byte_count(format, t * top_k), top_k);
    }
}

typedef struct {
    const char *cos, *sin;  // [tokens, 2 * half]
    long format, half;
} Rotation;  // as _Rotation in cpu.py

// One head of token t, in place.
INLINE void rotate(int format, void *x, const Rotation *by, long t) {
    const int table = plain(by->format);
    for (long i = 0, half = by->half, n = half; i < half; i += 8, n -= 8) {
        const long at = t * 2 * half + i;
        vec a = load_some(format, x, i, n), b = load_some(format, x, i + half, n);
        store_some(format, x, i, n, a * load_some(table, by->cos, at, n) - b * load_some(table, by->sin, at, n));
        store_some(format, x, i + half, n, b * load_some(table, by->cos, at + half, n) + a * load_some(table, by->sin, at + half, n));
    }
}

// q and k are [tokens, heads, dim].
void rope(long format, char *q, char *k, long tokens, long heads, long kv_heads, long dim, const Rotation *by) {
#pragma omp parallel for num_threads(threads) if (tokens > 32)
    for (long t = 0; t < tokens; t++)
        for (long h = 0; h < heads + kv_heads; h++) {
            const long head = h < heads ? t * heads + h : t * kv_heads + h - heads;
            rotate(plain(format), (h < heads ? q : k) + byte_count(format, head * dim), by, t);
        }
}

static void finish_head(int format, const char *x, long dim, const float *gain, float eps, const Rotation *by, long t, char *to) {
    float head[padded(dim)];
    vec squares = {0};
    for (long i = 0; i < dim; i += 8) {
        vec v = load_some(plain(format), x, i, dim - i);
        store8(F32, head, i, v);
        squares += v * v;
    }
    const float shrink = 1 / sqrtf(total(squares) / dim + eps);
    for (long i = 0; i < dim && gain; i += 8) store8(F32, head, i, load8(F32, head, i) * shrink * load_some(F32, gain, i, dim - i));
    if (by) rotate(F32, head, by, t);
    narrow(format, head, to, dim);
}

void store_heads(long format, const Heads *q, const Heads *k, const Heads *v, const float *q_gain, float q_eps,
                 const float *k_gain, float k_eps, const Rotation *by, char *out, char *keys, char *values,
                 const long *slots, long num_slots, long dim) {
    const long line = byte_count(format, dim);
    for (long t = 0; t < q->tokens; t++) {
        for (long h = 0; h < q->heads; h++)
            finish_head(format, token_of(format, q, h, t), dim, q_gain, q_eps, by, t, out + (t * q->heads + h) * line);
        for (long h = 0; h < k->heads; h++) {
            const long at = (h * num_slots + slots[t]) * line;
            finish_head(format, token_of(format, k, h, t), dim, k_gain, k_eps, by, t, keys + at);
            memcpy(values + at, token_of(format, v, h, t), line);
        }
    }
}

// Widens x, and returns one over its length.
static float widen_to_unit(int format, const char *x, float *to, long n) {
    float squares = 1e-6f;
    widen(format, x, to, n);
    for (long i = 0; i < n; i++) squares += to[i] * to[i];
    return 1 / sqrtf(squares);
}

// Token by token. With no rows, they are one sequence's and `states` is its own.
void delta_rule(long format, const char *q, const char *k, const char *v, const float *decay, const float *beta,
                const long *rows, const long *depths, float *states, long tokens, long key_heads, long key_dim,
                long heads, long dim, char *out) {
#pragma omp parallel for num_threads(threads)
    for (long head = 0; head < heads; head++) for (long t = 0; t < tokens; t++) {
        const long h = t * heads + head, shared = byte_count(format, h / (heads / key_heads) * key_dim);
        float *state = states + ((rows ? rows[t] : 0) * heads + head) * key_dim * dim, fade = expf(decay[h]);
        const float *before = rows && depths[t] ? states + (rows[t - 1] * heads + head) * key_dim * dim : state;
        float query[key_dim], key[key_dim];
        const float query_gain = widen_to_unit(format, q + shared, query, key_dim) / sqrtf(key_dim);
        const float key_gain = widen_to_unit(format, k + shared, key, key_dim);
        vec delta[padded(dim) / 8], sums[padded(dim) / 8];
        memset(delta, 0, sizeof delta), memset(sums, 0, sizeof sums);
        for (long d = 0; d < key_dim; d++)
            for (long i = 0; i < dim; i += 8) delta[i / 8] += key[d] * load_some(F32, before, d * dim + i, dim - i);
        for (long i = 0; i < dim; i += 8)
            delta[i / 8] = (load_some(plain(format), v, h * dim + i, dim - i) - delta[i / 8] * fade * key_gain) * beta[h] * key_gain;
        for (long d = 0; d < key_dim; d++)
            for (long i = 0; i < dim; i += 8) {
                vec next = load_some(F32, before, d * dim + i, dim - i) * fade + key[d] * delta[i / 8];
                store_some(F32, state, d * dim + i, dim - i, next);
                sums[i / 8] += query[d] * query_gain * next;
            }
        narrow(format, (float *)sums, out + byte_count(format, h * dim), dim);
    }
}

// Shared memory holds, for each rank, a round counter and two mailboxes of `room` bytes, used in turn. No rank can
// get two rounds ahead of another, so one wait a round is enough. Every rank adds in the same order.
// The wait has no deadline of its own: ctypes releases the GIL, and the watchdog ends a rank that waits too long.
void all_reduce(char *shared, long room, long rank, long ranks, long format, char *x, long count) {
    const long pitch = 128 + 2 * room, most = room / byte_count(format, 1);
    for (long done = 0; done < count; done += most) {
        long n = MIN(most, count - done);
        char *own = x + byte_count(format, done);
        long round = atomic_load((atomic_long *)(shared + rank * pitch)) + 1;
        char *boxes = shared + 128 + round % 2 * room;
        memcpy(boxes + rank * pitch, own, byte_count(format, n));
        atomic_store((atomic_long *)(shared + rank * pitch), round);
        for (long peer = 0; peer < ranks; peer++)
            for (long spins = 0; atomic_load((atomic_long *)(shared + peer * pitch)) < round; spins++)
                if (spins > 30000) usleep(200);
                else if (spins > 2000) sched_yield();
        for (long i = 0; i < n; i += 8) {
            vec sum = {0};
            for (long peer = 0; peer < ranks; peer++) sum += load_some(plain(format), boxes + peer * pitch, i, n - i);
            store_some(plain(format), own, i, n - i, sum);
        }
    }
}
