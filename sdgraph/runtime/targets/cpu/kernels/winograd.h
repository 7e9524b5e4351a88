/* A 3x3 convolution with padding 1 by Winograd's method, for the SIDE and transforms of the including file.
 *
 * Each input tile and each kernel become POINTS values. The sum over channels is then POINTS matrix
 * products, and their results turn into an output tile of SIDE by SIDE pixels. */
#include "gemm.h"
#include "picture.h"

#define SPAN (SIDE + 2)
#define POINTS (SPAN * SPAN)
#define CHUNK_TILES 96
#define OWN_CHUNK_TILES 72
#define WEIGHTS_TO_WORK_ALONE (320 * 320)
#define BLOCK_COLUMNS 320
#define BLOCK_DEPTH 160 /* short sums round less, and the output transform magnifies their error */

/* `count` channels from `left` on, of the panel that starts at output `first`. Points are `plane` floats apart. */
static void transform_panel(const float *weight, idx outputs, idx channels, idx first, idx left, idx count, float *to,
                            idx plane) {
    for (idx c0 = 0; c0 < count; c0 += LANES) {
        idx present = least(LANES, count - c0);
        vec taps[2][9 * LANES], u[POINTS][LANES][2];
        for (idx half = 0; half < 2; half++)
            for (idx k = 0; k < 9 * LANES; k += LANES) {
                for (idx j = 0, o = first + half * LANES; j < LANES; j++, o++) {
                    const float *from = weight + (o * channels + left + c0) * 9 + k;
                    taps[half][k + j] = o < outputs ? load_some(from, 9 * present - k) : splat(0);
                }
                transpose_square(taps[half] + k);
            }
        for (idx c = 0; c < present; c++)
            for (int half = 0; half < 2; half++) {
                vec rows[3 * SPAN];
                for (int x = 0; x < 3; x++) transform_kernel(taps[half] + 9 * c + x, 3, rows + x, 3);
                for (int y = 0; y < SPAN; y++) transform_kernel(rows + 3 * y, 1, &u[SPAN * y][c][half], 2 * LANES);
            }
        for (int point = 0; point < POINTS; point++)
            memcpy(to + point * plane + c0 * PANEL, u[point], present * PANEL * sizeof(float));
    }
}

typedef struct {
    const float *weight;
    float *packed, *scratch;
    idx outputs, channels;
} Packing;

/* The floats between two points of one run of a panel, before the run is quantized. */
INLINE idx unquantized_plane(Runs runs) { return runs.length * PANEL + 16; }

/* A task is one run of channels of one panel. */
static void pack_runs(const void *arguments, idx task, idx end, idx thread) {
    const Packing p = *(const Packing *)arguments;
    const Runs runs = runs_of(p.channels);
    idx matrix = round_up(p.outputs, PANEL) * runs.words;
    for (; task < end; task++) {
        idx first = task / runs.count * PANEL, run = task % runs.count;
        idx left = run * runs.length, count = least(runs.length, p.channels - left);
        float *to = p.packed + first * runs.words + run * (runs.terms + SCALE_WORDS) * PANEL;
#ifdef INT16
        idx plane = unquantized_plane(runs);
        float *floats = p.scratch + thread * POINTS * plane;
        transform_panel(p.weight, p.outputs, p.channels, first, left, count, floats, plane);
        for (int point = 0; point < POINTS; point++)
            quantize_panel(floats + point * plane, count, runs.terms, to + point * matrix);
#else
        transform_panel(p.weight, p.outputs, p.channels, first, left, count, to, matrix);
#endif
    }
}

/* From [outputs][channels][3][3] to [POINTS][panels][words][PANEL]. */
EXPORT idx PACK(const float *weight, float *packed, idx outputs, idx channels, idx threads) {
    const Runs runs = runs_of(channels);
    threads = threads_for(round_up(outputs, PANEL) * runs.words * POINTS, threads);
    float *scratch = scratch_acquire(SCALE_WORDS ? threads * POINTS * unquantized_plane(runs) : 1);
    if (!scratch) return 1;
    const Packing packing = {weight, packed, scratch, outputs, channels};
    run_tasks(pack_runs, &packing, divide_up(outputs, PANEL) * runs.count, STATIC, threads);
    scratch_release();
    return 0;
}

typedef struct {
    idx sample, top, left;
} Tile;

INLINE Tile tile_at(const Picture *in, idx number) {
    idx down = divide_up(in->height, SIDE), across = divide_up(in->width, SIDE);
    return (Tile){number / (down * across), number / across % down * SIDE, number % across * SIDE};
}

