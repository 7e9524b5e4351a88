/* Group and layer normalisation, channels-last. */
#include <math.h>

#include "gemm.h"

#define RUN 32   /* pixels summed in float before the sum moves to double */
#define SHARES 8 /* a fixed split, so that the result doesn't depend on the number of threads */

/* Group normalisation as a scale and a shift for each sample and channel, for a later kernel to apply. */
idx group_affine(const float *x, const float *weight, const float *bias, float *affine, idx batch, idx pixels,
                 idx channels, idx groups, double epsilon, idx threads) {
    idx padded = round_up(channels, LANES), shares = least(SHARES, divide_up(pixels, 8 * RUN));
    idx share = divide_up(pixels, shares), members = channels / groups;
    double *sums = (double *)scratch_acquire(batch * shares * padded * 4);
    if (!sums) return 1;
#pragma omp parallel for num_threads(threads_for(batch * pixels * channels * 4, threads))
    for (idx task = 0; task < batch * shares; task++) {
        const float *sample = x + task / shares * pixels * channels;
        double *plain = sums + task * 2 * padded, *squared = plain + padded;
        idx end = least(pixels, (task % shares + 1) * share);
        memset(plain, 0, 2 * padded * sizeof(double));
        for (idx start = task % shares * share; start < end; start += RUN)
            for (idx c = 0; c < channels; c += LANES) {
                /* Measured from one of the values, so that a large mean doesn't swamp the variance. */
                vec origin = load_some(sample + pixels / 2 * channels + c, channels - c);
                vec one = splat(0), two = splat(0);
                for (idx p = start; p < least(start + RUN, end); p++) {
                    __builtin_prefetch(sample + (start + RUN) * channels + c * RUN + (p - start) * LANES, 0, 2);
                    vec offset = load_some(sample + p * channels + c, channels - c) - origin;
                    one += offset, two += offset * offset;
                }
                for (int i = 0; i < LANES; i++) plain[c + i] += one[i], squared[c + i] += two[i];
            }
    }
    for (idx n = 0; n < batch; n++)
        for (idx first = 0; first < channels; first += members) {
            const float *origins = x + (n * pixels + pixels / 2) * channels;
            double one = 0, two = 0, base = origins[first];
            for (idx c = first; c < first + members; c++) {
                double moved = origins[c] - base;
                one += pixels * moved, two += pixels * moved * moved;
                for (idx s = 0; s < shares; s++) {
                    const double *plain = sums + (n * shares + s) * 2 * padded + c;
                    one += plain[0], two += plain[padded] + 2 * moved * plain[0];
                }
            }
            double mean = one / (pixels * members), variance = two / (pixels * members) - mean * mean;
            double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + epsilon);
            for (idx c = first; c < first + members; c++) {
                float scale = weight ? weight[c] * inverse : inverse;
                affine[2 * n * channels + c] = scale;
                affine[(2 * n + 1) * channels + c] = (bias ? bias[c] : 0) - (base + mean) * scale;
            }
        }
    scratch_release();
    return 0;
}

idx layer_norm(const float *x, const float *weight, const float *bias, float *out, idx rows, idx size, double epsilon,
               idx threads) {
    idx whole = size / LANES * LANES;
#pragma omp parallel for num_threads(threads_for(rows * size * 8, threads))
    for (idx r = 0; r < rows; r++) {
        const float *row = x + r * size;
        vec sum = splat(0), squares = splat(0);
        for (idx c = 0; c < size; c += LANES) sum += load_some(row + c, size - c);
        float mean = sum_lanes(sum) / size, rest = 0;
        for (idx c = 0; c < whole; c += LANES) squares += (load(row + c) - mean) * (load(row + c) - mean);
        for (idx c = whole; c < size; c++) rest += (row[c] - mean) * (row[c] - mean);
        float inverse = 1 / sqrtf((sum_lanes(squares) + rest) / size + (float)epsilon);
        for (idx c = 0; c < size; c += LANES) {
            vec y = (load_some(row + c, size - c) - mean) * inverse;
            if (weight) y *= load_some(weight + c, size - c);
            store_some(out + r * size + c, bias ? y + load_some(bias + c, size - c) : y, size - c);
        }
    }
    return 0;
}
