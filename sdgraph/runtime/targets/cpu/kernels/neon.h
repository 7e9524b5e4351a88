/* `multiply_bytes` on Arm, with the dot product instruction SDOT or, if I8MM is defined, the matrix instruction SMMLA.
 *
 * In the int16 build the operands are split into high and low bytes (split_bytes.h). In the int8 build they are plain
 * signed bytes, and only the `high` sums are used. */
#pragma once
#include <arm_neon.h>

#include "simd.h"

#ifdef INT8
#define TILE_ROWS 8
#define BYTE_PLANES 1
#else
#define TILE_ROWS 4
#define BYTE_PLANES 2
#endif

#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

INLINE int8x16_t bytes_at(const float *from) { return (int8x16_t)load(from); }

#ifdef I8MM
INLINE int8x16_t lower_halves(int8x16_t a, int8x16_t b) { return (int8x16_t)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE int8x16_t upper_halves(int8x16_t a, int8x16_t b) { return (int8x16_t)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }

/* SMMLA multiplies two rows by two columns, with two words of each. `words` has four words of four columns, one word
 * in each vector. Afterwards vector 2 * h + c has the words 2 * h and 2 * h + 1 of the columns 2 * c and 2 * c + 1. */
INLINE void arrange_columns(vec *words) {
    for (int t = 0; t < LANES; t += 2) {
        vec first = SHUFFLE(words[t], words[t + 1], FIRST_HALVES);
        words[t + 1] = SHUFFLE(words[t], words[t + 1], SECOND_HALVES), words[t] = first;
    }
}

INLINE void add_products(int32x4_t sums[TILE_ROWS][2][2], const float *a, idx a_row, const float *b) {
    UNROLLED(half, 2) {
        int8x16_t rows[TILE_ROWS / 2][2];
        UNROLLED(r, TILE_ROWS / 2) UNROLLED(plane, BYTE_PLANES) {
            const float *upper = a + 2 * r * a_row + plane * LANES + 2 * half;
            rows[r][plane] = vcombine_s8(vld1_s8((const int8_t *)upper), vld1_s8((const int8_t *)(upper + a_row)));
        }
        UNROLLED(v, 2) UNROLLED(c, 2) {
            const float *columns = b + (2 * half + c) * PANEL + v * LANES;
            UNROLLED(r, TILE_ROWS / 2) {
                int32x4_t *to = sums[2 * r + c][v]; /* a 2x2 block, until `order_sums` */
                to[0] = vmmlaq_s32(to[0], rows[r][0], bytes_at(columns));
                if (BYTE_PLANES == 1) continue;
                to[1] = vmmlaq_s32(to[1], rows[r][1], bytes_at(columns));
                to[1] = vmmlaq_s32(to[1], rows[r][0], bytes_at(columns + LANES * PANEL));
            }
        }
    }
}

/* Turn two 2x2 blocks that are side by side into two rows. */
INLINE void order_sums(int32x4_t *first, int32x4_t *second) {
    int8x16_t left = (int8x16_t)*first, right = (int8x16_t)*second;
    *first = (int32x4_t)lower_halves(left, right), *second = (int32x4_t)upper_halves(left, right);
}

#else
INLINE void arrange_columns(vec *words) {}
INLINE void order_sums(int32x4_t *first, int32x4_t *second) {}

/* SDOT multiplies one word of a row by one word of each of four columns. The word's lane must be a literal number. */
#define ADD_WORD(lane)                                                                        \
    UNROLLED(v, 2) {                                                                          \
        const float *columns = b + lane * PANEL + v * LANES;                                  \
        UNROLLED(r, TILE_ROWS) {                                                              \
            int32x4_t *to = sums[r][v];                                                       \
            to[0] = vdotq_laneq_s32(to[0], bytes_at(columns), rows[r][0], lane);              \
            if (BYTE_PLANES == 1) continue;                                                   \
            to[1] = vdotq_laneq_s32(to[1], bytes_at(columns), rows[r][1], lane);              \
            to[1] = vdotq_laneq_s32(to[1], bytes_at(columns + LANES * PANEL), rows[r][0], lane); \
        }                                                                                     \
    }

INLINE void add_products(int32x4_t sums[TILE_ROWS][2][2], const float *a, idx a_row, const float *b) {
    int8x16_t rows[TILE_ROWS][2];
    UNROLLED(r, TILE_ROWS) UNROLLED(plane, BYTE_PLANES) rows[r][plane] = bytes_at(a + r * a_row + plane * LANES);
    ADD_WORD(0) ADD_WORD(1) ADD_WORD(2) ADD_WORD(3)
}
#endif

INLINE void multiply_bytes(idx words, const float *a, idx a_row, const float *b, const float *ahead,
                           ByteSums result[TILE_ROWS][2]) {
    const idx step = BYTE_PLANES * LANES;
    int32x4_t sums[TILE_ROWS][2][2];
    UNROLLED(r, TILE_ROWS) UNROLLED(v, 2) sums[r][v][0] = sums[r][v][1] = vdupq_n_s32(0);
    for (const float *end = a + words; a < end; a += step, b += step * PANEL, ahead += step * PANEL / 4) {
        __builtin_prefetch(ahead, 0, 2);
        add_products(sums, a, a_row, b);
    }
    UNROLLED(r, TILE_ROWS / 2) UNROLLED(v, 2) UNROLLED(plane, BYTE_PLANES)
        order_sums(&sums[2 * r][v][plane], &sums[2 * r + 1][v][plane]);
    UNROLLED(r, TILE_ROWS) UNROLLED(v, 2) result[r][v] = (ByteSums){(ivec)sums[r][v][0], (ivec)sums[r][v][1]};
}
