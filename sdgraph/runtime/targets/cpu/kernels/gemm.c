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
    idx tiles = divide_up(rows, TILE_ROWS), turns = most(1, (piece - SCALE_WORDS) / 4); /* of a tile's inner loop */
    /* Each tile prefetches this many floats of the next panel, and this many of `upcoming`. The latter is twice the
     * average that would cover `upcoming`, because many slices are cut short by the end of a row. */
    idx weight_floats = least(divide_up(piece * PANEL, tiles), turns * WEIGHT_LINES * LINE);
    idx weight_step = divide_up(weight_floats, turns);
    idx average = upcoming->floats / (tiles * panels * divide_up(depth, piece));
    idx upcoming_floats = least(most(2 * average, turns * LINE), turns * ACTIVATION_LINES * LINE);
    begin_products();
    for (idx k = 0; k < depth; k += piece, a += piece - SCALE_WORDS + ROW_SCALE_WORDS) {
        idx terms = least(piece, depth - k) - SCALE_WORDS;
        for (idx p = 0; p < panels; p++) {
            const float *panel = b + (p * depth + k) * PANEL;
            /* The panel that is needed next. After the last one comes the first of the caller's next block. */
            const float *next = p + 1 < panels ? panel + depth * PANEL
                                : k + piece < depth ? b + (k + piece) * PANEL : b + panels * depth * PANEL;
            for (idx r = 0, tile = 0; r < rows; r += TILE_ROWS, tile++) {
                Stream weights = {next + tile * weight_floats, weight_step};
                Ahead ahead = {weights, next_slice(upcoming, upcoming_floats, turns, panel)};
                multiply_tile(rows - r, terms, a + r * a_row, a_row, 1, panel, c + r * c_row + p * PANEL, c_row, k > 0,
                              &ahead);
            }
        }
    }
    end_products();
}
