/* Group and layer normalisation, channels-last. */
#include "gemm.h"

#define RUN 32   /* pixels summed in float before the sum moves to double */
#define SHARES 8 /* a fixed split of the pixels, so that the result doesn't depend on the number of threads */

typedef struct {
    const float *x, *weight, *bias;
    float *affine;
    idx pixels, channels, groups;
    double epsilon, *sums; /* [batch][shares][values, squares][padded] */
    idx shares, padded;
    Blocks blocks; /* of the channels */
} GroupNorm;

/* A task is one block of channels, of one share of one sample's pixels. */
static void sum_channels(const void *arguments, idx task, idx last, idx thread) {
    const GroupNorm g = *(const GroupNorm *)arguments;
    idx pixels = g.pixels, channels = g.channels, share = divide_up(pixels, g.shares);
    for (; task < last; task++) {
        idx part = task / g.blocks.across, left = task % g.blocks.across * g.blocks.width;
        idx width = least(g.blocks.width, g.padded - left), end = least(pixels, (part % g.shares + 1) * share);
        const float *sample = g.x + part / g.shares * pixels * channels;
        double *plain = g.sums + part * 2 * g.padded, *squared = plain + g.padded;
        memset(plain + left, 0, width * sizeof(double)), memset(squared + left, 0, width * sizeof(double));
        /* The next pixels are prefetched in the order of their addresses, if this task reads all of their channels. */
        idx ahead_by_channel = width == g.padded ? RUN : 1, ahead_by_pixel = width == g.padded ? LANES : channels;
        for (idx start = part % g.shares * share; start < end; start += RUN)
            for (idx c = left; c < left + width; c += LANES) {
                /* Measured from one of the values, so that a large mean doesn't swamp the variance. */
                vec origin = load_some(sample + pixels / 2 * channels + c, channels - c);
                vec one = splat(0), two = splat(0);
                const float *ahead = sample + (start + RUN) * channels + c * ahead_by_channel;
                for (idx p = start; p < least(start + RUN, end); p++, ahead += ahead_by_pixel) {
                    __builtin_prefetch(ahead, 0, 2);
                    vec offset = load_some(sample + p * channels + c, channels - c) - origin;
                    one += offset, two += offset * offset;
                }
                for (int i = 0; i < LANES; i++) plain[c + i] += one[i], squared[c + i] += two[i];
            }
    }
}

/* A task is one group of one sample. */
static void finish_groups(const void *arguments, idx task, idx end, idx thread) {
    const GroupNorm g = *(const GroupNorm *)arguments;
    idx pixels = g.pixels, members = g.channels / g.groups;
    for (; task < end; task++) {
        idx n = task / g.groups, first = task % g.groups * members;
        const float *origins = g.x + (n * pixels + pixels / 2) * g.channels;
        double one = 0, two = 0, base = origins[first];
        for (idx c = first; c < first + members; c++) {
            double moved = origins[c] - base;
            one += pixels * moved, two += pixels * moved * moved;
            for (idx s = 0; s < g.shares; s++) {
                const double *plain = g.sums + (n * g.shares + s) * 2 * g.padded + c;
                one += plain[0], two += plain[g.padded] + 2 * moved * plain[0];
            }
        }
        double mean = one / (pixels * members), variance = two / (pixels * members) - mean * mean;
        double inverse = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + g.epsilon);
        for (idx c = first; c < first + members; c++) {
            float scale = g.weight ? g.weight[c] * inverse : inverse;
            g.affine[2 * n * g.channels + c] = scale;
            g.affine[(2 * n + 1) * g.channels + c] = (g.bias ? g.bias[c] : 0) - (base + mean) * scale;
        }
    }
}

/* Group normalisation as a scale and a shift for each sample and channel, for a later kernel to apply. */
EXPORT idx group_affine(const float *x, const float *weight, const float *bias, float *affine, idx batch, idx pixels,
                        idx channels, idx groups, double epsilon, idx threads) {
    idx padded = round_up(channels, LANES), shares = least(SHARES, divide_up(pixels, 8 * RUN));
    double *sums = (double *)scratch_acquire(batch * shares * padded * 4);
    if (!sums) return 1;
    idx summing = threads_for(batch * pixels * channels * 4, threads);
    Blocks blocks = split_into_blocks(batch * shares, NO_AXIS, (Axis){channels, channels, 16, 32}, summing);
    const GroupNorm g = {x, weight, bias, affine, pixels, channels, groups, epsilon, sums, shares, padded, blocks};
    run_tasks(sum_channels, &g, batch * shares * blocks.across, STATIC, summing);
    run_tasks(finish_groups, &g, batch * groups, STATIC, threads_for(batch * shares * channels * 32, threads));
    scratch_release();
    return 0;
}

typedef struct {
    const float *x, *weight, *bias;
    float *out, epsilon;
    idx size;
} LayerNorm;

static void normalise_rows(const void *arguments, idx first, idx end, idx thread) {
    const LayerNorm l = *(const LayerNorm *)arguments;
    idx size = l.size, whole = size / LANES * LANES;
    for (idx r = first; r < end; r++) {
        const float *row = l.x + r * size;
        vec sum = splat(0), squares = splat(0);
        for (idx c = 0; c < size; c += LANES) sum += load_some(row + c, size - c);
        float mean = sum_lanes(sum) / size, rest = 0;
        for (idx c = 0; c < whole; c += LANES) squares += (load(row + c) - mean) * (load(row + c) - mean);
        for (idx c = whole; c < size; c++) rest += (row[c] - mean) * (row[c] - mean);
        float inverse = 1 / __builtin_sqrtf((sum_lanes(squares) + rest) / size + l.epsilon);
        for (idx c = 0; c < size; c += LANES) {
            vec y = (load_some(row + c, size - c) - mean) * inverse;
            if (l.weight) y *= load_some(l.weight + c, size - c);
            store_some(l.out + r * size + c, l.bias ? y + load_some(l.bias + c, size - c) : y, size - c);
        }
    }
}

EXPORT idx layer_norm(const float *x, const float *weight, const float *bias, float *out, idx rows, idx size,
                      double epsilon, idx threads) {
    const LayerNorm l = {x, weight, bias, out, epsilon, size};
    run_tasks(normalise_rows, &l, rows, STATIC, threads_for(rows * size * 8, threads));
    return 0;
}
