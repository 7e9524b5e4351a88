/* A linear layer, with its bias, its GEGLU gate and a residual applied while the block is in cache. */
#include "gemm.h"

#define BLOCK_ROWS 96
#define BLOCK_COLUMNS 640
#define BLOCK_DEPTH 640

/* `count` columns from `left` on, of the panel that starts at output `first`. It is padded with zeros. */
static void transpose(const float *weight, idx outputs, idx depth, idx first, idx left, idx count, float *to) {
    for (idx half = 0; half < PANEL; half += LANES)
        for (idx k = 0; k < count; k += LANES) {
            vec square[LANES];
            for (idx j = 0, row = first + half; j < LANES; j++, row++)
                square[j] = row < outputs ? load_some(weight + row * depth + left + k, count - k) : splat(0);
            transpose_square(square);
            for (idx i = 0; i < least(LANES, count - k); i++) store(to + (k + i) * PANEL + half, square[i]);
        }
}

/* From [outputs][depth] to panels. */
idx NAMED(pack_linear)(const float *weight, float *packed, idx outputs, idx depth, idx threads) {
#pragma omp parallel for num_threads(threads_for(outputs * depth, threads))
    for (idx first = 0; first < outputs; first += PANEL) {
        float *to = packed + first * WORDS(depth);
#ifdef INT16
        float run[LONGEST_RUN * PANEL];
        for (idx terms = runs_of(depth).terms, k = 0; k < depth; k += 2 * terms, to += (terms + 1) * PANEL) {
            transpose(weight, outputs, depth, first, k, least(2 * terms, depth - k), run);
            quantize_panel(run, least(2 * terms, depth - k), terms, to);
        }
#else
        transpose(weight, outputs, depth, first, 0, depth, to);
#endif
    }
    return 0;
}

/* If `gated`, the weight has 2 * outputs rows, and the result is its first half times the GELU of its second. */
idx NAMED(linear)(const float *x, const float *packed, const float *bias, const float *residual, float *out,
                  idx rows, idx outputs, idx depth, idx gated, idx threads) {
    threads = threads_for(rows * outputs * depth, threads);
    idx height = even_piece(rows, BLOCK_ROWS, TILE_ROWS), row_blocks = divide_up(rows, height);
    idx widest = least(BLOCK_COLUMNS >> gated, round_up(divide_up(outputs, divide_up(2 * threads, row_blocks)), PANEL));
    idx width = even_piece(outputs, widest, PANEL), column_blocks = divide_up(outputs, width);
    idx stride = (width << gated) + 16; /* the padding spreads the rows over the cache's sets */
    idx words = WORDS(depth), quantized_row_floats = SCALE_WORDS * (round_up(words, 32) + 16), quantized_top = -1;
    float *scratch = scratch_acquire(threads * height * (stride + quantized_row_floats));
    if (!scratch) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) firstprivate(quantized_top)
    for (idx task = 0; task < row_blocks * column_blocks; task++) {
        idx top = task / column_blocks * height, left = task % column_blocks * width;
        idx count = least(height, rows - top), columns = least(width, outputs - left);
        float *block = scratch + omp_get_thread_num() * height * (stride + quantized_row_floats);
#ifdef INT16
        float *a = block + height * stride;
        idx a_row = quantized_row_floats;
        for (idx r = 0; r < count && quantized_top != top; r++)
            quantize_row(x + (top + r) * depth, runs_of(depth), a + r * a_row);
        quantized_top = top;
#else
        const float *a = x + top * depth;
        idx a_row = depth;
#endif
        for (idx half = 0; half <= gated; half++)
            NAMED(multiply_block)(count, divide_up(columns, PANEL), depth, BLOCK_DEPTH, a, a_row,
                                  packed + (half * outputs + left) * words, block + half * width, stride);
        for (idx r = 0; r < count; r++)
            for (idx j = 0; j < columns; j += LANES) {
                idx at = (top + r) * outputs + left + j;
                vec y = load(block + r * stride + j);
                if (bias) y += load_some(bias + left + j, columns - j);
                if (gated) {
                    vec gate = load(block + r * stride + width + j);
                    y *= gelu(bias ? gate + load(bias + outputs + left + j) : gate);
                }
                if (residual) y += load_some(residual + at, columns - j);
                store_some(out + at, y, columns - j);
            }
    }
    scratch_release();
    return 0;
}
