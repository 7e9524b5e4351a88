/* softmax(q k) v, a block of keys at a time, without ever holding all the scores.
 *
 * Everything is transposed so that the queries run along the vector lanes. The softmax then needs
 * no sum across lanes, and its result is already a packed panel for the second product. */
#include <float.h>

#include "gemm.h"

#define BLOCK_KEYS 192
#define TASK_PANELS 8

/* The transposed values are the left operand of the second product. These are the distances between its rows, and
 * between the words of a row. A tile's rows are interleaved if `multiply_tile` can read them so. */
#ifdef SPLIT_BYTES
#define KEY_UNIT GROUP
#define VALUE_ROW(words) (words)
#define VALUE_STEP 1
#else
#define KEY_UNIT TILE_ROWS
#define VALUE_ROW(words) 1
#define VALUE_STEP TILE_ROWS
#endif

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
#if defined(SPLIT_BYTES)
    encode_columns(scores, keys, TERMS(keys), PANEL, power_of_two(own_peak - highest) * (1 / LARGEST_VALUE), scores);
#elif defined(INT16)
    /* No weight passes `largest`, so the sum of their squares is at most largest * added. */
    vec largest = power_of_two(own_peak - highest), lengths = added / largest;
    for (int i = 0; i < LANES; i++) lengths[i] = __builtin_sqrtf(lengths[i]);
    vec scale = largest * at_least(lengths / COLUMN_LENGTH, splat(1 / __builtin_fminf(ROW_LENGTH, LARGEST_VALUE)));
    encode_columns(scores, keys, TERMS(keys), PANEL, scale, scores);
#endif
    vec fade = power_of_two(load(peak) - highest);
    store(peak, highest);
    store(total, load(total) * fade + added);
    for (idx d = 0; d < size; d++) store(sums + d * PANEL, load(sums + d * PANEL) * fade);
}

