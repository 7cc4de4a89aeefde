// The CPU kernels, compiled on first use by native.py. reference.py says what each must compute.
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "vectors.h"
#include "matmul.h"
#include "attention.h"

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

// Widens x, and returns one over its length.
static float widen_to_unit(int format, const char *x, float *to, long n) {
    float squares = 1e-6f;
    widen(format, x, to, n);
    for (long i = 0; i < n; i++) squares += to[i] * to[i];
    return 1 / sqrtf(squares);
}

void delta_step(long format, const char *q, const char *k, const char *v, const float *decay, const float *beta,
                const long *rows, float *states, long batch, long key_heads, long key_dim, long heads, long dim, char *out) {
#pragma omp parallel for num_threads(threads)
    for (long h = 0; h < batch * heads; h++) {
        const long shared = byte_count(format, h / (heads / key_heads) * key_dim);
        float *state = states + (rows[h / heads] * heads + h % heads) * key_dim * dim, fade = expf(decay[h]);
        float query[key_dim], key[key_dim];
        const float query_gain = widen_to_unit(format, q + shared, query, key_dim) / sqrtf(key_dim);
        const float key_gain = widen_to_unit(format, k + shared, key, key_dim);
        vec delta[padded(dim) / 8], sums[padded(dim) / 8];
        memset(delta, 0, sizeof delta), memset(sums, 0, sizeof sums);
        for (long d = 0; d < key_dim; d++)
            for (long i = 0; i < dim; i += 8) delta[i / 8] += key[d] * load_some(F32, state, d * dim + i, dim - i);
        for (long i = 0; i < dim; i += 8)
            delta[i / 8] = (load_some(plain(format), v, h * dim + i, dim - i) - delta[i / 8] * fade * key_gain) * beta[h] * key_gain;
        for (long d = 0; d < key_dim; d++)
            for (long i = 0; i < dim; i += 8) {
                vec next = load_some(F32, state, d * dim + i, dim - i) * fade + key[d] * delta[i / 8];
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
