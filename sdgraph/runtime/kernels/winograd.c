/* A 3x3 convolution with padding 1 as Winograd's F(4x4, 3x3): a quarter of the multiplications.
 *
 * Each 6x6 input tile and each kernel become 36 values. The sum over channels is then 36 matrix
 * products, and their results turn into a 4x4 output tile. The interpolation points are 0, +-A, +-B
 * and infinity; these A and B round a third as much as the usual 1 and 2. */
#include "gemm.h"
#include "picture.h"

#define A 0.625f
#define B 1.5f
#define POINTS 36
#define CHUNK_TILES 96
#define BLOCK_COLUMNS 320
#define BLOCK_DEPTH 160 /* short sums round less, and the output transform magnifies their error */

INLINE void transform_kernel(const vec *g, int from, vec *u, int to) {
    const float at_a = 1 / (2.0 * A * A * (A * A - B * B)), at_b = 1 / (2.0 * B * B * (B * B - A * A));
    vec even_a = g[0] + A * A * g[2 * from], even_b = g[0] + B * B * g[2 * from];
    u[0] = g[0] / (A * A * B * B);
    u[to] = (even_a + A * g[from]) * at_a;
    u[2 * to] = (even_a - A * g[from]) * at_a;
    u[3 * to] = (even_b + B * g[from]) * at_b;
    u[4 * to] = (even_b - B * g[from]) * at_b;
    u[5 * to] = g[2 * from];
}

INLINE void transform_input(const vec *d, vec *v, idx to) {
    vec even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    vec even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    v[0] = A * A * B * B * d[0] - (A * A + B * B) * d[2] + d[4];
    v[to] = even_a + A * odd_a;
    v[2 * to] = even_a - A * odd_a;
    v[3 * to] = even_b + B * odd_b;
    v[4 * to] = even_b - B * odd_b;
    v[5 * to] = A * A * B * B * d[1] - (A * A + B * B) * d[3] + d[5];
}

INLINE void transform_output(const vec *m, idx from, vec *y, int to) {
    vec sum_a = m[from] + m[2 * from], gap_a = m[from] - m[2 * from];
    vec sum_b = m[3 * from] + m[4 * from], gap_b = m[3 * from] - m[4 * from];
    y[0] = m[0] + sum_a + sum_b;
    y[to] = A * gap_a + B * gap_b;
    y[2 * to] = A * A * sum_a + B * B * sum_b;
    y[3 * to] = A * A * A * gap_a + B * B * B * gap_b + m[5 * from];
}

/* From [outputs][channels][3][3] to [POINTS][panels][channels][PANEL]. */
idx pack_winograd(const float *weight, float *packed, idx outputs, idx channels, idx threads) {
    idx matrix = round_up(outputs, PANEL) * channels;
#pragma omp parallel for num_threads(threads_for(matrix * POINTS, threads))
    for (idx first = 0; first < outputs; first += PANEL)
        for (idx c0 = 0; c0 < channels; c0 += 8) {
            vec u[POINTS][8][2];
            idx count = least(8, channels - c0);
            for (idx c = 0; c < count; c++)
                for (int half = 0; half < 2; half++) {
                    vec g[9] = {0}, rows[18];
                    for (idx j = 0, o = first + half * LANES; j < LANES && o < outputs; j++, o++)
                        for (int tap = 0; tap < 9; tap++) g[tap][j] = weight[(o * channels + c0 + c) * 9 + tap];
                    for (int x = 0; x < 3; x++) transform_kernel(g + x, 3, rows + x, 3);
                    for (int y = 0; y < 6; y++) transform_kernel(rows + 3 * y, 1, &u[6 * y][c][half], 16);
                }
            for (int point = 0; point < POINTS; point++)
                memcpy(packed + point * matrix + first * channels + c0 * PANEL, u[point], count * PANEL * sizeof(float));
        }
    return 0;
}

typedef struct {
    idx sample, top, left;
} Tile;

INLINE Tile tile_at(const Picture *in, idx number) {
    idx down = divide_up(in->height, 4), across = divide_up(in->width, 4);
    return (Tile){number / (down * across), number / across % down * 4, number % across * 4};
}

