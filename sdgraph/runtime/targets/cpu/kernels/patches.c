/* Lays a convolution's input out as one row per output pixel, for the layers where Winograd doesn't pay. */
#include "gemm.h"
#include "picture.h"

idx patches(const float *x, const float *affine, float *out, idx batch, idx height, idx width, idx channels,
            idx activated, idx doubled, idx side, idx stride, idx padding, idx threads) {
    const Picture in = {x, affine, height, width, channels, activated, doubled};
    idx rows = (height + 2 * padding - side) / stride + 1, columns = (width + 2 * padding - side) / stride + 1;
    idx count = batch * rows * columns, taps = side * side;
#pragma omp parallel for num_threads(threads_for(count * taps * channels * 16, threads))
    for (idx i = 0; i < count; i++) {
        idx sample = i / (rows * columns), top = i / columns % rows * stride - padding;
        idx left = i % columns * stride - padding;
        float *to = out + i * taps * channels;
        for (idx dy = 0; dy < side; dy++)
            for (idx dx = 0; dx < side; dx++, to += channels) {
                const float *pixel = pixel_at(&in, sample, top + dy, left + dx);
                for (idx c = 0; c < channels; c += LANES)
                    store_some(to + c, read_channels(&in, pixel, c, affine_at(&in, sample, c)), channels - c);
            }
    }
    return 0;
}
