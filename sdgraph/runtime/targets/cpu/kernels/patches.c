/* Lays a convolution's input out as one row per output pixel, for the layers where Winograd doesn't pay. */
#include "gemm.h"
#include "picture.h"

typedef struct {
    Picture in;
    float *out;
    idx side, stride, padding, rows, columns; /* the last two are those of the convolution's output */
} Patches;

static void copy_patches(const void *arguments, idx first, idx end, idx thread) {
    const Patches p = *(const Patches *)arguments;
    idx channels = p.in.channels;
    for (idx i = first; i < end; i++) {
        idx sample = i / (p.rows * p.columns), top = i / p.columns % p.rows * p.stride - p.padding;
        idx left = i % p.columns * p.stride - p.padding;
        float *to = p.out + i * p.side * p.side * channels;
        for (idx dy = 0; dy < p.side; dy++)
            for (idx dx = 0; dx < p.side; dx++, to += channels) {
                const float *pixel = pixel_at(&p.in, sample, top + dy, left + dx);
                for (idx c = 0; c < channels; c += LANES)
                    store_some(to + c, read_channels(&p.in, pixel, c, affine_at(&p.in, sample, c)), channels - c);
            }
    }
}

EXPORT idx patches(const float *x, const float *affine, float *out, idx batch, idx height, idx width, idx channels,
                   idx activated, idx doubled, idx side, idx stride, idx padding, idx threads) {
    idx rows = (height + 2 * padding - side) / stride + 1, columns = (width + 2 * padding - side) / stride + 1;
    const Patches p = {{x, affine, height, width, channels, activated, doubled}, out, side, stride, padding, rows, columns};
    idx count = batch * rows * columns;
    run_tasks(copy_patches, &p, count, STATIC, threads_for(count * side * side * channels * 16, threads));
    return 0;
}
