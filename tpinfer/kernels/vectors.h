// Eight floats at a time, read from any weight format. The compiler maps them to this machine's instructions.
#include <math.h>
#include <pthread.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define X86 1
#endif

#define INLINE static inline __attribute__((always_inline))
#define RARE static __attribute__((noinline, noclone, cold))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// As FORMATS in native.py. TWO_BF16 takes two neighbours as one 32-bit element, for processors that multiply them so.
enum { TWO_BF16 = -1, F32, BF16, F16, FP8, INT4, INT8, FP4 };

typedef float vec __attribute__((vector_size(32), aligned(1), may_alias));
typedef int32_t ivec __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t uvec __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(16), aligned(1), may_alias));
typedef int8_t bytes __attribute__((vector_size(8), aligned(1), may_alias));

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE float total(vec v) {
    typedef float quad __attribute__((vector_size(16)));
    quad q = (quad){v[0], v[1], v[2], v[3]} + (quad){v[4], v[5], v[6], v[7]};
    return (q[0] + q[2]) + (q[1] + q[3]);
}

INLINE long byte_count(int format, long elements) {
    if (format == INT4 || format == FP4) return elements >> 1;
    return format <= F32 ? 4 * elements : format == FP8 || format == INT8 ? elements : 2 * elements;
}

// load8 leaves packed values off by a power of two, which costs nothing to fold into their scale.
INLINE float load_gain(int format) { return format == FP8 ? 0x1p8f : format == INT4 ? 0x1p-28f : 1; }

INLINE vec from_f16(halves h) {
#ifdef X86
    return (vec)_mm256_cvtph_ps((__m128i)h);
#else
    uvec bits = __builtin_convertvector(h, uvec), size = (bits & 0x7fff) << 13;
    uvec special = (uvec)(size >= 0x0f800000) & 0x7f800000;
    return (vec)((uvec)((vec)size * 0x1p112f) | special | (bits & 0x8000) << 16);
#endif
}

// By the low three bits of each index.
INLINE vec look_up8(vec table, ivec at) {
#ifdef X86
    return (vec)_mm256_permutevar8x32_ps((__m256)table, (__m256i)at);
#else
    at &= 7;
    return (vec){table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]], table[at[5]], table[at[6]], table[at[7]]};
#endif
}

INLINE vec load8(int format, const void *base, long i) {
    const char *p = (const char *)base + byte_count(format, i);
    if (format <= F32) return *(const vec *)p;
    if (format == F16) return from_f16(*(const halves *)p);
    if (format == INT4) {
        uint32_t word;
        memcpy(&word, p, 4);
        uvec top = (word + (uvec){0}) << (uvec){28, 24, 20, 16, 12, 8, 4, 0};
        return __builtin_convertvector((ivec)(top & 0xf0000000), vec);
    }
    if (format == FP4) {
        // The low three bits look up a magnitude. The table holds those bits too, so that all but the sign cancel.
        const uvec table = (uvec)(vec){0, 0.5f, 1, 1.5f, 2, 3, 4, 6} ^ (uvec){0, 1, 2, 3, 4, 5, 6, 7} << 28;
        uint32_t word;
        memcpy(&word, p, 4);
        uvec low = (word + (uvec){0}) >> (uvec){0, 4, 8, 12, 16, 20, 24, 28};
        return (vec)((uvec)look_up8((vec)table, (ivec)low) ^ low << 28);
    }
    // An E4M3 byte, shifted, is the float16 of 1/256 of its value, subnormals included.
#ifdef X86
    if (format == INT8) return (vec)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
    if (format == FP8) return from_f16((halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)p)) << 7 & 0xbf80);
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)), 16);
#else
    if (format == INT8) return __builtin_convertvector(*(const bytes *)p, vec);
    if (format == FP8) return from_f16(__builtin_convertvector(*(const bytes *)p, halves) << 7 & 0xbf80);
    return (vec)(__builtin_convertvector(*(const halves *)p, uvec) << 16);
#endif
}

INLINE vec gather8(const float *table, ivec at) {
#ifdef X86
    return (vec)_mm256_i32gather_ps(table, (__m256i)at, 4);
#else
    return (vec){table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]], table[at[5]], table[at[6]], table[at[7]]};
#endif
}

// Rounds to nearest, ties to even, as torch does.
INLINE void store8(int format, void *base, long i, vec v) {
    char *p = (char *)base + byte_count(format, i);
    uvec bits = (uvec)v;
    if (format == F32) {
        *(vec *)p = v;
    } else if (format == BF16) {
        bits = (uvec)pick(v == v, (vec)(bits + 0x7fff + (bits >> 16 & 1)), splat(NAN));
#ifdef X86
        const __m256i words = (__m256i)(bits >> 16);
        *(halves *)p = (halves)_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
        *(halves *)p = __builtin_convertvector(bits >> 16, halves);
#endif
    } else {
#ifdef X86
        *(halves *)p = (halves)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT);
#else
        uvec size = (uvec)((vec)(bits & 0x7fffffff) * 0x1p-112f);
        size = (size + 0xfff + (size >> 13 & 1)) >> 13;
        size = (uvec)pick(size < 0x7c00, (vec)size, (vec)(0x7c00 | ((uvec)(v != v) & 0x200)));
        *(halves *)p = __builtin_convertvector(size | (bits >> 16 & 0x8000), halves);
#endif
    }
}

