/* Operands as 8-bit integers, for linear layers. It stands in for narrow.h.
 *
 * A word holds four neighbouring values. The instruction wants the left ones unsigned, so they are raised by 128, and
 * after its scale each right-hand run has what that adds to the sum. */
#pragma once
#include "simd.h"

#define PER_WORD 4
#define SCALE_WORDS 2
#define LONGEST_RUN 160

#if LANES == 16 && defined(__AVX512VNNI__)
#define MULTIPLY_ADD "vpdpbusd"
#elif LANES == 8 && defined(__AVXVNNI__) && !defined(__AVX512F__)
#define MULTIPLY_ADD "%{vex%} vpdpbusd"
#endif

typedef uint8_t bytes __attribute__((vector_size(LANES)));

INLINE vec add_products(vec sum, vec a, vec b) {
#ifdef MULTIPLY_ADD
    __asm__(MULTIPLY_ADD " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    for (int up = 0; up < 32; up += 8)
        sum = (vec)((ivec)sum + (ivec)((uvec)a << up >> 24) * ((ivec)((uvec)b << up) >> 24));
#endif
    return sum;
}

INLINE vec to_float(vec sum, const float *after) {
    return __builtin_convertvector((ivec)sum - (ivec)load(after + 2 * LANES), vec) * load(after);
}

INLINE Runs runs_of(idx values) {
    idx run = even_piece(values, LONGEST_RUN, 16);
    return (Runs){values, run / 4, divide_up(values, run) * (run / 4 + SCALE_WORDS)};
}

/* The bits of the larger size. As integers they order NaN above infinity, which a float maximum would lose. */
INLINE ivec larger_size(ivec largest, vec x) {
    ivec size = (ivec)x & 0x7fffffff, is_larger = size > largest;
    return (size & is_larger) | (largest & ~is_larger);
}

INLINE vec scale_of(ivec largest) { return ((vec)largest + 1e-30f) * (1.0f / 127) + ((vec)largest - (vec)largest); }
INLINE ivec nearest(vec x) { return (ivec)(x + ROUNDER); } /* in the low bits */

static void narrow_row(const float *x, Runs runs, float *to) {
    for (idx first = 0; first < runs.values; first += 4 * runs.terms, to += runs.terms + SCALE_WORDS) {
        idx count = least(4 * runs.terms, runs.values - first);
        ivec largest = {0};
        for (idx i = 0; i < count; i += LANES) largest = larger_size(largest, load_some(x + first + i, count - i));
        int32_t most = 0;
        for (int j = 0; j < LANES; j++) most = largest[j] > most ? largest[j] : most;
        vec scale = scale_of(most + (ivec){0}), factor = splat(1 / scale[0]);
        for (idx i = 0; i < 4 * runs.terms; i += LANES) {
            bytes raised = __builtin_convertvector(nearest(load_some(x + first + i, count - i) * factor) + 128, bytes);
            memcpy((char *)to + i, &raised, LANES);
        }
        to[runs.terms] = scale[0];
    }
}

/* One run of LANES columns, whose rows are `step` floats apart on both sides. */
static void narrow_columns(const float *x, idx count, idx terms, idx step, float *to) {
    ivec largest = {0}, total = {0};
    for (idx i = 0; i < count; i++) largest = larger_size(largest, load(x + i * step));
    vec scale = scale_of(largest), factor = 1 / scale;
    for (idx t = 0; t < terms; t++) {
        uvec word = {0};
        for (idx i = 4 * t; i < least(4 * t + 4, count); i++) {
            uvec value = (uvec)nearest(load(x + i * step) * factor) & 0xff;
            word |= value << (int)(i % 4 * 8);
            total += (ivec)(value << 24) >> 24;
        }
        store(to + t * step, (vec)word);
    }
    store(to + terms * step, scale);
    store(to + (terms + 1) * step, (vec)(total * 128));
}

INLINE void narrow_panel(const float *from, idx count, idx terms, float *to) {
    for (idx half = 0; half < 2 * LANES; half += LANES) narrow_columns(from + half, count, terms, 2 * LANES, to + half);
}
