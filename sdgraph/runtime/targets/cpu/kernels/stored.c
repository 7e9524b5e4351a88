/* A linear layer that reads its weight as it is stored, and keeps no copy of it.
 *
 * A thread unpacks a block of the weight into its second-level cache, and multiplies all the tokens by that block. So
 * a weight is usually unpacked once, which costs a few percent if there are hundreds of tokens.
 *
 * The file is compiled for float32, int16 and int8. A 32-bit word, declared as a float, holds one, two or four values.
 * The axis that is summed over is cut into runs of RUN values. In the integer builds, each run of a token or of a weight's
 * row has a scale of its own. A panel is COLUMNS neighbouring outputs. */
#include "gemm.h"
#include "rotation.h"

#if defined(INT8)
#define PER_WORD 4
#define RUN 1024
#elif defined(INT16) && defined(AMX)
#define PER_WORD 2
#define RUN 512
#elif defined(INT16)
#define PER_WORD 2
#define RUN 256
#else
#define PER_WORD 1
#define RUN 256
#endif
#define RUN_WORDS (RUN / PER_WORD)

/* A tile of the result, ROWS tokens by COLUMNS outputs, stays in registers. AVX-512 has 32 of them. */
#if defined(AMX)
#define ROWS 32
#define VECTORS (PER_WORD / 2)
#elif defined(DOTPROD)
#define ROWS TILE_ROWS
#define VECTORS 2
#elif defined(INNER_PRODUCT)
#define ROWS 7
#define VECTORS 3
#elif LANES == 16
#define ROWS 8
#define VECTORS 3
#else
#define ROWS 6
#define VECTORS 2
#endif
#define COLUMNS (VECTORS * LANES)

/* A block of the weight: this many outputs, by this many words of each. */
#ifdef AMX
#define BLOCK_COLUMNS 256
#define BLOCK_WORDS 1024
#else
#define BLOCK_COLUMNS 192
#define BLOCK_WORDS (32 * LANES)
#endif

typedef vec Tile[ROWS][VECTORS];

/* One run of a tile's tokens. The packed input of a layer is an array [runs][tiles] of these. */
typedef struct {
    float words[ROWS][RUN_WORDS], scales[(ROWS + 7) / 8 * 8];
    int32_t starts[(ROWS + 7) / 8 * 8]; /* what a token's integer sums start from */
} TokenRun;

/* One run of a tile's outputs, with the outputs along the vector lanes. */
typedef struct {
    float words[RUN_WORDS][COLUMNS], scales[COLUMNS];
#ifdef INNER_PRODUCT
    float corrections[COLUMNS];
#endif
} WeightRun;

/* The words of a run that take part in the product, if `values` are left of the sum. Zeros fill the last ones. */
INLINE idx words_for(idx values) { return round_up(least(values, RUN), 4 * LANES) / PER_WORD; }

#if defined(INT8)
/* x86 takes one unsigned operand. So this is added to each weight, and `starts` takes it off again. */
#ifdef DOTPROD
#define WEIGHT_OFFSET 0u
#else
#define WEIGHT_OFFSET 128u
#endif

INLINE vec add_product(vec sum, vec token, vec weights) {
#ifdef VNNI_PREFIX
    __asm__(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(token));
#else
    for (int up = 0; up < 32; up += 8)
        sum = (vec)((ivec)sum + (ivec)((uvec)weights << up >> 24) * ((ivec)((uvec)token << up) >> 24));
#endif
    return sum;
}

static void encode_token(const float *x, TokenRun *run, idx row) {
    typedef int8_t narrow __attribute__((vector_size(LANES)));
    ivec sums = {0};
    float scale = peak_of(x, RUN) / 127, factor = 1 / scale;
    for (int i = 0; i < RUN; i += LANES) {
        ivec codes = (ivec)((uvec)(load(x + i) * factor + ROUNDER) << 24) >> 24;
        narrow bytes = __builtin_convertvector(codes, narrow);
        memcpy((char *)run->words[row] + i, &bytes, LANES);
        sums += codes;
    }
    run->scales[row] = scale;
    run->starts[row] = -(int32_t)WEIGHT_OFFSET * (int32_t)sum_in_halves(__builtin_convertvector(sums, vec));
}

/* The weight is int8 already. */
static float encode_weights(const Stored *weight, idx row, idx first, float *to) {
    const float *from = (const float *)(weight->codes + row * weight->row_bytes + first);
    if (weight->depth - first < RUN) from = memcpy(memset(to, 0, RUN), from, weight->depth - first);
    for (int t = 0; t < RUN_WORDS; t += LANES) store(to + t, (vec)((uvec)load(from + t) ^ WEIGHT_OFFSET * 0x01010101u));
    return weight->scale ? weight->scale[row * weight->scale_step] : 1;
}

