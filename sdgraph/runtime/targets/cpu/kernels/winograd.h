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

/* From [outputs][channels][3][3] to [POINTS][panels][words][PANEL]. */
idx PACK(const float *weight, float *packed, idx outputs, idx channels, idx threads) {
    idx matrix = round_up(outputs, PANEL) * WORDS(channels);
    threads = threads_for(matrix * POINTS, threads);
#ifdef INT16
    idx terms = runs_of(channels).terms, plane = 2 * terms * PANEL + 16;
    float *scratch = scratch_acquire(threads * POINTS * plane);
    if (!scratch) return 1;
#endif
#pragma omp parallel for num_threads(threads)
    for (idx first = 0; first < outputs; first += PANEL) {
        float *to = packed + first * WORDS(channels);
#ifdef INT16
        float *run = scratch + omp_get_thread_num() * POINTS * plane;
        for (idx c = 0; c < channels; c += 2 * terms, to += (terms + 1) * PANEL) {
            idx count = least(2 * terms, channels - c);
            transform_panel(weight, outputs, channels, first, c, count, run, plane);
            for (int point = 0; point < POINTS; point++)
                quantize_panel(run + point * plane, count, terms, to + point * matrix);
        }
#else
        transform_panel(weight, outputs, channels, first, 0, channels, to, matrix);
#endif
    }
#ifdef INT16
    scratch_release();
#endif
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
            if (i % SPAN >= 2 && pixels[i]) __builtin_prefetch(pixels[i] + next_tile + c, 0, 2);
            d[i] = read_channels(in, pixels[i], c, affine);
        }
        for (int y = 0; y < SPAN; y++) transform_input(d + SPAN * y, columns + y, SPAN);
        for (int x = 0; x < SPAN; x++)
            transform_input(columns + SPAN * x, (vec *)(to + x * plane), SPAN * plane / LANES);
    }
}

static void read_tile(const Picture *in, Tile tile, float *to, idx plane) {
    const float *pixels[POINTS];
    for (int i = 0; i < POINTS; i++)
        pixels[i] = pixel_at(in, tile.sample, tile.top + i / SPAN - 1, tile.left + i % SPAN - 1);
#ifdef INT16
    vec run[POINTS * LONGEST_RUN / LANES];
    for (idx terms = runs_of(in->channels).terms, c = 0; c < in->channels; c += 2 * terms, to += terms + 1) {
        idx count = least(2 * terms, in->channels - c), step = round_up(count, LANES);
        transform_tile(in, pixels, tile.sample, c, c + count, (float *)run, step);
        quantize_runs((float *)run, step, POINTS, count, terms, to, plane);
    }
#else
    transform_tile(in, pixels, tile.sample, 0, in->channels, to, plane);
#endif
}

typedef struct {
    float *pixels;
    const float *bias, *sample_bias, *residual;
    idx channels;
} Result;

static void write_tile(const Picture *in, Tile tile, const float *from, idx plane, Result out) {
    idx outputs = out.channels;
    idx rows = least(SIDE, in->height - tile.top), columns = least(SIDE, in->width - tile.left);
    idx corner = ((tile.sample * in->height + tile.top) * in->width + tile.left) * outputs;
    for (idx c = 0; c < outputs; c += LANES) {
        vec half[SIDE * SPAN], y[SIDE], offset = out.bias ? load_some(out.bias + c, outputs - c) : splat(0);
        if (out.sample_bias) offset += load_some(out.sample_bias + tile.sample * outputs + c, outputs - c);
        for (int x = 0; x < SPAN; x++)
            transform_output((const vec *)(from + x * plane + c), SPAN * plane / LANES, half + x, SPAN);
        for (idx row = 0; row < rows; row++) {
            transform_output(half + SPAN * row, 1, y, 1);
            for (idx x = 0; x < columns; x++) {
                idx at = corner + (row * in->width + x) * outputs + c;
                vec value = y[x] + offset;
                __builtin_prefetch(out.pixels + at + SIDE * outputs, 1, 2);
                if (out.residual) __builtin_prefetch(out.residual + at + SIDE * outputs, 0, 2);
                if (out.residual) value += load_some(out.residual + at, outputs - c);
                store_some(out.pixels + at, value, outputs - c);
            }
        }
    }
}

