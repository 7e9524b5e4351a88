/* The matrix product that every kernel is built on.
 *
 * The right-hand matrix is packed in panels of PANEL columns, laid out [panel][depth][PANEL].
 * The left-hand one is read in place. One tile of the result, TILE_ROWS by PANEL, stays in registers.
 *
 * In the int16 build both operands are quantized in runs of up to LONGEST_RUN values, and a 32-bit word holds two
 * values' worth of bits. A run is stored as its `terms` words and then SCALE_WORDS more, which begin with its scale. */
#pragma once
#include "prefetch.h"
#include "simd.h"
#include "threads.h"

#define PANEL (2 * LANES)
#define LONGEST_RUN 320 /* an outlier makes only the values of its own run less precise */

#if defined(INT16) && (defined(AMX) || defined(DOTPROD))
#define SPLIT_BYTES
#include "split_bytes.h"
#elif defined(INT16)
#include "int16.h"
#elif defined(INT8) && (defined(AMX) || defined(DOTPROD))
#include "byte_products.h"
#endif

#ifndef TILE_ROWS
#define TILE_ROWS 6
#endif

#ifndef AMX
#define begin_products()
#define end_products()
#endif

#ifdef INT16
#ifdef INNER_PRODUCT
#define SCALE_WORDS 2 /* the scale, and the correction of inner_product.h */
#else
#define SCALE_WORDS 1
#endif
#ifdef AMX
#define ROW_SCALE_WORDS 16 /* with this padding each run of a left-hand row starts a cache line */
#else
#define ROW_SCALE_WORDS SCALE_WORDS
#endif
#else
#define SCALE_WORDS 0
#define ROW_SCALE_WORDS 0
#define TERMS(values) (values)
#define RUN_UNIT(values) 32
#endif

/* A sum is cut into `count` runs of `length` values, which take `terms` words each.
 * `words` is the size of a whole column, and `row_words` that of a left-hand row. */
typedef struct {
    idx length, count, terms, words, row_words;
} Runs;

INLINE Runs runs_of(idx values) {
    idx length = even_piece(values, LONGEST_RUN, RUN_UNIT(values)), count = divide_up(values, length), terms = TERMS(length);
    if (!SCALE_WORDS) return (Runs){length, count, terms, values, values}; /* floats need no padding */
    return (Runs){length, count, terms, count * (terms + SCALE_WORDS), count * (terms + ROW_SCALE_WORDS)};
}

/* Left alone, GCC reloads the panel's row for every product rather than keeping it in registers. */
#ifdef AVX_REGISTERS
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x)
#endif

/* What a tile prefetches. */
typedef struct {
    Stream weights, activations;
} Ahead;

/* A turn of a tile's inner loop sums four words, and prefetches this many cache lines of each stream. */
#ifdef INNER_PRODUCT /* its tiles are twice as tall, so there are half as many turns */
#define WEIGHT_LINES 3
#define ACTIVATION_LINES 2
#else
#define WEIGHT_LINES divide_up(PANEL, LINE)
#define ACTIVATION_LINES 1
#endif

/* c (+)= a b for at most TILE_ROWS rows and one panel. The sum has `depth` words, not counting a scale after them. In `a`,
 * rows are `a_row` floats apart, and a row's words `a_step`. `ahead` may be NULL.
 * Inlining this, so that the strides are constants, is worth a tenth of the speed. */
INLINE void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                          idx c_row, int accumulate, Ahead *ahead);

#ifdef SPLIT_BYTES
/* `a_step` must be 1. This version reads TILE_ROWS rows of `a` whatever `rows` is, and prefetches only weights. */
INLINE void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                          idx c_row, int accumulate, Ahead *ahead) {
    ByteSums sums[TILE_ROWS][2];
    multiply_bytes(depth, a, a_row, b, ahead ? ahead->weights.address : b, sums);
#pragma GCC unroll 4
    for (int r = 0; r < TILE_ROWS; r++, c += c_row)
        for (int v = 0; v < 2 && r < rows; v++) {
            vec y = join_sums(sums[r][v].high, sums[r][v].mixed) * load(b + depth * PANEL + v * LANES) * a[r * a_row + depth];
            store(c + v * LANES, accumulate ? y + load(c + v * LANES) : y);
        }
}

#else
/* Add one word's products to a tile. `left` and `right` are the tile's sums for the two halves of the panel. */
INLINE void add_term(const int rows, const float *a, idx a_row, const float *b, vec *left, vec *right) {
    vec b_left = load(b), b_right = load(b + LANES);
    KEEP_IN_REGISTER(b_left);
    KEEP_IN_REGISTER(b_right);
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
#ifdef INT16
        vec x = splat_word(a + r * a_row);
        left[r] = add_pairs(left[r], x, b_left);
        right[r] = add_pairs(right[r], x, b_right);
#else
        vec x = splat(a[r * a_row]);
        left[r] += x * b_left;
        right[r] += x * b_right;
#endif
    }
}

