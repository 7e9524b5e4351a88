/* softmax(q k) v, a block of keys at a time, without ever holding all the scores.
 *
 * Everything is transposed so that the queries run along the vector lanes. The softmax then needs
 * no sum across lanes, and its result is already a packed panel for the second product. */
#include <float.h>

#include "gemm.h"

#define BLOCK_KEYS 192
#define TASK_PANELS 8

typedef struct {
    const float *data;
    idx sample, head, row;
} Heads;

INLINE const float *row_of(Heads h, idx pair, idx heads, idx row) {
    return h.data + pair / heads * h.sample + pair % heads * h.head + row * h.row;
}

/* Turns one vector's width of scores into weights, and rescales what earlier blocks summed. */
INLINE void softmax_block(float *scores, idx keys, float *peak, float *total, float *sums, idx size) {
    vec peaks[4] = {load(peak), load(peak), load(peak), load(peak)}, added = splat(0);
    idx k = 0;
    for (; k + 4 <= keys; k += 4)
        for (int i = 0; i < 4; i++) peaks[i] = at_least(peaks[i], load(scores + (k + i) * PANEL));
    for (; k < keys; k++) peaks[0] = at_least(peaks[0], load(scores + k * PANEL));
    vec highest = at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3]));
#pragma GCC unroll 2
    for (k = 0; k < keys; k++) {
        vec weight = power_of_two(load(scores + k * PANEL) - highest);
        store(scores + k * PANEL, weight);
        added += weight;
    }
    vec fade = power_of_two(load(peak) - highest);
    store(peak, highest);
    store(total, load(total) * fade + added);
    for (idx d = 0; d < size; d++) store(sums + d * PANEL, load(sums + d * PANEL) * fade);
}

/* `strides` has the sample, head and row stride of q, k and v. `out` is [batch][queries][heads][size]. */
idx attention(const float *query, const float *key, const float *value, float *out, const idx *strides, idx batch,
              idx heads, idx queries, idx keys, idx size, double scale, idx threads) {
    const Heads q = {query, strides[0], strides[1], strides[2]}, k = {key, strides[3], strides[4], strides[5]};
    const Heads v = {value, strides[6], strides[7], strides[8]};
    const float factor = scale * LOG2_E;
    idx pairs = batch * heads, block = even_piece(keys, BLOCK_KEYS, TILE_ROWS), blocks = divide_up(keys, block);
    threads = threads_for(pairs * queries * keys * size, threads);
    idx most = least(TASK_PANELS * PANEL, divide_up(queries, divide_up(threads, pairs)));
    idx span = even_piece(queries, most, PANEL), spans = divide_up(queries, span);
    idx packed_block = round_up(block * (size + round_up(size, TILE_ROWS)), 16);
    idx per_panel = (2 * size + 2) * PANEL, per_thread = span / PANEL * per_panel + block * PANEL;
    float *packed = scratch_acquire(pairs * blocks * packed_block + threads * per_thread);
    if (!packed) return 1;
#pragma omp parallel num_threads(threads)
    {
        /* Each block: its keys as [key][size], then its values as [size / TILE_ROWS][key][TILE_ROWS]. */
#pragma omp for
        for (idx task = 0; task < pairs * blocks; task++) {
            idx pair = task / blocks, first = task % blocks * block;
            float *to = packed + task * packed_block;
            for (idx j = 0; j < least(block, keys - first); j++) {
                memcpy(to + j * size, row_of(k, pair, heads, first + j), size * sizeof(float));
                const float *from = row_of(v, pair, heads, first + j);
                for (idx d = 0; d < size; d += TILE_ROWS) {
                    float *part = to + block * (size + d) + j * TILE_ROWS;
                    if (d + TILE_ROWS <= size) memcpy(part, from + d, TILE_ROWS * sizeof(float));
                    else for (idx i = 0; d + i < size; i++) part[i] = from[d + i];
                }
            }
        }
        float *scores = packed + pairs * blocks * packed_block + omp_get_thread_num() * per_thread;
        float *panels = scores + block * PANEL; /* each: queries, sums, then the peak and the total */
#pragma omp for schedule(dynamic)
        for (idx task = 0; task < pairs * spans; task++) {
            idx pair = task / spans, first = task % spans * span, count = least(span, queries - first);
            memset(panels, 0, span / PANEL * per_panel * sizeof(float));
            for (idx i = 0; i < count; i++) {
                float *lane = panels + i / PANEL * per_panel + i % PANEL;
                const float *from = row_of(q, pair, heads, first + i);
                for (idx d = 0; d < size; d++) lane[d * PANEL] = from[d] * factor;
                lane[2 * size * PANEL] = -FLT_MAX;
            }
            for (idx b = 0; b < blocks; b++) {
                const float *block_keys = packed + (pair * blocks + b) * packed_block;
                idx present = least(block, keys - b * block);
                for (idx p = 0; p * PANEL < count; p++) {
                    float *own = panels + p * per_panel, *sums = own + size * PANEL, *peak = sums + size * PANEL;
                    for (idx j = 0; j < present; j += TILE_ROWS)
                        multiply_tile(present - j, size, block_keys + j * size, size, 1, own, scores + j * PANEL,
                                      PANEL, 0, own);
                    for (idx half = 0; half < PANEL; half += LANES)
                        softmax_block(scores + half, present, peak + half, peak + PANEL + half, sums + half, size);
                    for (idx d = 0; d < size; d += TILE_ROWS)
                        multiply_tile(size - d, present, block_keys + block * (size + d), 1, TILE_ROWS, scores,
                                      sums + d * PANEL, PANEL, 1, scores);
                }
            }
            for (idx i = 0; i < count; i++) {
                const float *lane = panels + i / PANEL * per_panel + size * PANEL + i % PANEL;
                float *to = out + ((pair / heads * queries + first + i) * heads + pair % heads) * size;
                float share = 1 / lane[(size + 1) * PANEL];
                for (idx d = 0; d < size; d++) to[d] = lane[d * PANEL] * share;
            }
        }
    }
    scratch_release();
    return 0;
}