static void read_tile(const Picture *in, Tile tile, float *to, idx plane) {
    const float *pixels[POINTS];
    for (int i = 0; i < POINTS; i++) pixels[i] = pixel_at(in, tile.sample, tile.top + i / 6 - 1, tile.left + i % 6 - 1);
    for (idx c = 0; c < in->channels; c += LANES) {
        Affine affine = affine_at(in, tile.sample, c);
        vec d[POINTS], columns[POINTS];
        for (int i = 0; i < POINTS; i++) d[i] = read_channels(in, pixels[i], c, affine);
        for (int y = 0; y < 6; y++) transform_input(d + 6 * y, columns + y, 6);
        for (int x = 0; x < 6; x++) transform_input(columns + 6 * x, (vec *)(to + x * plane + c), 6 * plane / LANES);
    }
}

static void write_tile(const Picture *in, Tile tile, const float *from, idx plane, idx outputs, const float *bias,
                       const float *sample_bias, const float *residual, float *out) {
    idx rows = least(4, in->height - tile.top), columns = least(4, in->width - tile.left);
    idx corner = ((tile.sample * in->height + tile.top) * in->width + tile.left) * outputs;
    for (idx c = 0; c < outputs; c += LANES) {
        vec half[24], y[4], offset = bias ? load_some(bias + c, outputs - c) : splat(0);
        if (sample_bias) offset += load_some(sample_bias + tile.sample * outputs + c, outputs - c);
        for (int x = 0; x < 6; x++) transform_output((const vec *)(from + x * plane + c), 6 * plane / LANES, half + x, 6);
        for (idx row = 0; row < rows; row++) {
            transform_output(half + 6 * row, 1, y, 1);
            for (idx x = 0; x < columns; x++) {
                idx at = corner + (row * in->width + x) * outputs + c;
                vec value = y[x] + offset;
                store_some(out + at, residual ? value + load_some(residual + at, outputs - c) : value, outputs - c);
            }
        }
    }
}

idx winograd(const float *x, const float *affine, const float *packed, const float *bias, const float *sample_bias,
             const float *residual, float *out, idx batch, idx height, idx width, idx channels, idx outputs,
             idx activated, idx doubled, idx threads) {
    const Picture in = {x, affine, height, width, channels, activated, doubled};
    idx tiles = batch * divide_up(height, 4) * divide_up(width, 4), padded = round_up(outputs, PANEL);
    idx chunk = even_piece(tiles, tiles <= 3 * CHUNK_TILES / 2 ? tiles : CHUNK_TILES, TILE_ROWS);
    idx block = even_piece(padded, BLOCK_COLUMNS, PANEL), blocks = divide_up(padded, block);
    /* Rows and planes are an odd number of cache lines apart, or they would evict each other. */
    idx v_row = round_up(channels, 32) + 16, m_row = round_up(padded, 32) + 16;
    idx v_plane = chunk * v_row + 16, m_plane = chunk * m_row + 16;
    float *v = scratch_acquire(POINTS * (v_plane + m_plane));
    if (!v) return 1;
    float *m = v + POINTS * v_plane;
#pragma omp parallel num_threads(threads_for(tiles * POINTS * channels * padded, threads))
    for (idx first = 0; first < tiles; first += chunk) {
        idx count = least(chunk, tiles - first);
#pragma omp for
        for (idx t = 0; t < count; t++) read_tile(&in, tile_at(&in, first + t), v + t * v_row, v_plane);
#pragma omp for schedule(guided)
        for (idx task = 0; task < POINTS * blocks; task++) {
            idx point = task / blocks, left = task % blocks * block;
            multiply_block(count, least(block, padded - left) / PANEL, channels, BLOCK_DEPTH, v + point * v_plane, v_row,
                           packed + (point * padded + left) * channels, m + point * m_plane + left, m_row);
        }
#pragma omp for nowait
        for (idx t = 0; t < count; t++)
            write_tile(&in, tile_at(&in, first + t), m + t * m_row, m_plane, outputs, bias, sample_bias, residual, out);
    }
    scratch_release();
    return 0;
}