/* A block's keys as [key][words], then its transposed values in tiles of TILE_ROWS rows. */
static void pack_block(const float *k, idx k_row, const float *v, idx v_row, idx keys, idx block, idx size, float *to) {
    idx key_words = TERMS(size) + ROW_SCALE_WORDS, value_words = TERMS(block) + ROW_SCALE_WORDS;
    float *values = to + block * key_words;
#ifdef INT16
    for (idx j = 0; j < keys; j++) quantize_runs(k + j * k_row, 0, 1, size, TERMS(size), to + j * key_words, 0);
#endif
#if defined(SPLIT_BYTES)
    for (idx left = 0; left < size; left += LANES) {
        float rows[LANES][BLOCK_KEYS];
        for (idx first = 0; first < keys; first += LANES) {
            vec square[LANES];
            for (idx j = 0; j < LANES; j++) square[j] = load_some(v + least(first + j, keys - 1) * v_row + left, size - left);
            transpose_square(square);
            for (idx d = 0; d < LANES; d++) store(rows[d] + first, square[d]);
        }
        quantize_runs(rows[0], BLOCK_KEYS, least(LANES, size - left), keys, TERMS(keys), values + left * value_words, value_words);
    }
#elif defined(INT16)
    for (idx left = 0; left < size; left += LANES) {
        float columns[(BLOCK_KEYS + 1) * LANES];
        for (idx j = 0; j < keys; j++) store(columns + j * LANES, load_some(v + j * v_row + left, size - left));
        quantize_to_length(columns, keys, TERMS(keys), LANES, ROW_LENGTH, columns);
        for (idx d = left; d < least(left + LANES, size); d++) {
            float *part = values + d / TILE_ROWS * TILE_ROWS * value_words + d % TILE_ROWS;
            for (idx j = 0; j < TERMS(keys) + SCALE_WORDS; j++) memcpy(part + j * TILE_ROWS, columns + j * LANES + d - left, 4);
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

/* The reverse of `transpose_into_panel`, with a factor for each query. */
static void write_results(const float *lanes, vec factors, idx count, idx size, float *to, idx step) {
    for (idx d = 0; d < size; d += LANES) {
        vec square[LANES];
        for (idx j = 0; j < LANES; j++) square[j] = load(lanes + least(d + j, size - 1) * PANEL) * factors;
        transpose_square(square);
        for (idx i = 0; i < least(LANES, count); i++) store_some(to + i * step + d, square[i], size - d);
    }
}

typedef struct {
    Heads q, k, v;
    float *out, factor;
    idx heads, queries, keys, size;
    idx block, blocks, span, spans; /* the keys of a block and the queries of a task, and how many there are of each */
    idx query_rows, per_panel, per_thread, packed_block; /* sizes in the scratch memory */
    float *packed, *scratch;
} Attention;

/* A task is one block of keys, of one pair of a sample and a head. */
static void pack_blocks(const void *arguments, idx task, idx end, idx thread) {
    const Attention a = *(const Attention *)arguments;
    for (; task < end; task++) {
        idx pair = task / a.blocks, first = task % a.blocks * a.block;
        pack_block(row_of(a.k, pair, a.heads, first), a.k.row, row_of(a.v, pair, a.heads, first), a.v.row,
                   least(a.block, a.keys - first), a.block, a.size, a.packed + task * a.packed_block);
    }
}

/* A task is one span of queries, of one pair. Each of its panels has queries, sums, and then the peak and the total. */
static void attend(const void *arguments, idx task, idx end, idx thread) {
    const Attention a = *(const Attention *)arguments;
    const idx size = a.size, key_words = TERMS(size) + ROW_SCALE_WORDS, value_words = TERMS(a.block) + ROW_SCALE_WORDS;
    float *scores = a.scratch + thread * a.per_thread, *panels = scores + a.block * PANEL;
    begin_products();
    for (; task < end; task++) {
        idx pair = task / a.spans, first = task % a.spans * a.span, count = least(a.span, a.queries - first);
        memset(panels, 0, a.span / PANEL * a.per_panel * sizeof(float));
        for (idx i = 0; i < count; i += LANES) {
            float *lanes = panels + i / PANEL * a.per_panel + i % PANEL;
            transpose_into_panel(row_of(a.q, pair, a.heads, first + i), a.q.row, count - i, size, a.factor, lanes);
            store(lanes + (a.query_rows + size) * PANEL, splat(-FLT_MAX));
        }
#ifdef INT16
        for (idx p = 0; p * PANEL < count; p++)
            quantize_panel(panels + p * a.per_panel, size, TERMS(size), panels + p * a.per_panel);
#endif
        for (idx b = 0; b < a.blocks; b++) {
            const float *keys = a.packed + (pair * a.blocks + b) * a.packed_block, *values = keys + a.block * key_words;
            idx present = least(a.block, a.keys - b * a.block);
            for (idx p = 0; p * PANEL < count; p++) {
                float *own = panels + p * a.per_panel, *sums = own + a.query_rows * PANEL, *peak = sums + size * PANEL;
                for (idx j = 0; j < present; j += TILE_ROWS)
                    multiply_tile(present - j, TERMS(size), keys + j * key_words, key_words, 1, own, scores + j * PANEL,
                                  PANEL, 0, NULL);
                for (idx half = 0; half < PANEL; half += LANES)
                    softmax_block(scores + half, present, peak + half, peak + PANEL + half, sums + half, size);
                for (idx d = 0; d < size; d += TILE_ROWS)
                    multiply_tile(size - d, TERMS(present), values + d * value_words, VALUE_ROW(value_words), VALUE_STEP,
                                  scores, sums + d * PANEL, PANEL, 1, NULL);
            }
        }
        for (idx i = 0; i < count; i += LANES) {
            const float *sums = panels + i / PANEL * a.per_panel + a.query_rows * PANEL + i % PANEL;
            float *to = a.out + ((pair / a.heads * a.queries + first + i) * a.heads + pair % a.heads) * size;
            write_results(sums, 1 / load(sums + (size + 1) * PANEL), count - i, size, to, a.heads * size);
        }
    }
    end_products();
}

/* `strides` has the sample, head and row stride of q, k and v. `out` is [batch][queries][heads][size]. */
EXPORT idx NAMED(attention)(const float *query, const float *key, const float *value, float *out, const idx *strides,
                            idx batch, idx heads, idx queries, idx keys, idx size, double scale, idx threads) {
    Attention a = {
        {query, strides[0], strides[1], strides[2]}, {key, strides[3], strides[4], strides[5]},
        {value, strides[6], strides[7], strides[8]}, out, scale * LOG2_E, heads, queries, keys, size,
    };
    idx pairs = batch * heads;
    threads = threads_for(pairs * queries * keys * size, threads);
    Blocks spans = split_into_blocks(pairs, NO_AXIS, (Axis){queries, TASK_PANELS * PANEL, PANEL, 4}, threads);
    a.span = spans.width, a.spans = spans.across;
    a.block = even_piece(keys, BLOCK_KEYS, KEY_UNIT), a.blocks = divide_up(keys, a.block);
    idx key_words = TERMS(size) + ROW_SCALE_WORDS, value_words = TERMS(a.block) + ROW_SCALE_WORDS;
    a.packed_block = round_up(a.block * key_words + value_words * round_up(size, TILE_ROWS), 16);
    a.query_rows = most(size, TERMS(size) + SCALE_WORDS); /* the queries are quantized in place */
    a.per_panel = (a.query_rows + size + 2) * PANEL, a.per_thread = a.span / PANEL * a.per_panel + a.block * PANEL;
    if (!(a.packed = scratch_acquire(pairs * a.blocks * a.packed_block + threads * a.per_thread))) return 1;
    a.scratch = a.packed + pairs * a.blocks * a.packed_block;
    run_tasks(pack_blocks, &a, pairs * a.blocks, STATIC, threads);
    run_tasks(attend, &a, pairs * a.spans, GUIDED, threads);
    scratch_release();
    return 0;
}