#elif defined(INT16)
#ifdef SPLIT_BYTES
#define encode_row(x, to) split_run(x, RUN, RUN_WORDS, to)
#define encode_column encode_row
#else
#define add_product add_pairs
#define encode_row(x, to) encode(x, ROW_LENGTH, to)
#define encode_column(x, to) encode(x, COLUMN_LENGTH, to)

/* Scale a run so that its Euclidean norm is `length`, which keeps sums from overflowing (int16.h). Return the scale. */
INLINE float encode(const float *x, float length, float *to) {
    vec one = splat(0), two = splat(0), peaks = splat(0);
    for (int i = 0; i < RUN; i += 2 * LANES) {
        vec low = load(x + i), high = load(x + i + LANES);
        one += low * low, two += high * high;
        if (length > LARGEST_VALUE) peaks = at_least(larger_magnitude(low, high), peaks);
    }
    float scale = scale_for(length, one + two, peaks, x, RUN);
    vec factor = splat(1 / scale);
    for (int i = 0; i < RUN; i += 2 * LANES) store(to + i / 2, to_words(load(x + i), load(x + i + LANES), factor, 0));
    return scale;
}
#endif

static void encode_token(const float *x, TokenRun *run, idx row) {
    run->scales[row] = encode_row(x, run->words[row]);
#ifdef INNER_PRODUCT
    vec neighbours = splat(0);
    for (int t = 0; t < RUN_WORDS; t += LANES) neighbours = add_neighbours(neighbours, load(run->words[row] + t));
    store_row_correction((float *)&run->starts[row], neighbours);
#endif
}

static float encode_weights(const Stored *weight, idx row, idx first, float *to) {
    float values[RUN] __attribute__((aligned(64)));
    for (idx i = 0; i < RUN; i += DECODED) {
        if (first + i < weight->depth) decode(weight, row, first + i, values + i);
        else memset(values + i, 0, 4 * DECODED);
    }
    return encode_column(values, to);
}

#else
INLINE vec add_product(vec sum, vec token, vec weights) { return sum + token * weights; }
static void encode_token(const float *x, TokenRun *run, idx row) { memcpy(run->words[row], x, 4 * RUN); }
static float encode_weights(const Stored *weight, idx row, idx first, float *to) { return decode(weight, row, first, to), 1; }
#endif

/* The floats that `pack_tokens` writes. */
EXPORT idx NAMED(packed_token_floats)(idx rows, idx depth) {
    return divide_up(rows, ROWS) * divide_up(depth, RUN) * (sizeof(TokenRun) / 4);
}

typedef struct {
    const float **parts;
    const idx *layout;
    TokenRun *packed;
    idx rows, depth, group;
} Tokens;

static void pack_rows(const void *arguments, idx row, idx end, idx thread) {
    const Tokens t = *(const Tokens *)arguments;
    for (idx tiles = divide_up(t.rows, ROWS); row < end; row++)
        for (idx first = 0, part = 0, at = 0; first < t.depth; first += RUN) {
            float values[RUN] __attribute__((aligned(64)));
            idx filled = 0;
            while (row < t.rows && filled < least(RUN, t.depth - first)) {
                idx count = least(RUN - filled, t.layout[2 * part] - at);
                memcpy(values + filled, t.parts[part] + row * t.layout[2 * part + 1] + at, 4 * count);
                filled += count, at += count;
                if (at == t.layout[2 * part]) part++, at = 0;
            }
            memset(values + filled, 0, 4 * (RUN - filled));
            for (idx i = 0; t.group && i < filled; i += DECODED) rotate(values + i, t.group);
            encode_token(values, t.packed + first / RUN * tiles + row / ROWS, row % ROWS);
        }
}

/* Pack a layer's input, which is the concatenation of `parts` along the last axis. `layout` has each part's width and
 * row stride. Unless `group` is 0, the values first get the Hadamard rotation of rotation.h. */
EXPORT idx NAMED(pack_tokens)(const float **parts, const idx *layout, TokenRun *packed, idx rows, idx depth, idx group,
                              idx threads) {
    const Tokens tokens = {parts, layout, packed, rows, depth, group};
    run_tasks(pack_rows, &tokens, round_up(rows, ROWS), STATIC, threads_for(rows * depth * 8, threads));
    return 0;
}

