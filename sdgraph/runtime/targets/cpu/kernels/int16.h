/* Operands as 16-bit integers, for processors that multiply those. split_bytes.h is its counterpart for the others.
 *
 * The values of a sum are quantized in runs, each with its own scale. A 32-bit word holds two values, which one
 * instruction multiplies and adds. So a run is stored as `terms` words, half as many as it has values, and then its
 * scale as a float. Word t has the values t and t + terms, so no lanes need shuffling.
 *
 * The scales bound each run's Euclidean length: ROW_LENGTH * COLUMN_LENGTH, rounding included, is under 2^31. By the
 * Cauchy-Schwarz inequality no sum can then overflow. A run with NaN or infinity gets the scale NaN. */
#pragma once
#include "simd.h"

#define ROW_LENGTH 32700.0f
#define COLUMN_LENGTH 65400.0f
#ifdef INNER_PRODUCT
#define LARGEST_VALUE 16383.0f /* so that the sum of two values fits 16 bits */
#else
#define LARGEST_VALUE 32767.0f
#endif
#define TERMS(values) divide_up(values, 2)
#define RUN_UNIT(values) ((values) > LONGEST_RUN ? 32 : 2)

#if defined(VNNI_PREFIX)
#define MULTIPLY_ADD VNNI_PREFIX "vpdpwssd"
#elif LANES == 16 && defined(__AVX512BW__) || LANES == 8 && defined(__AVX2__)
#define MULTIPLY "vpmaddwd"
#endif

INLINE vec add_pairs(vec sum, vec a, vec b) {
#if defined(MULTIPLY_ADD)
    __asm__(MULTIPLY_ADD " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(MULTIPLY)
    vec pairs;
    __asm__(MULTIPLY " %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
#else
    ivec low = ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16);
    sum = (vec)((ivec)sum + low + ((ivec)a >> 16) * ((ivec)b >> 16));
#endif
    return sum;
}

#ifdef INNER_PRODUCT
#include "inner_product.h"
#endif

/* For values so small that their squares underflow. It is never 0. */
static float length_bound(const float *x, idx count, idx step) {
    float largest = SMALLEST_PEAK;
    for (idx i = 0; i < count; i++)
        if (__builtin_fabsf(x[i * step]) > largest) largest = __builtin_fabsf(x[i * step]);
    return largest * __builtin_sqrtf(count);
}

INLINE float length_of(float squares, const float *x, idx count, idx step) {
    if (__builtin_expect(squares < 1e-30f, 0)) return length_bound(x, count, step);
    return __builtin_sqrtf(squares) + (squares - squares); /* infinity becomes NaN */
}

/* The scale that brings a run to `length`, or to less if its largest value would then pass LARGEST_VALUE. */
INLINE float scale_for(float length, vec squares, vec peaks, const float *x, idx count) {
    float scale = length_of(sum_in_halves(squares), x, count, 1) * (1 / length);
    float least_scale = length > LARGEST_VALUE ? largest_lane(peaks) * (1 / LARGEST_VALUE) : 0;
    return scale < least_scale ? least_scale : scale;
}

/* One run of each of at most 36 left-hand rows. `count` is at most 2 * terms. All rows are measured first, so that
 * none waits for its square root. */
INLINE void quantize_runs(const float *x, idx step, idx rows, idx count, idx terms, float *to, idx to_step) {
    int is_full = count == 2 * terms && terms % LANES == 0;
    idx lows = least(count, terms), highs = count - lows;
    float factors[36];
    for (idx r = 0; r < rows; r++) {
        const float *row = x + r * step;
        vec one = splat(0), two = splat(0), peaks = splat(0);
        for (idx t = 0; t < terms; t += LANES) {
            vec low = is_full ? load(row + t) : load_some(row + t, lows - t);
            vec high = is_full ? load(row + terms + t) : load_some(row + terms + t, highs - t);
            one += low * low, two += high * high;
            if (ROW_LENGTH > LARGEST_VALUE) peaks = at_least(larger_magnitude(low, high), peaks);
        }
        float scale = scale_for(ROW_LENGTH, one + two, peaks, row, count);
        to[r * to_step + terms] = scale, factors[r] = 1 / scale;
    }
    for (idx r = 0; r < rows; r++, x += step, to += to_step) {
        vec neighbours = splat(0);
        for (idx t = 0; t < terms; t += LANES) {
            vec low = is_full ? load(x + t) : load_some(x + t, lows - t);
            vec high = is_full ? load(x + terms + t) : load_some(x + terms + t, highs - t);
            vec words = to_words(low, high, splat(factors[r]), 0);
            store_some(to + t, words, terms - t);
#ifdef INNER_PRODUCT
            neighbours = add_neighbours(neighbours, words);
#endif
        }
#ifdef INNER_PRODUCT
        store_row_correction(to + terms + 1, neighbours);
#endif
    }
}

/* One run of LANES columns, whose rows are `step` floats apart in `x` and in `to`. It may work in place. */
INLINE void encode_columns(const float *x, idx count, idx terms, idx step, vec scale, float *to) {
    vec factor = 1 / scale;
    for (idx t = 0; t < terms; t++) {
        vec low = t < count ? load(x + t * step) : splat(0);
        store(to + t * step, to_words(low, t + terms < count ? load(x + (t + terms) * step) : splat(0), factor, 0));
    }
    store(to + terms * step, scale);
#ifdef INNER_PRODUCT
    store(to + (terms + 1) * step, column_corrections(to, terms, step));
#endif
}

/* `length` is ROW_LENGTH for a left operand, and COLUMN_LENGTH for a right one. */
INLINE void quantize_to_length(const float *x, idx count, idx terms, idx step, float length, float *to) {
    vec squares = splat(0), largest = splat(0), lengths;
    for (idx i = 0; i < count; i++) {
        vec value = load(x + i * step);
        squares += value * value, largest = at_least(magnitude(value), largest);
    }
    for (int j = 0; j < LANES; j++) lengths[j] = length_of(squares[j], x + j, count, step);
    encode_columns(x, count, terms, step, at_least(lengths / length, largest / LARGEST_VALUE), to);
}

static void quantize_columns(const float *x, idx count, idx terms, idx step, float *to) {
    quantize_to_length(x, count, terms, step, COLUMN_LENGTH, to);
}
