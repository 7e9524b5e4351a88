/* `multiply_bytes` on Intel's matrix unit, for operands that are split into high and low bytes (split_bytes.h). */
#pragma once
#include "simd.h"

#include "amx_instructions.h"

#define TILE_ROWS 16

INLINE void arrange_columns(vec *words) {}

/* Registers 0 to 3 hold the sums. 4 and 5 hold the rows' high and low bytes, and 6 and 7 those of 16 columns. */
INLINE void multiply_bytes(idx words, const float *a, idx a_row, const float *b, const float *ahead,
                           ByteSums sums[TILE_ROWS][2]) {
    CLEAR_FIRST_FOUR_REGISTERS();
    for (const float *end = a + words; a < end; a += 2 * LANES, b += 2 * LANES * PANEL) {
        LOAD_REGISTER(4, a, 4 * a_row);
        LOAD_REGISTER(6, b, 4 * PANEL);
        ADD_PRODUCT(0, 4, 6);
        LOAD_REGISTER(7, b + LANES * PANEL, 4 * PANEL);
        ADD_PRODUCT(1, 4, 7);
        LOAD_REGISTER(5, a + LANES, 4 * a_row);
        ADD_PRODUCT(1, 5, 6);
        LOAD_REGISTER(7, b + LANES * PANEL + LANES, 4 * PANEL);
        ADD_PRODUCT(3, 4, 7);
        LOAD_REGISTER(6, b + LANES, 4 * PANEL);
        ADD_PRODUCT(2, 4, 6);
        ADD_PRODUCT(3, 5, 6);
        for (int line = 0; line < LANES; line++, ahead += 16) __builtin_prefetch(ahead, 0, 2);
    }
    STORE_REGISTER(0, &sums[0][0].high, sizeof sums[0]);
    STORE_REGISTER(1, &sums[0][0].mixed, sizeof sums[0]);
    STORE_REGISTER(2, &sums[0][1].high, sizeof sums[0]);
    STORE_REGISTER(3, &sums[0][1].mixed, sizeof sums[0]);
}
