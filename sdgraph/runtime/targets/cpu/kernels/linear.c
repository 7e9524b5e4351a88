/* A linear layer, with its bias, its GEGLU gate and a residual applied while the block is in cache. */
#include "gemm.h"

#define BLOCK_ROWS 96
#define BLOCK_COLUMNS 640
#define BLOCK_DEPTH 640

/* From [outputs][depth] to panels, the last one padded with zeros. */
idx pack_linear(const float *weight, float *packed, idx outputs, idx depth, idx threads) {
#pragma omp parallel for num_threads(threads_for(outputs * depth, threads))
    for (idx first = 0; first < outputs; first += PANEL)
        for (idx k0 = 0; k0 < depth; k0 += 64)
            for (idx j = 0; j < PANEL; j++)
                for (idx k = k0; k < least(k0 + 64, depth); k++)
                    packed[first * depth + k * PANEL + j] = first + j < outputs ? weight[(first + j) * depth + k] : 0;
    return 0;
}

/* If `gated`, the weight has 2 * outputs rows, and the result is its first half times the GELU of its second. */
idx linear(const float *x, const float *packed, const float *bias, const float *residual, float *out, idx rows,
           idx outputs, idx depth, idx gated, idx threads) {
    threads = threads_for(rows * outputs * depth, threads);
    idx height = even_piece(rows, BLOCK_ROWS, TILE_ROWS), row_blocks = divide_up(rows, height);
    idx widest = least(BLOCK_COLUMNS >> gated, round_up(divide_up(outputs, divide_up(2 * threads, row_blocks)), PANEL));
    idx width = even_piece(outputs, widest, PANEL), column_blocks = divide_up(outputs, width);
    idx stride = (width << gated) + 16; /* the padding spreads the rows over the cache's sets */
    float *scratch = scratch_acquire(threads * height * stride);
    if (!scratch) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (idx task = 0; task < row_blocks * column_blocks; task++) {
        idx top = task / column_blocks * height, left = task % column_blocks * width;
        idx count = least(height, rows - top), columns = least(width, outputs - left);
        float *block = scratch + omp_get_thread_num() * height * stride;
        for (idx half = 0; half <= gated; half++)
            multiply_block(count, divide_up(columns, PANEL), depth, BLOCK_DEPTH, x + top * depth, depth,
                           packed + (half * outputs + left) * depth, block + half * width, stride);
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