/* Rows and planes are an odd number of cache lines apart, or they would evict each other. */
INLINE idx row_floats(idx channels) { return round_up(channels, 32) + 16; }
INLINE idx plane_floats(idx tiles, idx channels) { return tiles * row_floats(channels) + 16; }

/* Up to `chunk` tiles from `first` on, shared among the threads of the enclosing parallel region. */
static void convolve_chunk(const Picture *in, const float *packed, Result out, idx first, idx chunk, idx tiles,
                           float *scratch) {
    idx channels = in->channels, padded = round_up(out.channels, PANEL), count = least(chunk, tiles - first);
    idx block = even_piece(padded, BLOCK_COLUMNS, PANEL), blocks = divide_up(padded, block);
    idx words = WORDS(channels), v_row = row_floats(words), v_plane = plane_floats(chunk, words);
    idx m_row = row_floats(padded), m_plane = plane_floats(chunk, padded);
    float *v = scratch, *m = v + POINTS * v_plane;
#pragma omp for
    for (idx t = 0; t < count; t++) read_tile(in, tile_at(in, first + t), v + t * v_row, v_plane);
#pragma omp for schedule(guided)
    for (idx task = 0; task < POINTS * blocks; task++) {
        idx point = task / blocks, left = task % blocks * block;
        NAMED(multiply_block)(count, least(block, padded - left) / PANEL, channels, BLOCK_DEPTH, v + point * v_plane,
                              v_row, packed + (point * padded + left) * words, m + point * m_plane + left, m_row);
    }
#pragma omp for nowait
    for (idx t = 0; t < count; t++) write_tile(in, tile_at(in, first + t), m + t * m_row, m_plane, out);
}

idx CONVOLVE(const float *x, const float *affine, const float *packed, const float *bias, const float *sample_bias,
             const float *residual, float *result, idx batch, idx height, idx width, idx channels, idx outputs,
             idx activated, idx doubled, idx threads) {
    const Picture in = {x, affine, height, width, channels, activated, doubled};
    const Result out = {result, bias, sample_bias, residual, outputs};
    idx tiles = batch * divide_up(height, SIDE) * divide_up(width, SIDE), padded = round_up(outputs, PANEL);
    threads = threads_for(tiles * POINTS * channels * padded, threads);
    /* Passing a chunk between cores' caches is slow, so each takes its own unless rereading the weights costs more. */
    int alone = tiles >= threads * OWN_CHUNK_TILES && TERMS(channels) * padded <= WEIGHTS_TO_WORK_ALONE;
    idx chunk = alone ? round_up(divide_up(tiles, round_up(divide_up(tiles, OWN_CHUNK_TILES), threads)), TILE_ROWS)
                      : even_piece(tiles, tiles <= 3 * CHUNK_TILES / 2 ? tiles : CHUNK_TILES, TILE_ROWS);
    idx floats = POINTS * (plane_floats(chunk, WORDS(channels)) + plane_floats(chunk, padded));
    float *scratch = scratch_acquire(alone ? threads * floats : floats);
    if (!scratch) return 1;
#pragma omp parallel num_threads(threads)
    if (alone) {
        float *own = scratch + omp_get_thread_num() * floats;
#pragma omp for schedule(dynamic)
        for (idx first = 0; first < tiles; first += chunk)
#pragma omp parallel num_threads(1)
            convolve_chunk(&in, packed, out, first, chunk, tiles, own);
    } else {
        for (idx first = 0; first < tiles; first += chunk)
            convolve_chunk(&in, packed, out, first, chunk, tiles, scratch);
    }
    scratch_release();
    return 0;
}
