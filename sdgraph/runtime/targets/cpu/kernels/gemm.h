/* The matrix product that every kernel is built on.
 *
 * The right-hand matrix is packed in panels of PANEL columns, laid out [panel][depth][PANEL].
 * The left-hand one is read in place. One tile of the result, TILE_ROWS by PANEL, stays in registers.
 *
 * In the int16 build both operands are quantized in runs of up to LONGEST_RUN values, and a 32-bit word holds two
 * values' worth of bits. A run is stored as its `terms` words and then its scale. */
#pragma once
#include "simd.h"
#include "threads.h"

#define PANEL (2 * LANES)
#define LONGEST_RUN 320 /* an outlier costs only its own run precision */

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
#define SCALE_WORDS 1
#ifdef AMX
#define ROW_SCALE_WORDS 16 /* with this padding each run of a left-hand row starts a cache line */
#else
#define ROW_SCALE_WORDS 1
#endif
#else
#define SCALE_WORDS 0
#define ROW_SCALE_WORDS 0
#define TERMS(values) (values)
#define RUN_UNIT(values) 32
#endif

/* How a sum is cut into equal runs. `words` is the size of a whole column, and `row_words` that of a left-hand row. */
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

/* c (+)= a b for at most TILE_ROWS rows and one panel. `ahead` is fetched meanwhile: a quarter of a panel.
 * Inlining this, so that the strides are constants, is worth a tenth of the speed. */
INLINE void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                          idx c_row, int accumulate, const float *ahead);

#ifdef SPLIT_BYTES
/* `a_step` must be 1. */
INLINE void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                          idx c_row, int accumulate, const float *ahead) {
    ByteSums sums[TILE_ROWS][2];
    multiply_bytes(depth, a, a_row, b, ahead, sums);
#pragma GCC unroll 4
    for (int r = 0; r < TILE_ROWS; r++, c += c_row)
        for (int v = 0; v < 2 && r < rows; v++) {
            vec y = join_sums(sums[r][v].high, sums[r][v].mixed) * load(b + depth * PANEL + v * LANES) * a[r * a_row + depth];
            store(c + v * LANES, accumulate ? y + load(c + v * LANES) : y);
        }
}

#else
INLINE void add_term(const int rows, const float *a, idx a_row, const float *b, vec *left, vec *right) {
    vec b_left = load(b), b_right = load(b + LANES);
    KEEP_IN_REGISTER(b_left);
    KEEP_IN_REGISTER(b_right);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
#ifdef INT16
        vec x = (vec)(((const int32_t *)a)[r * a_row] + (ivec){0});
        left[r] = add_pairs(left[r], x, b_left);
        right[r] = add_pairs(right[r], x, b_right);
#else
        vec x = splat(a[r * a_row]);
        left[r] += x * b_left;
        right[r] += x * b_right;
#endif
    }
}

INLINE void tile_of(const int rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                    idx c_row, int accumulate, const float *ahead) {
    vec left[TILE_ROWS] = {0}, right[TILE_ROWS] = {0};
    for (; depth >= 4; depth -= 4, ahead += PANEL) {
        for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(ahead + line, 0, 2);
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++, a += a_step, b += PANEL) add_term(rows, a, a_row, b, left, right);
    }
    for (; depth > 0; depth--, a += a_step, b += PANEL) add_term(rows, a, a_row, b, left, right);
#pragma GCC unroll 6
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
                          idx c_row, int accumulate, const float *ahead) {
#define WITH_ROWS(n) return tile_of(n, depth, a, a_row, a_step, b, c, c_row, accumulate, ahead)
    if (rows >= 6) WITH_ROWS(6);
    if (rows == 5) WITH_ROWS(5);
    if (rows == 4) WITH_ROWS(4);
    if (rows == 3) WITH_ROWS(3);
    if (rows == 2) WITH_ROWS(2);
    WITH_ROWS(1);
}
#endif

/* c = a b for a block that fits the second-level cache. Float sums run `depth_limit` terms at a time. */
void NAMED(multiply_block)(idx rows, idx panels, idx values, idx depth_limit, const float *a, idx a_row,
                           const float *b, float *c, idx c_row);

#ifdef INT16
/* A run of `count` rows of a float panel. */
INLINE void quantize_panel(const float *from, idx count, idx terms, float *to) {
    for (idx half = 0; half < PANEL; half += LANES) quantize_columns(from + half, count, terms, PANEL, to + half);
}
#endif

/* Working memory for one kernel at a time; NULL, and nothing to release, if there is none. */
float *scratch_acquire(idx floats);
void scratch_release(void);