/* The same for two neighbouring words. */
INLINE void add_two_terms(const int rows, const float *a, idx a_row, idx a_step, const float *b, vec *left, vec *right) {
#ifdef INNER_PRODUCT
    vec b0_left = load(b), b0_right = load(b + LANES), b1_left = load(b + PANEL), b1_right = load(b + PANEL + LANES);
    KEEP_IN_REGISTER(b0_left);
    KEEP_IN_REGISTER(b0_right);
    KEEP_IN_REGISTER(b1_left);
    KEEP_IN_REGISTER(b1_right);
    const float *lower = a + 6 * a_row;
    if (!__builtin_constant_p(a_row)) __asm__("" : "+r"(lower)); /* there are too few registers for 12 rows' offsets */
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        const float *word = (r < 6 ? a : lower) + r % 6 * a_row;
        vec a0 = splat_word(word), a1 = splat_word(word + a_step);
        left[r] = add_two_words(r, left[r], a0, a1, b0_left, b1_left);
        right[r] = add_two_words(r, right[r], a0, a1, b0_right, b1_right);
    }
#else
    add_term(rows, a, a_row, b, left, right);
    add_term(rows, a + a_step, a_row, b + PANEL, left, right);
#endif
}

INLINE void tile_of(const int rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                    idx c_row, int accumulate, Ahead *ahead) {
    vec left[TILE_ROWS] = {0}, right[TILE_ROWS] = {0};
#ifdef INNER_PRODUCT
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        const float *of_row = a + r * a_row + (depth + 1) * a_step, *of_columns = b + (depth + 1) * PANEL;
        left[r] = first_sums(r, of_row, of_columns), right[r] = first_sums(r, of_row, of_columns + LANES);
    }
#endif
    for (; depth >= 4; depth -= 4) {
        if (ahead) prefetch_turn(&ahead->weights, WEIGHT_LINES), prefetch_turn(&ahead->activations, ACTIVATION_LINES);
#pragma GCC unroll 2
        for (int k = 0; k < 2; k++, a += 2 * a_step, b += 2 * PANEL) add_two_terms(rows, a, a_row, a_step, b, left, right);
    }
    if (depth >= 2) add_two_terms(rows, a, a_row, a_step, b, left, right), a += 2 * a_step, b += 2 * PANEL;
    if (depth % 2) add_term(rows, a, a_row, b, left, right), a += a_step, b += PANEL;
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++, c += c_row) {
#ifdef INT16
        left[r] = __builtin_convertvector((ivec)left[r], vec) * load(b) * a[r * a_row];
        right[r] = __builtin_convertvector((ivec)right[r], vec) * load(b + LANES) * a[r * a_row];
#endif
        store(c, accumulate ? left[r] + load(c) : left[r]);
        store(c + LANES, accumulate ? right[r] + load(c + LANES) : right[r]);
    }
}

INLINE void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                          idx c_row, int accumulate, Ahead *ahead) {
#define WITH_ROWS(n) return tile_of(n, depth, a, a_row, a_step, b, c, c_row, accumulate, ahead)
    if (rows >= TILE_ROWS) WITH_ROWS(TILE_ROWS);
    if (rows >= 6) {
        tile_of(6, depth, a, a_row, a_step, b, c, c_row, accumulate, ahead);
        rows -= 6, a += 6 * a_row, c += 6 * c_row;
    }
    if (rows == 5) WITH_ROWS(5);
    if (rows == 4) WITH_ROWS(4);
    if (rows == 3) WITH_ROWS(3);
    if (rows == 2) WITH_ROWS(2);
    if (rows == 1) WITH_ROWS(1);
}
#endif

/* Transpose the first LANES of `rows` rows, which are `step` floats apart, into LANES columns of a float panel. Each row
 * has `count` values, which are multiplied by `factor`. Missing rows become zeros. */
INLINE void transpose_into_panel(const float *from, idx step, idx rows, idx count, float factor, float *to) {
    for (idx k = 0; k < count; k += LANES) {
        vec square[LANES];
        for (idx r = 0; r < LANES; r++) square[r] = r < rows ? load_some(from + r * step + k, count - k) : splat(0);
        transpose_square(square);
        for (idx i = 0; i < least(LANES, count - k); i++) store(to + (k + i) * PANEL, square[i] * factor);
    }
}

/* c = a b for a block that fits the second-level cache. Float sums run `depth_limit` terms at a time.
 * Meanwhile it prefetches `upcoming`. */
void NAMED(multiply_block)(idx rows, idx panels, idx values, idx depth_limit, const float *a, idx a_row,
                           const float *b, float *c, idx c_row, Upcoming *upcoming);

#ifdef INT16
/* Quantize one run, which is `count` rows, of a float panel. */
INLINE void quantize_panel(const float *from, idx count, idx terms, float *to) {
    for (idx half = 0; half < PANEL; half += LANES) quantize_columns(from + half, count, terms, PANEL, to + half);
}
#endif

/* Working memory for one kernel at a time; another caller waits. If it can't be allocated, the result is NULL, and there
 * is nothing to release. */
float *scratch_acquire(idx floats);
void scratch_release(void);
