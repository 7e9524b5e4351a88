#include "gemm.h"

#ifndef INT16
EXPORT idx panel_width(void) { return PANEL; }
#endif

EXPORT idx NAMED(words)(idx values) { return runs_of(values).words; }

void NAMED(multiply_block)(idx rows, idx panels, idx values, idx depth_limit, const float *a, idx a_row,
                           const float *b, float *c, idx c_row, Upcoming *upcoming) {
#ifdef INT16
    idx depth = runs_of(values).words, piece = runs_of(values).terms + SCALE_WORDS;
#else
    idx depth = values, piece = even_piece(depth, depth_limit, 4);
#endif
    /* The floats that one tile prefetches. Activations go at twice the even rate, since a piece ends with its row. */
    idx tiles = divide_up(rows, TILE_ROWS), turns = most(1, (piece - SCALE_WORDS) / 4);
    idx weights = least(divide_up(piece * PANEL, tiles), turns * WEIGHT_LINES * LINE), weight_step = divide_up(weights, turns);
    idx activations = 2 * upcoming->floats / (tiles * panels * divide_up(depth, piece));
    activations = least(most(activations, turns * LINE), turns * ACTIVATION_LINES * LINE);
    begin_products();
    for (idx k = 0; k < depth; k += piece, a += piece - SCALE_WORDS + ROW_SCALE_WORDS) {
        idx terms = least(piece, depth - k) - SCALE_WORDS;
        for (idx p = 0; p < panels; p++) {
            const float *panel = b + (p * depth + k) * PANEL;
            /* Weights come from main memory, so each tile prefetches a part of the panel that is needed next. */
            const float *next = p + 1 < panels ? panel + depth * PANEL
                                : k + piece < depth ? b + (k + piece) * PANEL : b + panels * depth * PANEL;
            for (idx r = 0, tile = 0; r < rows; r += TILE_ROWS, tile++) {
                Ahead ahead = {{next + tile * weights, weight_step}, next_piece(upcoming, activations, 1.0f / turns, panel)};
                multiply_tile(rows - r, terms, a + r * a_row, a_row, 1, panel, c + r * c_row + p * PANEL, c_row, k > 0,
                              &ahead);
            }
        }
    }
    end_products();
}