/* Unpack `runs` runs from value `first` on, of `panels` times COLUMNS outputs from `left` on, to [runs][panels]. */
static void unpack_block(const Stored *weight, idx left, idx panels, idx first, idx runs, WeightRun *block) {
    float words[LANES][RUN_WORDS + 16] __attribute__((aligned(64))); /* the padding spreads it over the cache's sets */
    for (idx column = 0; column < panels * COLUMNS; column += LANES)
        for (idx r = 0, at = first; r < runs; r++, at += RUN) {
            WeightRun *run = block + r * panels + column / COLUMNS;
            for (idx j = 0; j < LANES; j++) {
                idx row = least(left + column + j, weight->outputs - 1); /* the padding repeats the last output */
                prefetch_values(weight, least(row + LANES, weight->outputs - 1), at, RUN);
                run->scales[column % COLUMNS + j] = encode_weights(weight, row, at, words[j]);
            }
            for (idx t = 0; t < words_for(weight->depth - at); t += LANES) {
                vec square[LANES];
                for (int j = 0; j < LANES; j++) square[j] = load(words[j] + t);
                transpose_square(square);
#ifdef DOTPROD
                arrange_columns(square);
#endif
                for (int i = 0; i < LANES; i++) store(run->words[t + i] + column % COLUMNS, square[i]);
            }
#ifdef INNER_PRODUCT
            store(run->corrections + column % COLUMNS,
                  column_corrections(run->words[0] + column % COLUMNS, words_for(weight->depth - at), COLUMNS));
#endif
        }
}

#ifdef AMX
#include "stored_amx.h"
#else
#define EACH_OF_TILE \
    _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; r++) _Pragma("GCC unroll 3") for (int v = 0; v < VECTORS; v++)

/* Add one run's product to a tile. Meanwhile, fetch 16 bytes from `ahead` for each word of the run. */
static __attribute__((noinline)) void add_run(const TokenRun *tokens, const WeightRun *weights, idx words,
                                              const char *ahead, Tile tile) {
    Tile sums;
#ifdef DOTPROD
    ByteSums bytes[ROWS][VECTORS];
    multiply_bytes(words, tokens->words[0], RUN_WORDS, weights->words[0], (const float *)ahead, bytes);
#ifdef INT16
    EACH_OF_TILE sums[r][v] = join_sums(bytes[r][v].high, bytes[r][v].mixed);
#else
    EACH_OF_TILE sums[r][v] = __builtin_convertvector(bytes[r][v].high, vec);
#endif
#elif defined(INNER_PRODUCT)
    EACH_OF_TILE sums[r][v] = first_sums(r, (const float *)&tokens->starts[r], weights->corrections + v * LANES);
    const float *a = tokens->words[0], *b = weights->words[0];
    for (const float *end = a + words; a < end; a += 2, b += 2 * COLUMNS, ahead += 32) {
        __builtin_prefetch(ahead, 0, PREFETCH_LOCALITY);
        vec rows[2 * VECTORS];
#pragma GCC unroll 6
        for (int v = 0; v < 2 * VECTORS; v++) {
            rows[v] = load(b + v * LANES);
            KEEP_IN_REGISTER(rows[v]);
        }
        EACH_OF_TILE {
            const float *token = a + r * RUN_WORDS;
            sums[r][v] = add_two_words(r, sums[r][v], splat_word(token), splat_word(token + 1), rows[v], rows[VECTORS + v]);
        }
    }
    EACH_OF_TILE sums[r][v] = __builtin_convertvector((ivec)sums[r][v], vec);
#else
    EACH_OF_TILE sums[r][v] = PER_WORD == 4 ? (vec)(tokens->starts[r] + (ivec){0}) : splat(0);
    const float *a = tokens->words[0], *b = weights->words[0];
    for (const float *end = a + words; a < end; ahead += 64) {
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
        for (int step = 0; step < 4; step++, a++, b += COLUMNS) {
            vec row[VECTORS];
#pragma GCC unroll 3
            for (int v = 0; v < VECTORS; v++) {
                row[v] = load(b + v * LANES);
                KEEP_IN_REGISTER(row[v]);
            }
            EACH_OF_TILE sums[r][v] = add_product(sums[r][v], splat_word(a + r * RUN_WORDS), row[v]);
        }
    }
    if (PER_WORD > 1) EACH_OF_TILE sums[r][v] = __builtin_convertvector((ivec)sums[r][v], vec);
#endif
    EACH_OF_TILE tile[r][v] += PER_WORD == 1 ? sums[r][v] : sums[r][v] * load(weights->scales + v * LANES) * tokens->scales[r];
}

