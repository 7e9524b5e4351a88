/* The inner product of stored.c on Intel's matrix unit (AMX). stored.c includes this after it has defined its types.
 *
 * stored.c explains runs, words and panels. Its `Tile` is a block of the result, and not one of AMX's registers.
 *
 * Registers 0 to 3 hold sums, 4 and 5 hold 16 tokens each, and 6 and 7 hold weights. In the int16 build the operands
 * are split into high and low bytes (split_bytes.h). */
#pragma once

_Static_assert(ROWS == 32 && VECTORS == PER_WORD / 2, "a tile must fill the four registers of sums");

#define LOAD_TOKENS(number, from) LOAD_REGISTER(number, from, 4 * RUN_WORDS)
#define LOAD_WEIGHTS(number, from) STREAM_REGISTER(number, from, 4 * COLUMNS)
#define STORE_SUMS(number, to) STORE_REGISTER(number, to, 2 * sizeof(ivec))

#ifdef INT8
#define SECOND_WEIGHTS LANES /* register 7 gets the next 16 outputs */
#else
#define SECOND_WEIGHTS (LANES * COLUMNS) /* register 7 gets the low bytes */
#endif

#define STEP_WORDS (64 / PER_WORD) /* one step sums over 64 values */
#define STEPS (RUN_WORDS / STEP_WORDS)

INLINE void multiply_step(const float *a, const float *b) {
    LOAD_WEIGHTS(6, b);
    LOAD_TOKENS(4, a);
    ADD_PRODUCT(0, 4, 6);
    LOAD_WEIGHTS(7, b + SECOND_WEIGHTS);
    ADD_PRODUCT(1, 4, 7);
    LOAD_TOKENS(5, a + 16 * RUN_WORDS);
    ADD_PRODUCT(2, 5, 6);
#ifdef INT16
    LOAD_TOKENS(4, a + LANES);
    ADD_PRODUCT(1, 4, 6);
#endif
    ADD_PRODUCT(3, 5, 7);
#ifdef INT16
    LOAD_TOKENS(5, a + 16 * RUN_WORDS + LANES);
    ADD_PRODUCT(3, 5, 6);
#endif
}

/* Scale the integer sums of token `r`, and add them to its row of the tile. */
INLINE void add_sums(const ivec sums[2], const TokenRun *tokens, const WeightRun *weights, idx r, Tile tile) {
    for (int v = 0; v < VECTORS; v++) {
#ifdef INT8
        vec sum = __builtin_convertvector(sums[v] + tokens->starts[r], vec);
#else
        vec sum = join_sums(sums[0], sums[1]);
#endif
        tile[r][v] += sum * load(weights->scales + v * LANES) * tokens->scales[r];
    }
}

/* Add one run's product to the tile of each panel, and prefetch the `next` run of tokens.
 * The vector unit scales one panel's sums while the matrix unit computes the next panel's. */
static void add_run_to_tiles(const TokenRun *tokens, const WeightRun *weights, idx panels, idx words,
                             const TokenRun *next, Tile *tiles) {
    ivec sums[ROWS][2];
    const char *ahead = (const char *)next;
    idx lines = divide_up(sizeof(TokenRun) / 64, panels * STEPS);
    for (idx p = 0; p <= panels; p++) {
        CLEAR_FIRST_FOUR_REGISTERS();
        for (idx step = 0; step < STEPS; step++) {
            if (p < panels && step * STEP_WORDS < words) {
                multiply_step(tokens->words[0] + step * STEP_WORDS, weights[p].words[step * STEP_WORDS]);
                for (idx line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            }
            for (idx r = step * (ROWS / STEPS); p && r < (step + 1) * (ROWS / STEPS); r++)
                add_sums(sums[r], tokens, weights + p - 1, r, tiles[p - 1]);
        }
        if (p == panels) break;
        STORE_SUMS(0, &sums[0][0]);
        STORE_SUMS(1, &sums[0][1]);
        STORE_SUMS(2, &sums[16][0]);
        STORE_SUMS(3, &sums[16][1]);
    }
}
