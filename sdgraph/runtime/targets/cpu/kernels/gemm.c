#include "gemm.h"

idx panel_width(void) { return PANEL; }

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