/* The channels from `left` to `right`. */
INLINE void transform_tile(const Picture *in, const float **pixels, idx sample, idx left, idx right, float *to,
                           idx plane) {
    idx next_tile = (SIDE >> in->doubled) * in->channels;
    for (idx c = left; c < right; c += LANES, to += LANES) {
        Affine affine = affine_at(in, sample, c);
        vec d[POINTS], columns[POINTS];
        for (int i = 0; i < POINTS; i++) {
            if (i % SPAN >= 2 && pixels[i]) __builtin_prefetch(pixels[i] + next_tile + c, 0, PREFETCH_LOCALITY);
            d[i] = read_channels(in, pixels[i], c, affine);
        }
        for (int y = 0; y < SPAN; y++) transform_input(d + SPAN * y, columns + y, SPAN);
        for (int x = 0; x < SPAN; x++)
            transform_input(columns + SPAN * x, (vec *)(to + x * plane), SPAN * plane / LANES);
    }
}

/* Transform one run of a tile's channels. `row` is the start of the tile's row in the matrix of the first point. */
INLINE void read_tile(const Picture *in, Tile tile, Runs runs, idx run, float *row, idx plane) {
    const float *pixels[POINTS];
    for (int i = 0; i < POINTS; i++)
        pixels[i] = pixel_at(in, tile.sample, tile.top + i / SPAN - 1, tile.left + i % SPAN - 1);
    idx left = run * runs.length, count = least(runs.length, in->channels - left);
    float *to = row + run * (runs.terms + ROW_SCALE_WORDS);
#ifdef INT16
    vec floats[POINTS * LONGEST_RUN / LANES];
    transform_tile(in, pixels, tile.sample, left, left + count, (float *)floats, round_up(count, LANES));
    quantize_runs((float *)floats, round_up(count, LANES), POINTS, count, runs.terms, to, plane);
#else
    transform_tile(in, pixels, tile.sample, left, left + count, to, plane);
#endif
}

typedef struct {
    float *pixels;
    const float *bias, *sample_bias, *residual;
    idx channels;
} Result;

/* The output channels from `left` to `right`. */
INLINE void write_tile(const Picture *in, Tile tile, const float *from, idx plane, Result out, idx left, idx right) {
    idx outputs = out.channels;
    idx rows = least(SIDE, in->height - tile.top), columns = least(SIDE, in->width - tile.left);
    idx corner = ((tile.sample * in->height + tile.top) * in->width + tile.left) * outputs;
    for (idx c = left; c < right; c += LANES) {
        vec half[SIDE * SPAN], y[SIDE], offset = out.bias ? load_some(out.bias + c, outputs - c) : splat(0);
        if (out.sample_bias) offset += load_some(out.sample_bias + tile.sample * outputs + c, outputs - c);
        for (int x = 0; x < SPAN; x++)
            transform_output((const vec *)(from + x * plane + c), SPAN * plane / LANES, half + x, SPAN);
        for (idx row = 0; row < rows; row++) {
            transform_output(half + SPAN * row, 1, y, 1);
            for (idx x = 0; x < columns; x++) {
                idx at = corner + (row * in->width + x) * outputs + c;
                vec value = y[x] + offset;
                __builtin_prefetch(out.pixels + at + SIDE * outputs, 1, PREFETCH_LOCALITY);
                if (out.residual) __builtin_prefetch(out.residual + at + SIDE * outputs, 0, PREFETCH_LOCALITY);
                if (out.residual) value += load_some(out.residual + at, outputs - c);
                store_some(out.pixels + at, value, outputs - c);
            }
        }
    }
}

/* Rows and planes are an odd number of cache lines apart, or they would evict each other. */
INLINE idx row_floats(idx channels) { return round_up(channels, 32) + 16; }
INLINE idx plane_floats(idx tiles, idx channels) { return tiles * row_floats(channels) + 16; }

/* The tiles are convolved a chunk at a time, in three steps: `read_tiles`, `multiply_points` and `write_tiles`. */
typedef struct {
    Picture in;
    Result out;
    const float *packed;
    Runs runs;
    idx tiles, chunk, padded; /* all tiles; those of a full chunk; the output channels, rounded up to whole panels */
    idx v_row, v_plane, m_row, m_plane;
    float *v, *m;     /* the chunk's transformed inputs, and their products: [POINTS][chunk][channels] */
    idx first, count; /* the chunk's tiles */
    Blocks blocks;    /* how the step that is running is split */
} Convolution;

static void read_tiles(const void *arguments, idx task, idx end, idx thread) {
    const Convolution c = *(const Convolution *)arguments;
    for (; task < end; task++) {
        idx t = task / c.runs.count;
        read_tile(&c.in, tile_at(&c.in, c.first + t), c.runs, task % c.runs.count, c.v + t * c.v_row, c.v_plane);
    }
}

/* One task of `multiply_points`: a block of one point's matrix product, and where its operands and its result are. */
typedef struct {
    idx rows, columns;
    const float *v, *weights;
    float *m;
} Product;

