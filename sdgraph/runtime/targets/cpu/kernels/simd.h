/* Vectors as wide as this processor's, through the vector extension of GCC and Clang. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES == 8 && defined(__AVX__) || LANES == 16 && defined(__AVX512F__)
#define AVX_REGISTERS
#endif

/* VNNI is x86's integer multiply-add. Without AVX-512 the assembler must be told to use the older encoding. */
#if defined(VNNI) && LANES == 16 && defined(__AVX512F__)
#define VNNI_PREFIX ""
#elif defined(VNNI) && LANES == 8 && !defined(__AVX512F__)
#define VNNI_PREFIX "%{vex%} "
#endif

/* build.py compiles the files that multiply once for each arithmetic, with INT8, INT16 or neither defined. */
#if defined(INT8)
#define NAMED(name) int8_##name
#elif defined(INT16)
#define NAMED(name) int16_##name
#else
#define NAMED(name) name
#endif

/* On AMD's processors, 16-bit products use the method of inner_product.h. Prefetching into the first-level cache is
 * also faster there than into the second. */
#if defined(AMD) && defined(INT16)
#define INNER_PRODUCT
#endif
#ifdef AMD
#define PREFETCH_LOCALITY 3
#else
#define PREFETCH_LOCALITY 2
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define INLINE static inline __attribute__((always_inline))

typedef int64_t idx;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */

INLINE idx least(idx a, idx b) { return a < b ? a : b; }
INLINE idx most(idx a, idx b) { return a > b ? a : b; }
INLINE idx divide_up(idx a, idx b) { return (a + b - 1) / b; }
INLINE idx round_up(idx a, idx b) { return divide_up(a, b) * b; }

/* The size of equal pieces, each a multiple of `unit` and about `limit` at most, that cover `total`. */
INLINE idx even_piece(idx total, idx limit, idx unit) {
    return round_up(divide_up(total, divide_up(total, limit)), unit);
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec splat_word(const float *word) { return (vec)(*(const int32_t *)word + (ivec){0}); } /* any 32 bits */
INLINE void store(float *to, vec x) { memcpy(to, &x, sizeof x); }

INLINE vec load(const float *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* These two widen unsigned bytes, or 16-bit integers. GCC's own conversion takes several instructions. */
#if defined(AVX_REGISTERS) && defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
#define LOAD_WIDENED(instruction, type)                                               \
    __asm__(instruction " %1, %0" : "=v"(x) : "m"(*(const uint8_t(*)[LANES * sizeof(type)])from))
#else
#define LOAD_WIDENED(instruction, type) \
    type narrow[LANES];                 \
    memcpy(narrow, from, sizeof narrow); \
    for (int i = 0; i < LANES; i++) x[i] = narrow[i]
#endif

INLINE ivec load_bytes(const uint8_t *from) {
    ivec x;
    LOAD_WIDENED("vpmovzxbd", uint8_t);
    return x;
}

INLINE ivec load_shorts(const uint8_t *from) {
    ivec x;
    LOAD_WIDENED("vpmovzxwd", uint16_t);
    return x;
}

/* These two touch no more than `left` floats. */
INLINE vec load_some(const float *from, idx left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float part[LANES] = {0};
    for (idx i = 0; i < left; i++) part[i] = from[i];
    return load(part);
}

INLINE void store_some(float *to, vec x, idx left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, x);
    float part[LANES];
    store(part, x);
    for (idx i = 0; i < left; i++) to[i] = part[i];
}

#if LANES == 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){EACH_LANE(f)})
#endif
#define FIRST_HALVES(i) (i / 2 + i % 2 * LANES)
#define SECOND_HALVES(i) (FIRST_HALVES(i) + LANES / 2)

/* Interleaving the two halves of a square, once for each bit of its side, transposes it. */
INLINE void transpose_square(vec *rows) {
    for (int bit = 1; bit < LANES; bit *= 2) {
        vec mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], FIRST_HALVES);
            mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], SECOND_HALVES);
        }
        for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

/* The larger of the two; `x` if either is NaN, so that a NaN is never hidden. */
INLINE vec at_least(vec x, vec floor) {
#ifdef AVX_REGISTERS
    __asm__("vmaxps %0, %1, %0" : "+v"(x) : "v"(floor)); /* immintrin.h is slow to compile */
    return x;
#else
    ivec below = x < floor;
    return (vec)((below & (ivec)floor) | (~below & (ivec)x));
#endif
}

INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7fffffff); }

