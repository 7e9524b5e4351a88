/* Winograd's inner product (1968), which trades half of the multiplications for additions:
 *
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 *
 * Here a0 and a1 are neighbouring 32-bit words of a left-hand row, and b0 and b1 those of a right-hand column. A word
 * holds two 16-bit integers, so each product above is a dot product of two values: one `add_pairs` of int16.h.
 *
 * The last two terms depend on one operand each. Operands are quantized in runs, which are stretches of a row or a column
 * that share a scale (int16.h). The sum of such terms over a run is computed then. It is stored, negated, after the
 * run's scale, and is called the run's correction.
 *
 * AMD's cores have four vector pipes, of which only two multiply. With two rows in three computed this way, all four are
 * busy. The result is exactly that of the plain product, since 32-bit sums that wrap around still end at the right
 * value. Only a0 + b1 and a1 + b0 must fit 16 bits. A scale is set by the run's Euclidean norm, so one outlier could fill
 * all 16. int16.h therefore halves LARGEST_VALUE in this build. */
#pragma once
#include "simd.h"

#define TILE_ROWS 12 /* the core's issue width limits this method, and a taller tile needs fewer loads per product */

INLINE int trades_multiplications(int row) { return row % 3 != 2; }

/* Add as 16-bit integers. Here, as in int16.h, a `vec` carries the bits of integers. */
INLINE vec add_halves(vec a, vec b) {
    typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
    return (vec)((halves)a + (halves)b);
}

/* What the sums of one row of a tile start from, given the corrections of the row and of LANES columns. */
INLINE vec first_sums(int row, const float *of_row, const float *of_columns) {
    return trades_multiplications(row) ? (vec)((uvec)splat_word(of_row) + (uvec)load(of_columns)) : splat(0);
}

/* Add a0 b0 + a1 b1 to sums that began as `first_sums`. */
INLINE vec add_two_words(int row, vec sum, vec a0, vec a1, vec b0, vec b1) {
    if (trades_multiplications(row)) return add_pairs(sum, add_halves(a0, b1), add_halves(a1, b0));
    return add_pairs(add_pairs(sum, a0, b0), a1, b1);
}

/* Add the products of a row's neighbouring words, which lie along the lanes, to `sum`. */
INLINE vec add_neighbours(vec sum, vec words) {
    typedef uint64_t two_words __attribute__((vector_size(4 * LANES)));
    return add_pairs(sum, words, (vec)((two_words)words >> 32));
}

INLINE void store_row_correction(float *to, vec neighbours) {
    uvec sum = (uvec)neighbours;
    sum += SHUFFLE(sum, sum, FLIP_2); /* this adds up the even lanes; `add_neighbours` leaves the odd ones 0 */
    if (LANES > 4) sum += SHUFFLE(sum, sum, FLIP_4);
    if (LANES > 8) sum += SHUFFLE(sum, sum, FLIP_8);
    memcpy(to, &(uint32_t){-sum[0]}, 4);
}

/* The corrections of LANES columns, whose words are `step` floats apart. If `terms` is odd, the last word has no
 * neighbour. It is multiplied in the plain way, and needs no correction. */
INLINE vec column_corrections(const float *run, idx terms, idx step) {
    vec sums[2] = {splat(0), splat(0)};
    idx t = 0;
    for (; t + 4 <= terms; t += 4)
        for (int i = 0; i < 2; i++) sums[i] = add_pairs(sums[i], load(run + (t + 2 * i) * step), load(run + (t + 2 * i + 1) * step));
    if (t + 2 <= terms) sums[0] = add_pairs(sums[0], load(run + t * step), load(run + (t + 1) * step));
    return (vec)-((uvec)sums[0] + (uvec)sums[1]);
}
