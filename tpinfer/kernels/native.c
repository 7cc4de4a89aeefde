// The CPU kernels, compiled on first use by native.py. twins.py says what each must compute.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "vectors.h"
#include "matmul.h"

void rms_norm(const float *gain, long width, float eps, long format, const char *x, long rows, char *y) {
#pragma omp parallel for num_threads(threads) if (rows * width > 32768)
    for (long r = 0; r < rows; r++) {
        vec squares = {0};
        for (long i = 0; i < width; i += 8) {
            vec v = load_some(plain(format), x, r * width + i, width - i);
            squares += v * v;
        }
        float scale = 1 / sqrtf(total(squares) / width + eps);
        for (long i = 0, n = width; i < width; i += 8, n -= 8)
            store_some(plain(format), y, r * width + i, n, load_some(plain(format), x, r * width + i, n) * scale * load_some(F32, gain, i, n));
    }
}

// x is [tokens, heads, dim], and the tables are [tokens, 2 * half].
static void rotate(int format, char *x, long tokens, long heads, long dim, const char *cos, const char *sin, long half) {
#pragma omp parallel for num_threads(threads) if (tokens > 32)
    for (long t = 0; t < tokens; t++)
        for (long i = 0, n = half; i < half; i += 8, n -= 8) {
            long at = t * 2 * half + i;
            vec c0 = load_some(plain(format), cos, at, n), c1 = load_some(plain(format), cos, at + half, n);
            vec s0 = load_some(plain(format), sin, at, n), s1 = load_some(plain(format), sin, at + half, n);
            for (long h = 0; h < heads; h++) {
                long own = (t * heads + h) * dim + i;
                vec a = load_some(plain(format), x, own, n), b = load_some(plain(format), x, own + half, n);
                store_some(plain(format), x, own, n, a * c0 - b * s0);
                store_some(plain(format), x, own + half, n, b * c1 + a * s1);
            }
        }
}

void rope(long format, char *q, char *k, long tokens, long heads, long kv_heads, long dim, const char *cos,
          const char *sin, long half) {
    rotate(format, q, tokens, heads, dim, cos, sin, half);
    rotate(format, k, tokens, kv_heads, dim, cos, sin, half);
}

enum { KEYS = 64 };  // scored between two updates of the running softmax

// One query head over n <= KEYS keys. `state` is the unnormalised output, then the largest score and the mass.
INLINE void attend_block(int format, const float *q, const char *keys, const char *values, long n, long dim,
                         float scale, float softcap, float *state) {
    float scores[KEYS + 8], top = state[dim];
    for (long s = 0; s < n; s += 4) {
        vec dots[4] = {0};
        for (long i = 0; i < dim; i += 8)
            UNROLL for (int j = 0; j < 4; j++)
                dots[j] += load8(F32, q, i) * load_some(format, keys, MIN(s + j, n - 1) * dim + i, dim - i);
        UNROLL for (int j = 0; j < 4; j++) scores[s + j] = total(dots[j]) * scale;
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
    for (; i + 32 <= dim; i += 32) {
        vec sums[4];
        UNROLL for (int j = 0; j < 4; j++) sums[j] = load8(F32, state, i + 8 * j) * fade;
        for (long s = 0; s < n; s++)
            UNROLL for (int j = 0; j < 4; j++) sums[j] += scores[s] * load8(format, values, s * dim + i + 8 * j);
        UNROLL for (int j = 0; j < 4; j++) store8(F32, state, i + 8 * j, sums[j]);
    }
    for (; i < dim; i += 8) {
        vec sum = load_some(F32, state, i, dim - i) * fade;
        for (long s = 0; s < n; s++) sum += scores[s] * load_some(format, values, s * dim + i, dim - i);
        store_some(F32, state, i, dim - i, sum);
    }
    state[dim] = top;
    state[dim + 1] = state[dim + 1] * fade + total(mass);
}

void decode_attention(long format, const char *q, const char *k, const char *v, char *keys, char *values,
                      const long *spans, long batch, long heads, long kv_heads, long slots, long dim, float scale,
                      long window, float softcap, char *out) {
    const long group = heads / kv_heads, line = byte_count(format, dim), size = dim + 2;
    // A context is cut in parts when whole KV heads would not keep the threads evenly busy.
    const long parts = batch * kv_heads % threads ? threads : 1;
    float *states = arena(SUMS, batch * heads * parts * size * sizeof(float));
    for (long i = 0; i < batch * kv_heads; i++) {
        long slot = i % kv_heads * slots + spans[batch + i / kv_heads];
        memcpy(keys + slot * line, k + i * line, line);
        memcpy(values + slot * line, v + i * line, line);
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < batch * kv_heads * parts; task++) {
        long i = task / parts, part = task % parts, row = i / kv_heads;
        long first = spans[row], length = spans[batch + row] + 1 - first;
        if (window && length > window) first += length - window, length = window;
        float queries[group][padded(dim)];
        memset(queries, 0, sizeof queries);
#define STATE(g) (states + ((i * group + g) * parts + part) * size)
        for (long g = 0; g < group; g++) {
            widen(format, q + (i * group + g) * line, queries[g], dim);
            memset(STATE(g), 0, size * sizeof(float));
            STATE(g)[dim] = -INFINITY;
        }
        for (long s = length * part / parts, stop = length * (part + 1) / parts; s < stop; s += KEYS) {
            long at = (i % kv_heads * slots + first + s) * line, n = MIN(KEYS, stop - s);
            for (long ahead = 0; ahead < n * line; ahead += 64) __builtin_prefetch(values + at + ahead);
            for (long g = 0; g < group; g++)
                if (format == BF16) attend_block(BF16, queries[g], keys + at, values + at, n, dim, scale, softcap, STATE(g));
                else if (format == F16) attend_block(F16, queries[g], keys + at, values + at, n, dim, scale, softcap, STATE(g));
                else attend_block(F32, queries[g], keys + at, values + at, n, dim, scale, softcap, STATE(g));
        }
    }
    for (long h = 0; h < batch * heads; h++) {
        float *own = states + h * parts * size, merged[dim], top = -INFINITY, mass = 0;
        memset(merged, 0, sizeof merged);
        for (long p = 0; p < parts; p++) top = fmaxf(top, own[p * size + dim]);
        for (long p = 0; p < parts; p++) mass += own[p * size + dim + 1] * expf(own[p * size + dim] - top);
        for (long p = 0; p < parts; p++) {
            float share = expf(own[p * size + dim] - top) / mass;
            for (long i = 0; i < dim; i++) merged[i] += share * own[p * size + i];
        }
        narrow(format, merged, out + h * line, dim);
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