// The same for the first n of eight; missing values read as zero.
RARE vec load_tail(int format, const void *base, long i, long n) {
    char padded[32] = {0};
    memcpy(padded, (const char *)base + byte_count(format, i), byte_count(format, n));
    return load8(format, padded, 0);
}

RARE void store_tail(int format, void *base, long i, long n, vec v) {
    char padded[32];
    store8(format, padded, 0, v);
    memcpy((char *)base + byte_count(format, i), padded, byte_count(format, n));
}

INLINE vec load_some(int format, const void *base, long i, long n) {
    if (n < 8) return load_tail(format, base, i, n);
    return load8(format, base, i);
}

INLINE void store_some(int format, void *base, long i, long n, vec v) {
    if (n < 8) store_tail(format, base, i, n, v);
    else store8(format, base, i, v);
}

// An 8 by 8 block of floats, turned. The pitches count floats.
INLINE void transpose8(const float *from, long from_pitch, float *to, long to_pitch) {
#ifdef X86
    UNROLL for (int c = 0; c < 8; c += 4) {
        __m256 v[4];  // four columns of rows r and r + 4
        UNROLL for (int r = 0; r < 4; r++)
            v[r] = _mm256_set_m128(_mm_loadu_ps(from + (r + 4) * from_pitch + c), _mm_loadu_ps(from + r * from_pitch + c));
        __m256 upper[] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1])};
        __m256 lower[] = {_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3])};
        UNROLL for (int h = 0; h < 2; h++) {
            _mm256_storeu_ps(to + (c + 2 * h) * to_pitch, _mm256_shuffle_ps(upper[h], lower[h], 0x44));
            _mm256_storeu_ps(to + (c + 2 * h + 1) * to_pitch, _mm256_shuffle_ps(upper[h], lower[h], 0xee));
        }
    }
#else
    for (int r = 0; r < 8; r++)
        for (int c = 0; c < 8; c++) to[c * to_pitch + r] = from[r * from_pitch + c];
#endif
}

// Activations are never packed. Saying so spares the compiler those cases, and the first run a few seconds.
INLINE int plain(long format) { return format == BF16 ? BF16 : format == F16 ? F16 : F32; }

static void widen(int format, const void *from, float *to, long n) {
    long i = 0;
    for (; format == BF16 && i + 8 <= n; i += 8) store8(F32, to, i, load8(BF16, from, i));
    for (; i < n; i += 8) store_some(F32, to, i, n - i, load_some(plain(format), from, i, n - i));
}

static void narrow(int format, const float *from, void *to, long n) {
    for (long i = 0; i < n; i += 8) store_some(plain(format), to, i, n - i, load_some(F32, from, i, n - i));
}

// e^x = 2^n e^r, with |r| <= ln(2)/2 and a Taylor series that is exact to float32.
INLINE vec exp8(vec x) {
    x = pick(x < -87.f, splat(-87.f), pick(x > 87.f, splat(87.f), x));
    vec n = (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;
    vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
    return series * (vec)((__builtin_convertvector(n, ivec) + 127) << 23);
}

// 2^x for x <= 0, in half the instructions. It is 0 below 2^-86, so that no product with it is subnormal, and slow.
INLINE vec power_of_two8(vec x) {
    vec shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);  // the nearest whole number is in the low bits of `shifted`
    vec series = 1 + r * (0.69314718f + r * (0.24022647f + r * (0.05550329f + r * (0.00961843f + r * (0.00133999f + r * 0.00015346f)))));
    return (vec)(((uvec)series + ((uvec)shifted << 23)) & ~(uvec)(x < -86.f));
}

// Working memory that belongs to the calling thread and only grows, so that a step allocates nothing.
enum { INPUT, HIDDEN, SUMS, PAIRS, PANEL, ARENAS };
typedef struct { void *memory; long size; } Arena;
static __thread Arena arenas[ARENAS];
static pthread_key_t arenas_key;  // its destructor runs when a thread that has used its arenas ends

static void free_arenas(void *ending) {
    for (int which = 0; which < ARENAS; which++) free(((Arena *)ending)[which].memory);
}

__attribute__((constructor)) static void make_arenas_key(void) { pthread_key_create(&arenas_key, free_arenas); }

static void *arena(int which, long size) {
    Arena *wanted = &arenas[which];
    if (wanted->size < size) {
        pthread_setspecific(arenas_key, arenas);
        free(wanted->memory);
        wanted->size = (size + 4095) / 4096 * 4096;
        if (!(wanted->memory = aligned_alloc(4096, wanted->size))) abort();
    }
    return wanted->memory;
}

static int threads = 1;
void set_threads(long count) { threads = count; }
