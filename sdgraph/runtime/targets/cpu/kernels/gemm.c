#include "gemm.h"

#ifndef INT16
EXPORT idx panel_width(void) { return PANEL; }
#endif

EXPORT idx NAMED(words)(idx values) { return runs_of(values).words; }

void NAMED(multiply_block)(idx rows, idx panels, idx values, idx depth_limit, const float *a, idx a_row,
                           const float *b, float *c, idx c_row) {
#ifdef INT16
    idx depth = runs_of(values).words, piece = runs_of(values).terms + SCALE_WORDS;
#else
    idx depth = values, piece = even_piece(depth, depth_limit, 4);
#endif
    begin_products();
    for (idx k = 0; k < depth; k += piece, a += piece - SCALE_WORDS + ROW_SCALE_WORDS) {
        idx terms = least(piece, depth - k) - SCALE_WORDS;
        for (idx p = 0; p < panels; p++) {
            const float *panel = b + (p * depth + k) * PANEL;
            /* Weights come from main memory, so the first four tiles fetch the panel that is needed next. */
            const float *next = p + 1 < panels ? panel + depth * PANEL
                                : k + piece < depth ? b + (k + piece) * PANEL : b + panels * depth * PANEL;
            for (idx r = 0, tile = 0; r < rows; r += TILE_ROWS, tile++) {
                const float *ahead = tile < 4 ? next + tile * (terms / 4) * PANEL : panel;
                multiply_tile(rows - r, terms, a + r * a_row, a_row, 1, panel, c + r * c_row + p * PANEL, c_row, k > 0,
                              ahead);
            }
        }
    }
    end_products();
}
