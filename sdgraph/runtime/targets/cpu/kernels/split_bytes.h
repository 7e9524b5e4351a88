/* 16-bit operands for the units that multiply only bytes. This file takes the place of int16.h in their builds.
 *
 * A value is stored as 256 * high + low, with two signed bytes. A product computes high * high, high * low and
 * low * high. It leaves out low * low, which is about as small as the rounding to 16 bits.
 *
 * The axis that a product sums over is cut into runs, and each run has a scale that its largest magnitude sets. A run with
 * NaN or infinity gets the scale NaN. The 32-bit sums can't overflow in runs of up to 65,536 values.
 *
 * Each GROUP of values is stored as LANES 32-bit words of high bytes, and then LANES words of low bytes. Word t has the
 * values t, t + LANES, t + 2 * LANES and t + 3 * LANES. `terms` is the number of a run's words, and its scale follows them. */
#pragma once
#include "byte_products.h"

#define GROUP (4 * LANES)
#define LARGEST_VALUE (127.0f * 256)
#define TERMS(values) (round_up(values, GROUP) / 2)
#define RUN_UNIT(values) GROUP /* a run's length is a multiple of this */

/* `join_sums` gives 1/256 of the true product. Each operand's stored scale is 16 times larger to make up for that. */
#define SCALE_FACTOR 16
INLINE vec join_sums(ivec high, ivec mixed) {
    return __builtin_convertvector(high, vec) * 256 + __builtin_convertvector(mixed, vec);
}

INLINE void split_values(const vec x[4], vec factor, vec *high, vec *low) {
    /* With 128 added, a value's upper byte is `high`, and its lower byte is `low` + 128. */
    uvec one = (uvec)to_words(x[0], x[1], factor, 128), two = (uvec)to_words(x[2], x[3], factor, 128);
    *high = (vec)((one >> 8 & 0x00ff00ff) | (two & 0xff00ff00));
    *low = (vec)(((one & 0x00ff00ff) | (two << 8 & 0xff00ff00)) ^ 0x80808080);
}

/* Write `count` values as `terms` words, padded with zeros. Return the scale. */
INLINE float split_run(const float *x, idx count, idx terms, float *to) {
    float scale = peak_of(x, count) * (1 / LARGEST_VALUE);
    for (idx i = 0; i < 2 * terms; i += GROUP, to += 2 * LANES) {
        vec values[4], high, low;
        for (int j = 0; j < 4; j++) values[j] = load_some(x + i + j * LANES, count - i - j * LANES);
        split_values(values, splat(1 / scale), &high, &low);
        store(to, high), store(to + LANES, low);
    }
    return scale * SCALE_FACTOR;
}

/* One run of each of `rows` left-hand rows. */
INLINE void quantize_runs(const float *x, idx step, idx rows, idx count, idx terms, float *to, idx to_step) {
    for (idx r = 0; r < rows; r++, x += step, to += to_step) to[terms] = split_run(x, count, terms, to);
}

/* One run of LANES columns, whose rows are `step` floats apart in `x` and in `to`. It may work in place. */
INLINE void encode_columns(const float *x, idx count, idx terms, idx step, vec scale, float *to) {
    vec factor = 1 / scale;
    for (idx i = 0; i < 2 * terms; i += GROUP) {
        vec words[2 * LANES], values[4];
        for (int t = 0; t < LANES; t++) {
            for (idx j = 0, at = i + t; j < 4; j++, at += LANES) values[j] = at < count ? load(x + at * step) : splat(0);
            split_values(values, factor, words + t, words + LANES + t);
        }
        arrange_columns(words), arrange_columns(words + LANES); /* see byte_products.h */
        for (int t = 0; t < 2 * LANES; t++) store(to + (i / 2 + t) * step, words[t]);
    }
    store(to + terms * step, scale * SCALE_FACTOR);
}

static void quantize_columns(const float *x, idx count, idx terms, idx step, float *to) {
    vec largest = splat(SMALLEST_PEAK), poison = splat(0);
    for (idx i = 0; i < count; i++) {
        vec value = load(x + i * step);
        largest = at_least(magnitude(value), largest), poison += value - value; /* NaN unless all are finite */
    }
    encode_columns(x, count, terms, step, largest * (1 / LARGEST_VALUE) + poison, to);
}