/* Add one run's product to the tile of each panel. Meanwhile, fetch the `next` run of tokens from main memory. */
INLINE void add_run_to_tiles(const TokenRun *tokens, const WeightRun *weights, idx panels, idx words,
                             const TokenRun *next, Tile *tiles) {
    for (idx p = 0; p < panels; p++)
        add_run(tokens, weights + p, words, (const char *)next + least(p, 2) * 16 * RUN_WORDS, tiles[p]);
}
#endif

/* Add a tile to `before`, which has rows `before_row` apart and may be NULL, and write the result to `out`. */
INLINE void write_tile(Tile tile, idx rows, idx columns, const float *before, idx before_row,
                       idx activation, float *out, idx out_row) {
    for (idx r = 0; r < rows; r++)
        for (idx v = 0, j = 0; j < columns; v++, j += LANES) {
            vec y = before ? tile[r][v] + load_some(before + r * before_row + j, columns - j) : tile[r][v];
            store_some(out + r * out_row + j, activate(y, activation), columns - j);
        }
}

typedef struct {
    const TokenRun *tokens;
    const Stored *weight;
    const float *bias;
    float *out;
    idx rows, activation;
    Blocks blocks;             /* their height is in tiles */
    idx most_runs, block_size; /* the runs of an output that are unpacked at a time, and the WeightRuns of such a block */
    WeightRun *scratch;
} Layer;

static void compute_blocks(const void *arguments, idx task, idx end, idx thread) {
    const Layer l = *(const Layer *)arguments;
    idx outputs = l.weight->outputs, depth = l.weight->depth, tiles = divide_up(l.rows, ROWS), all_runs = divide_up(depth, RUN);
    WeightRun *block = l.scratch + thread * l.block_size;
    begin_products();
    for (; task < end; task++) {
        idx left = task / l.blocks.down * l.blocks.width, panels = divide_up(least(l.blocks.width, outputs - left), COLUMNS);
        idx first_tile = task % l.blocks.down * l.blocks.height, end_tile = least(first_tile + l.blocks.height, tiles);
        for (idx first_run = 0; first_run < all_runs; first_run += l.most_runs) {
            idx runs = least(l.most_runs, all_runs - first_run), is_last = first_run + runs == all_runs;
            unpack_block(l.weight, left, panels, first_run * RUN, runs, block);
            for (idx t = first_tile; t < end_tile; t++) {
                Tile sums[BLOCK_COLUMNS / COLUMNS];
                idx count = least(ROWS, l.rows - t * ROWS);
                float *to = l.out + t * ROWS * outputs + left;
                memset(sums, 0, panels * sizeof(Tile));
                for (idx r = 0; r < runs; r++) {
                    const TokenRun *run = l.tokens + (first_run + r) * tiles + t;
                    for (idx row = r * count / runs; row < (r + 1) * count / runs; row++)
                        for (idx j = 0; j < panels * COLUMNS; j += 16) __builtin_prefetch(to + row * outputs + j, 1, 2);
                    const TokenRun *next = r + 1 < runs ? run + tiles : run - r * tiles + 1;
                    add_run_to_tiles(run, block + r * panels, panels, words_for(depth - (first_run + r) * RUN), next, sums);
                }
                for (idx p = 0, column = left; p < panels; p++, column += COLUMNS, to += COLUMNS) {
                    const float *before = first_run ? to : l.bias ? l.bias + column : NULL;
                    write_tile(sums[p], count, least(COLUMNS, outputs - column), before, first_run ? outputs : 0,
                               is_last ? l.activation : NO_ACTIVATION, to, outputs);
                }
            }
        }
    }
    end_products();
}

/* out = activation(tokens * weight + bias) */
EXPORT idx NAMED(stored_linear)(const TokenRun *tokens, const Stored *weight, const float *bias, float *out, idx rows,
                                idx activation, idx threads) {
    idx tiles = divide_up(rows, ROWS);
    threads = threads_for(tiles * ROWS * weight->outputs * weight->depth, threads);
    /* Each block unpacks its weights, which takes about as long as multiplying four tiles of tokens by them. */
    Axis down = {tiles, tiles, 1, 4}, across = {weight->outputs, BLOCK_COLUMNS, COLUMNS, 16};
    Layer l = {tokens, weight, bias, out, rows, activation, split_into_blocks(1, down, across, threads)};
    l.most_runs = even_piece(divide_up(weight->depth, RUN), divide_up(BLOCK_WORDS, RUN_WORDS), 1);
    l.block_size = l.blocks.width / COLUMNS * l.most_runs;
    if (!(l.scratch = (WeightRun *)scratch_acquire(threads * l.block_size * (sizeof(WeightRun) / 4)))) return 1;
    run_tasks(compute_blocks, &l, l.blocks.down * l.blocks.across, GUIDED, threads);
    scratch_release();
    return 0;
}
