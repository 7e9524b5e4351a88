/* A linear layer, with its bias, its GEGLU gate and a residual applied while the block is in cache. */
#include "gemm.h"

#define BLOCK_ROWS 96
#define BLOCK_COLUMNS 640
#define BLOCK_DEPTH 640

/* `count` columns from `left` on, of the panel that starts at output `first`. It is padded with zeros. */
static void transpose(const float *weight, idx outputs, idx depth, idx first, idx left, idx count, float *to) {
    for (idx half = 0; half < PANEL; half += LANES)
        transpose_into_panel(weight + (first + half) * depth + left, depth, outputs - first - half, count, 1, to + half);
}

typedef struct {
    const float *weight;
    float *packed;
    idx outputs, depth;
} Packing;

/* A task is one run of one panel. */
static void pack_runs(const void *arguments, idx task, idx end, idx thread) {
    const Packing p = *(const Packing *)arguments;
    const Runs runs = runs_of(p.depth);
    for (; task < end; task++) {
        idx first = task / runs.count * PANEL, run = task % runs.count;
        idx left = run * runs.length, count = least(runs.length, p.depth - left);
        float *to = p.packed + first * runs.words + run * (runs.terms + SCALE_WORDS) * PANEL;
#ifdef INT16
        float floats[LONGEST_RUN * PANEL];
        transpose(p.weight, p.outputs, p.depth, first, left, count, floats);
        quantize_panel(floats, count, runs.terms, to);
#else
        transpose(p.weight, p.outputs, p.depth, first, left, count, to);
#endif
    }
}

/* From [outputs][depth] to panels. */
EXPORT idx NAMED(pack_linear)(const float *weight, float *packed, idx outputs, idx depth, idx threads) {
    idx tasks = divide_up(outputs, PANEL) * runs_of(depth).count;
    run_tasks(pack_runs, &(Packing){weight, packed, outputs, depth}, tasks, STATIC, threads_for(outputs * depth, threads));
    return 0;
}

typedef struct {
    const float *x, *packed, *bias, *residual;
    float *out, *scratch;
    idx rows, outputs, depth, gated;
    Blocks blocks;
    idx stride, quantized_stride; /* of the rows of a block of the result, and of the quantized input */
} Layer;

/* Add the bias, the gate and the residual to a block of products, and write it to the layer's output. */
INLINE void write_block(const Layer l, const float *block, idx top, idx left, idx rows, idx columns) {
    for (idx r = 0; r < rows; r++)
        for (idx j = 0; j < columns; j += LANES) {
            idx at = (top + r) * l.outputs + left + j;
            vec y = load(block + r * l.stride + j);
            if (l.bias) y += load_some(l.bias + left + j, columns - j);
            if (l.gated) {
                vec gate = load(block + r * l.stride + l.blocks.width + j);
                y *= gelu(l.bias ? gate + load(l.bias + l.outputs + left + j) : gate);
            }
            if (l.residual) y += load_some(l.residual + at, columns - j);
            store_some(l.out + at, y, columns - j);
        }
}

static void compute_blocks(const void *arguments, idx first, idx end, idx thread) {
    const Layer l = *(const Layer *)arguments;
    const Runs runs = runs_of(l.depth);
    idx height = l.blocks.height, width = l.blocks.width;
    float *block = l.scratch + thread * height * (l.stride + l.quantized_stride);
    for (idx task = first; task < end; task++) {
        idx top = task / l.blocks.across * height, left = task % l.blocks.across * width;
        idx rows = least(height, l.rows - top), columns = least(width, l.outputs - left);
#ifdef INT16
        float *a = block + height * l.stride;
        idx a_row = l.quantized_stride, has_new_rows = task == first || left == 0;
        for (idx r = 0; r < rows && has_new_rows; r++)
            for (idx run = 0, k = 0; run < runs.count; run++, k += runs.length)
                quantize_runs(l.x + (top + r) * l.depth + k, 0, 1, least(runs.length, l.depth - k), runs.terms,
                              a + r * a_row + run * (runs.terms + ROW_SCALE_WORDS), 0);
#else
        const float *a = l.x + top * l.depth;
        idx a_row = l.depth;
#endif
        /* While the block is multiplied, prefetch what `write_block` touches, and the next block's input. */
        Upcoming upcoming = {0};
        if (l.residual) add_region(&upcoming, (Region){l.residual + top * l.outputs + left, rows, columns, l.outputs});
        add_region(&upcoming, (Region){l.out + top * l.outputs + left, rows, columns, l.outputs});
        idx next_rows = left + width < l.outputs ? 0 : least(height, l.rows - top - rows);
        add_region(&upcoming, (Region){l.x + (top + rows) * l.depth, next_rows, l.depth, l.depth});
        for (idx half = 0; half <= l.gated; half++)
            NAMED(multiply_block)(rows, divide_up(columns, PANEL), l.depth, BLOCK_DEPTH, a, a_row,
                                  l.packed + (half * l.outputs + left) * runs.words, block + half * width, l.stride,
                                  &upcoming);
        write_block(l, block, top, left, rows, columns);
    }
}

/* If `gated`, the weight has 2 * outputs rows, and the result is its first half times the GELU of its second. */
EXPORT idx NAMED(linear)(const float *x, const float *packed, const float *bias, const float *residual, float *out,
                         idx rows, idx outputs, idx depth, idx gated, idx threads) {
    threads = threads_for(rows * outputs * depth, threads);
    /* A block must fetch its weights, and fetch and quantize its rows. */
    Axis down = {rows, BLOCK_ROWS, TILE_ROWS, 8}, across = {outputs, BLOCK_COLUMNS >> gated, PANEL, 24 >> gated};
    Layer l = {x, packed, bias, residual, out, NULL, rows, outputs, depth, gated, split_into_blocks(1, down, across, threads)};
    l.stride = (l.blocks.width << gated) + 16; /* the padding spreads the rows over the cache's sets */
    l.quantized_stride = SCALE_WORDS ? round_up(runs_of(depth).row_words, 32) + 16 : 0;
    if (!(l.scratch = scratch_acquire(threads * l.blocks.height * (l.stride + l.quantized_stride)))) return 1;
    run_tasks(compute_blocks, &l, l.blocks.down * l.blocks.across, GUIDED, threads);
    scratch_release();
    return 0;
}
