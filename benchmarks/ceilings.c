// What these cores can do at most: read memory, and multiply and add in registers.
#include <omp.h>

#ifdef __AVX512F__
typedef float vec __attribute__((vector_size(64)));
#else
typedef float vec __attribute__((vector_size(32)));
#endif
volatile float sink;

// Each thread reads four distant streams, which memory serves faster than one.
double bytes_per_second(const vec *data, long bytes) {
    const long n = bytes / sizeof(vec) / 4;
    double started = omp_get_wtime();
#pragma omp parallel
    {
        vec a = {0}, b = {0}, c = {0}, d = {0};
#pragma omp for
        for (long i = 0; i < n; i++) a += data[i], b += data[n + i], c += data[2 * n + i], d += data[3 * n + i];
        sink = (a + b + c + d)[0];
    }
    return bytes / (omp_get_wtime() - started);
}

double flops(long rounds) {
    double started = omp_get_wtime();
#pragma omp parallel
    {
        vec chains[12], step = (vec){0} + sink;
        for (int j = 0; j < 12; j++) chains[j] = step + (float)j;
        for (long i = 0; i < rounds; i++)
#pragma GCC unroll 12
            for (int j = 0; j < 12; j++) chains[j] = chains[j] * 0.5f + step;
        for (int j = 0; j < 12; j++) sink = chains[j][0];
    }
    return omp_get_max_threads() * rounds * 24.0 * (sizeof(vec) / 4) / (omp_get_wtime() - started);
}
