// `attend` for processors that multiply bfloat16 in twos. Both products then take half the instructions.
#if HAS_TWO_BF16

enum { TILE = 8 };  // rows of a product that stay in registers

// own[r] += sum over k of w[r * row_step + k * depth_step] times x[k], where each element is two bfloat16.
INLINE void twos_tile(const float *w, long row_step, long depth_step, wide (*x)[2], long depth, wide (*own)[2]) {
    for (long k = 0; k < depth; k++)
        UNROLL for (int r = 0; r < TILE; r++) UNROLL for (int v = 0; v < 2; v++)
            own[r][v] = add_wide_product(1, own[r][v], w[r * row_step + k * depth_step], x[k][v]);
}

// 2^x to 1e-4, which is well within the rounding that follows. It is zero where a product could be subnormal.
INLINE wide exp2_wide(wide x) {
    wide r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    wide series = 1 + r * (0.6951786f + r * (0.2261586f + r * 0.0780242f));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-80), _CMP_NLT_UQ), series, x);
}

// Keys as they are, and each element of a value beside that of the next token. Both are zero past the n-th.
static void pack_block(const Heads *keys, const Heads *values, long head, long first, long n, long dim, float *k, float *v) {
    if (n < KEYS) memset(k, 0, KEYS * dim / 2 * sizeof(float));
    for (long t = 0; t < n; t++) memcpy(k + t * dim / 2, token_of(BF16, keys, head, first + t), dim * 2);
    for (long t = 0; t < n; t += 2) {
        const char *even = token_of(BF16, values, head, first + t), *odd = token_of(BF16, values, head, first + t + 1);
        for (long d = 0; d < dim; d += 8) {
            uvec high = t + 1 < n ? (uvec)load_some(BF16, odd, d, dim - d) : (uvec){0};
            store8(F32, v, t / 2 * padded(dim) + d, (vec)((uvec)load_some(BF16, even, d, dim - d) >> 16 | high));
        }
    }
}

// As `weigh`, into weights that are in twos. Returns how much the earlier blocks fade.
INLINE wide weigh_twos(wide (*scores)[2], int v, long n, long seen, float gain, wide *top, wide *mass, wide (*weights)[2]) {
    const __m512i query = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const wide never = _mm512_set1_ps(-INFINITY);
    for (long s = seen > 0 ? seen : 0; s < n; s++)
        scores[s][v] = _mm512_mask_mov_ps(scores[s][v], _mm512_cmple_epi32_mask(query, _mm512_set1_epi32(s - seen)), never);
    if (n % 2) scores[n][v] = never;
    wide tops[2] = {*top, *top}, sum = {0};
    for (long s = 0; s < n; s += 2) UNROLL for (int j = 0; j < 2; j++) tops[j] = _mm512_max_ps(tops[j], scores[s + j][v]);
    const wide higher = _mm512_max_ps(tops[0], tops[1]), shift = higher * gain, fade = exp2_wide((*top - higher) * gain);
    const __m512i half = _mm512_set1_epi32(0x8000);
    for (long s = 0; s < n; s += 2) {
        wide even = exp2_wide(scores[s][v] * gain - shift), odd = exp2_wide(scores[s + 1][v] * gain - shift);
        sum += even + odd;
        __m512i low = _mm512_srli_epi32(_mm512_add_epi32((__m512i)even, half), 16);
        weights[s / 2][v] = (wide)_mm512_mask_blend_epi16(0xaaaaaaaa, low, _mm512_add_epi32((__m512i)odd, half));
    }
    *top = higher, *mass = *mass * fade + sum;
    return fade;
}

// One head's `count` queries from `first`.
static void attend_in_twos(const Heads *q, const Heads *keys, const Heads *values, long head, long first, long count,
                           long dim, float scale, long seen, char *out) {
    const long twos = dim / 2, step = padded(dim), kv_head = head / (q->heads / keys->heads);
    const long size = (PANELS * SPAN * (twos + step) + KEYS * step) * sizeof(float);
    wide(*queries)[2] = memset(arena(PANEL, size), 0, size), (*sums)[2] = queries + PANELS * twos;
    float *k = (float *)(sums + PANELS * step), *v = k + KEYS * step / 2;
    wide tops[PANELS][2], masses[PANELS][2] = {0};
    for (long p = 0; p < PANELS; p++) tops[p][0] = tops[p][1] = _mm512_set1_ps(-INFINITY);
    for (long t = 0; t < count; t++)
        for (long d = 0; d < twos; d++)
            memcpy((float *)queries[t / SPAN * twos + d] + t % SPAN, token_of(BF16, q, head, first + t) + 4 * d, 4);
    for (long s = 0, stop = MIN(keys->tokens, seen + first + count - 1); s < stop; s += KEYS) {
        const long n = MIN(KEYS, stop - s);
        pack_block(keys, values, kv_head, s, n, dim, k, v);
        for (long p = 0; p * SPAN < count; p++) {
            wide scores[KEYS][2], weights[KEYS / 2][2], fades[2], (*own_sums)[2] = sums + p * step;
            for (long r = 0; r < n; r += TILE) {
                wide own[TILE][2] = {0};
                twos_tile(k + r * twos, twos, 1, queries + p * twos, twos, own);
                UNROLL for (int i = 0; i < TILE; i++) scores[r + i][0] = own[i][0], scores[r + i][1] = own[i][1];
            }
            for (int side = 0; side < 2; side++) {
                const long own_seen = seen + first + p * SPAN + side * LANES - s;
                fades[side] = weigh_twos(scores, side, n, own_seen, scale * 1.44269504f, &tops[p][side], &masses[p][side], weights);
            }
            for (long d = 0; d < step; d += TILE) {
                wide own[TILE][2];
                UNROLL for (int i = 0; i < TILE; i++) own[i][0] = own_sums[d + i][0] * fades[0], own[i][1] = own_sums[d + i][1] * fades[1];
                twos_tile(v + d, 1, step, weights, (n + 1) / 2, own);
                UNROLL for (int i = 0; i < TILE; i++) own_sums[d + i][0] = own[i][0], own_sums[d + i][1] = own[i][1];
            }
        }
    }
    write_outputs(BF16, sums, step, (float *)masses, count, dim, k, out + 2 * (first * q->heads + head) * dim, q->heads);
}
#endif
