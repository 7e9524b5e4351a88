/* The rotation of ComfyUI's "convrot" weights: a Kronecker power of one 4x4 Hadamard matrix, on groups of values. */
#pragma once
#include "formats.h"

#define VECTORS_ROTATED (DECODED / LANES)

/* Vector j of x, after each value was swapped with the one whose index differs in `bit`. */
INLINE vec partners(const vec *x, int j, int bit) {
    if (bit >= LANES) return x[j ^ bit / LANES];
    if (bit == 1) return SHUFFLE(x[j], x[j], FLIP_1);
    if (bit == 2) return SHUFFLE(x[j], x[j], FLIP_2);
    if (bit == 8) return SHUFFLE(x[j], x[j], FLIP_8);
    return SHUFFLE(x[j], x[j], FLIP_4);
}

/* Of four values that are `bit` apart, each becomes the sum of the four, less twice the one opposite to it. */
INLINE void mix_fours(vec *x, int bit) {
    vec sums[VECTORS_ROTATED], differences[VECTORS_ROTATED];
#pragma GCC unroll 16
    for (int j = 0; j < VECTORS_ROTATED; j++) {
        vec other = partners(x, j, bit);
        sums[j] = x[j] + other, differences[j] = x[j] - other;
    }
#pragma GCC unroll 16
    for (int j = 0; j < VECTORS_ROTATED; j++) x[j] = sums[j] + partners(differences, j, 2 * bit);
}

/* Rotate DECODED values in place, in groups of 16, 64 or 256. */
static void rotate(float *values, idx group) {
    vec x[VECTORS_ROTATED];
    float factor = 1 / __builtin_sqrtf(group);
#pragma GCC unroll 16
    for (int j = 0; j < VECTORS_ROTATED; j++) x[j] = load(values + j * LANES) * factor;
    mix_fours(x, 1);
    mix_fours(x, 4);
    if (group > 16) mix_fours(x, 16);
    if (group > 64) mix_fours(x, 64);
#pragma GCC unroll 16
    for (int j = 0; j < VECTORS_ROTATED; j++) store(values + j * LANES, x[j]);
}