/* It may hide a NaN. */
INLINE vec larger_magnitude(vec a, vec b) {
#if LANES == 16 && defined(__AVX512DQ__)
    __asm__("vrangeps $11, %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return at_least(magnitude(a), magnitude(b));
#endif
}

INLINE float sum_lanes(vec x) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

/* The same in fewer steps, and so with other rounding. */
INLINE float sum_in_halves(vec x) {
    typedef float four __attribute__((vector_size(16)));
    four parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    for (int width = LANES / 8; width; width /= 2)
        for (int i = 0; i < width; i++) parts[i] += parts[i + width];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

#define FLIP_1(i) (i ^ 1)
#define FLIP_2(i) (i ^ 2)
#define FLIP_4(i) ((i ^ 4) % LANES)
#define FLIP_8(i) ((i ^ 8) % LANES)

INLINE float largest_lane(vec x) {
    x = at_least(x, SHUFFLE(x, x, FLIP_1));
    x = at_least(x, SHUFFLE(x, x, FLIP_2));
    if (LANES > 4) x = at_least(x, SHUFFLE(x, x, FLIP_4));
    if (LANES > 8) x = at_least(x, SHUFFLE(x, x, FLIP_8));
    return x[0];
}

#define SMALLEST_PEAK 1e-30f /* so that a scale is never 0 */

/* The largest magnitude of `count` values. It is NaN if a value is NaN or infinite. */
INLINE float peak_of(const float *x, idx count) {
    vec peaks[2] = {splat(SMALLEST_PEAK), splat(0)}, poison = splat(0);
    idx i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        vec one = load(x + i), two = load(x + i + LANES);
        peaks[0] = at_least(magnitude(one), peaks[0]), peaks[1] = at_least(magnitude(two), peaks[1]);
        poison += (one - one) + (two - two);
    }
    for (; i < count; i += LANES) {
        vec rest = load_some(x + i, count - i);
        peaks[0] = at_least(magnitude(rest), peaks[0]), poison += rest - rest;
    }
    return largest_lane(at_least(peaks[0], peaks[1])) + sum_in_halves(poison);
}

/* Round `low * factor + offset` into the lower half of each 32-bit word, and the same of `high` into the upper half. */
INLINE vec to_words(vec low, vec high, vec factor, int offset) {
    return (vec)(((uvec)(low * factor + (ROUNDER + offset)) & 0xffff) | (uvec)(high * factor + (ROUNDER + offset)) << 16);
}

/* 2 to the x, for x up to 126. It stops at 2^-80, which keeps later products clear of slow denormals. */
INLINE vec power_of_two(vec x) {
    const float rounder = ROUNDER + 127;
    x = at_least(x, splat(-80));
    vec shifted = x + rounder, f = x - (shifted - rounder);
#ifdef INT16 /* good to 4e-6 */
    vec series = ((f * 9.5828602e-3f + 5.5906500e-2f) * f + 2.4024097e-1f) * f + 6.9312418e-1f;
#else
    vec series = f * 1.5403530e-4f + 1.3400432e-3f;
    series = series * f + 9.6184368e-3f;
    series = series * f + 5.5503272e-2f;
    series = series * f + 2.4022648e-1f;
    series = series * f + 6.9314721e-1f;
#endif
    return (series * f + 1.0f) * (vec)((ivec)shifted << 23);
}

#define LOG2_E 1.44269504f

INLINE vec silu(vec x) { return x / (1.0f + power_of_two(at_least(x, splat(-60)) * -LOG2_E)); }

/* The exact GELU, with erfc from Abramowitz and Stegun 7.1.26 (absolute error 1.5e-7). */
INLINE vec gelu(vec x) {
    vec size = magnitude(x), t = 1.0f / (1.0f + size * (0.3275911f * 0.70710678f));
    vec series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    return at_least(x, splat(0)) - 0.5f * size * t * series * power_of_two(x * x * (-0.5f * LOG2_E));
}

/* GELU's approximation by tanh, written as x * sigmoid(2u). */
INLINE vec gelu_tanh(vec x) {
    vec twice = x * (x * x * (0.044715f * 1.59576912f) + 1.59576912f);
    return x / (1.0f + power_of_two(at_least(twice, splat(-60)) * -LOG2_E));
}

enum { NO_ACTIVATION, SILU, GELU, GELU_TANH }; /* as ACTIVATIONS in stored.py */

INLINE vec activate(vec x, idx kind) {
    return kind == NO_ACTIVATION ? x : kind == SILU ? silu(x) : kind == GELU ? gelu(x) : gelu_tanh(x);
}