INLINE Product product_of(const Convolution *c, idx task) {
    idx top = task % c->blocks.down * c->blocks.height, column_block = task / c->blocks.down;
    idx point = column_block / c->blocks.across, left = column_block % c->blocks.across * c->blocks.width;
    return (Product){
        least(c->blocks.height, c->count - top), least(c->blocks.width, c->padded - left),
        c->v + point * c->v_plane + top * c->v_row, c->packed + (point * c->padded + left) * c->runs.words,
        c->m + point * c->m_plane + top * c->m_row + left,
    };
}

static void multiply_points(const void *arguments, idx task, idx end, idx thread) {
    const Convolution c = *(const Convolution *)arguments;
    for (; task < end; task++) {
        Product now = product_of(&c, task);
        Upcoming upcoming = {0}; /* a chunk is larger than the second-level cache */
        if (task + 1 < end) {
            Product next = product_of(&c, task + 1);
            if (next.v != now.v) add_region(&upcoming, (Region){next.v, next.rows, c.v_row, c.v_row});
            add_region(&upcoming, (Region){next.m, next.rows, c.blocks.across == 1 ? c.m_row : next.columns, c.m_row});
        }
        NAMED(multiply_block)(now.rows, now.columns / PANEL, c.in.channels, BLOCK_DEPTH, now.v, c.v_row, now.weights, now.m,
                              c.m_row, &upcoming);
    }
}

static void write_tiles(const void *arguments, idx task, idx end, idx thread) {
    const Convolution c = *(const Convolution *)arguments;
    for (; task < end; task++) {
        idx t = task / c.blocks.across, left = task % c.blocks.across * c.blocks.width;
        idx right = least(left + c.blocks.width, c.out.channels);
        write_tile(&c.in, tile_at(&c.in, c.first + t), c.m + t * c.m_row, c.m_plane, c.out, left, right);
    }
}

static void convolve_chunk(Convolution c, idx number, float *scratch, idx threads) {
    c.first = number * c.chunk, c.count = least(c.chunk, c.tiles - c.first);
    c.v = scratch, c.m = scratch + POINTS * c.v_plane;
    run_tasks(read_tiles, &c, c.count * c.runs.count, STATIC, threads);
    Axis tiles = {c.count, c.count, TILE_ROWS, 12}, outputs = {c.padded, BLOCK_COLUMNS, PANEL, 8};
    c.blocks = split_into_blocks(POINTS, tiles, outputs, threads);
    run_tasks(multiply_points, &c, POINTS * c.blocks.down * c.blocks.across, GUIDED, threads);
    c.blocks = split_into_blocks(c.count, NO_AXIS, (Axis){c.out.channels, c.out.channels, 16, 16}, threads);
    run_tasks(write_tiles, &c, c.count * c.blocks.across, STATIC, threads);
}

INLINE idx chunk_floats(const Convolution *c) { return POINTS * (c->v_plane + c->m_plane); }

/* Each thread does all three steps of its own chunks. `v` is the start of the threads' scratch memory. */
static void convolve_own_chunks(const void *arguments, idx task, idx end, idx thread) {
    const Convolution *c = arguments;
    for (; task < end; task++) convolve_chunk(*c, task, c->v + thread * chunk_floats(c), 1);
}

EXPORT idx CONVOLVE(const float *x, const float *affine, const float *packed, const float *bias, const float *sample_bias,
                    const float *residual, float *result, idx batch, idx height, idx width, idx channels, idx outputs,
                    idx activated, idx doubled, idx threads) {
    idx tiles = batch * divide_up(height, SIDE) * divide_up(width, SIDE), padded = round_up(outputs, PANEL);
    threads = threads_for(tiles * POINTS * channels * padded, threads);
    /* Passing a chunk between cores' caches is slow, so each takes its own unless rereading the weights costs more. */
    int alone = tiles >= threads * OWN_CHUNK_TILES && TERMS(channels) * padded <= WEIGHTS_TO_WORK_ALONE;
    idx shared_tiles = most(CHUNK_TILES, 4 * threads); /* every thread needs several tiles to transform */
    idx chunk = alone ? round_up(divide_up(tiles, round_up(divide_up(tiles, OWN_CHUNK_TILES), threads)), TILE_ROWS)
                      : even_piece(tiles, tiles <= 3 * shared_tiles / 2 ? tiles : shared_tiles, TILE_ROWS);
    const Runs runs = runs_of(channels);
    Convolution c = {
        {x, affine, height, width, channels, activated, doubled}, {result, bias, sample_bias, residual, outputs},
        packed, runs, tiles, chunk, padded,
        row_floats(runs.row_words), plane_floats(chunk, runs.row_words), row_floats(padded), plane_floats(chunk, padded),
    };
    if (!(c.v = scratch_acquire((alone ? threads : 1) * chunk_floats(&c)))) return 1;
    if (alone) run_tasks(convolve_own_chunks, &c, divide_up(tiles, chunk), GUIDED, threads);
    else for (idx number = 0; number * chunk < tiles; number++) convolve_chunk(c, number, c.v, threads);
    scratch_release();
    return 0;
}
