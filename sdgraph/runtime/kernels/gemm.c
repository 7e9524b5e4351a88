#include "gemm.h"

idx panel_width(void) { return PANEL; }

INLINE void tile_of(const int rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c,
                    idx c_row, int accumulate, const float *ahead) {
    vec left[TILE_ROWS] = {0}, right[TILE_ROWS] = {0};
#define ONE_TERM                                           \
    {                                                      \
        vec b_left = load(b), b_right = load(b + LANES);   \
        _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++) { \
            vec x = splat(a[r * a_row]);                   \
            left[r] += x * b_left;                         \
            right[r] += x * b_right;                       \
        }                                                  \
        a += a_step, b += PANEL;                           \
    }
    for (; depth >= 4; depth -= 4, ahead += PANEL) {
        for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(ahead + line, 0, 2);
        ONE_TERM ONE_TERM ONE_TERM ONE_TERM
    }
    for (; depth > 0; depth--) ONE_TERM
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++, c += c_row) {
        store(c, accumulate ? left[r] + load(c) : left[r]);
        store(c + LANES, accumulate ? right[r] + load(c + LANES) : right[r]);
    }
}

void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c, idx c_row,
                   int accumulate, const float *ahead) {
#define WITH_ROWS(n) return tile_of(n, depth, a, a_row, a_step, b, c, c_row, accumulate, ahead)
    if (rows >= 6) WITH_ROWS(6);
    if (rows == 5) WITH_ROWS(5);
    if (rows == 4) WITH_ROWS(4);
    if (rows == 3) WITH_ROWS(3);
    if (rows == 2) WITH_ROWS(2);
    WITH_ROWS(1);
}

void multiply_block(idx rows, idx panels, idx depth, idx depth_limit, const float *a, idx a_row, const float *b,
                    float *c, idx c_row) {
    idx piece = even_piece(depth, depth_limit, 4);
    for (idx k = 0; k < depth; k += piece) {
        idx terms = least(piece, depth - k);
        for (idx p = 0; p < panels; p++) {
            const float *panel = b + (p * depth + k) * PANEL;
            /* Weights come from main memory, so the first four tiles fetch the panel that is needed next. */
            const float *next = p + 1 < panels ? panel + depth * PANEL
                                : k + piece < depth ? b + (k + piece) * PANEL : b + panels * depth * PANEL;
            for (idx r = 0, tile = 0; r < rows; r += TILE_ROWS, tile++) {
                const float *ahead = tile < 4 ? next + tile * (terms / 4) * PANEL : panel;
                multiply_tile(rows - r, terms, a + r * a_row + k, a_row, 1, panel, c + r * c_row + p * PANEL, c_row,
                              k > 0, ahead);
            }
        }
    }
}
