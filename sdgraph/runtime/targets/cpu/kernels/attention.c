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
    vec lowest = splat(-FLT_MAX), peaks[4] = {lowest, lowest, lowest, lowest}, added = splat(0);
    idx k = 0;
    for (; k + 4 <= keys; k += 4)
        for (int i = 0; i < 4; i++) peaks[i] = at_least(peaks[i], load(scores + (k + i) * PANEL));
    for (; k < keys; k++) peaks[0] = at_least(peaks[0], load(scores + k * PANEL));
    vec own_peak = at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3]));
    vec highest = at_least(load(peak), own_peak);
#pragma GCC unroll 2
    for (k = 0; k < keys; k++) {
        vec weight = power_of_two(load(scores + k * PANEL) - highest);
        store(scores + k * PANEL, weight);
        added += weight;
    }
#ifdef INT16
    /* No weight passes `largest`, so the sum of their squares is at most largest * added. */
    vec largest = power_of_two(own_peak - highest), lengths = added / largest;
    for (int i = 0; i < LANES; i++) lengths[i] = __builtin_sqrtf(lengths[i]);
    vec scale = largest * at_least(lengths / COLUMN_LENGTH, splat(1 / ROW_LENGTH));
    encode_columns(scores, keys, TERMS(keys), PANEL, scale, scores);
#endif
    vec fade = power_of_two(load(peak) - highest);
    store(peak, highest);
    store(total, load(total) * fade + added);
    for (idx d = 0; d < size; d++) store(sums + d * PANEL, load(sums + d * PANEL) * fade);
}

/* A block's keys as [key][words], then its values as [size / TILE_ROWS][words][TILE_ROWS]. */
static void pack_block(const float *k, idx k_row, const float *v, idx v_row, idx keys, idx block, idx size, float *to) {
    idx key_words = TERMS(size) + SCALE_WORDS, value_words = TERMS(block) + SCALE_WORDS;
    float *values = to + block * key_words;
#ifdef INT16
    for (idx j = 0; j < keys; j++) quantize_runs(k + j * k_row, 0, 1, size, TERMS(size), to + j * key_words, 0);
    for (idx left = 0; left < size; left += LANES) {
        float columns[(BLOCK_KEYS + 1) * LANES];
        for (idx j = 0; j < keys; j++) store(columns + j * LANES, load_some(v + j * v_row + left, size - left));
        quantize_columns(columns, keys, TERMS(keys), LANES, ROW_LENGTH, columns);
        for (idx d = left; d < least(left + LANES, size); d++) {
            float *part = values + d / TILE_ROWS * TILE_ROWS * value_words + d % TILE_ROWS;
            for (idx j = 0; j <= TERMS(keys); j++) memcpy(part + j * TILE_ROWS, columns + j * LANES + d - left, 4);
        }
    }
#else
    for (idx j = 0; j < keys; j++, k += k_row, v += v_row) {
        memcpy(to + j * size, k, size * sizeof(float));
        for (idx d = 0; d < size; d += TILE_ROWS) {
            float *part = values + d * value_words + j * TILE_ROWS;
            if (d + TILE_ROWS <= size) memcpy(part, v + d, TILE_ROWS * sizeof(float));
            else for (idx i = 0; d + i < size; i++) part[i] = v[d + i];
        }
    }
#endif
}

/* `strides` has the sample, head and row stride of q, k and v. `out` is [batch][queries][heads][size]. */
idx NAMED(attention)(const float *query, const float *key, const float *value, float *out, const idx *strides,
                     idx batch, idx heads, idx queries, idx keys, idx size, double scale, idx threads) {
    const Heads q = {query, strides[0], strides[1], strides[2]}, k = {key, strides[3], strides[4], strides[5]};
    const Heads v = {value, strides[6], strides[7], strides[8]};
    const float factor = scale * LOG2_E;
    idx pairs = batch * heads, block = even_piece(keys, BLOCK_KEYS, TILE_ROWS), blocks = divide_up(keys, block);
    threads = threads_for(pairs * queries * keys * size, threads);
    idx most = least(TASK_PANELS * PANEL, divide_up(queries, divide_up(threads, pairs)));
    idx span = even_piece(queries, most, PANEL), spans = divide_up(queries, span);
    idx key_words = TERMS(size) + SCALE_WORDS, value_words = TERMS(block) + SCALE_WORDS;
    idx packed_block = round_up(block * key_words + value_words * round_up(size, TILE_ROWS), 16);
    idx per_panel = (2 * size + 2) * PANEL, per_thread = span / PANEL * per_panel + block * PANEL;
    float *packed = scratch_acquire(pairs * blocks * packed_block + threads * per_thread);
    if (!packed) return 1;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (idx task = 0; task < pairs * blocks; task++) {
            idx pair = task / blocks, first = task % blocks * block;
            pack_block(row_of(k, pair, heads, first), k.row, row_of(v, pair, heads, first), v.row,
                       least(block, keys - first), block, size, packed + task * packed_block);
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
#ifdef INT16
            for (idx p = 0; p * PANEL < count; p++)
                quantize_panel(panels + p * per_panel, size, TERMS(size), panels + p * per_panel);
#endif
            for (idx b = 0; b < blocks; b++) {
                const float *block_keys = packed + (pair * blocks + b) * packed_block;
                idx present = least(block, keys - b * block);
                for (idx p = 0; p * PANEL < count; p++) {
                    float *own = panels + p * per_panel, *sums = own + size * PANEL, *peak = sums + size * PANEL;
                    for (idx j = 0; j < present; j += TILE_ROWS)
                        multiply_tile(present - j, TERMS(size), block_keys + j * key_words, key_words, 1, own,
                                      scores + j * PANEL, PANEL, 0, own);
                    for (idx half = 0; half < PANEL; half += LANES)
                        softmax_block(scores + half, present, peak + half, peak + PANEL + half, sums + half, size);
                    for (idx d = 0; d < size; d += TILE_ROWS)
                        multiply_tile(size - d, TERMS(present), block_keys + block * key_words + d * value_words, 1,
                                      TILE_ROWS, scores, sums + d * PANEL, PANEL, 1, scores);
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
