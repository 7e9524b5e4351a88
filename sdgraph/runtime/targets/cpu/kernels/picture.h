/* A convolution's input, channels-last. Normalisation, SiLU and 2x upsampling happen as it is read. */
#pragma once
#include "simd.h"

typedef struct {
    const float *pixels;
    const float *affine; /* NULL, or [batch][scale, shift][channels] */
    idx height, width;   /* after upsampling */
    idx channels, activated, doubled;
} Picture;

/* NULL in the padding. */
INLINE const float *pixel_at(const Picture *p, idx sample, idx y, idx x) {
    if (y < 0 || y >= p->height || x < 0 || x >= p->width) return NULL;
    idx up = p->doubled;
    return p->pixels + ((sample * (p->height >> up) + (y >> up)) * (p->width >> up) + (x >> up)) * p->channels;
}

typedef struct {
    vec scale, shift;
} Affine;

INLINE Affine affine_at(const Picture *p, idx sample, idx c) {
    if (!p->affine) return (Affine){splat(1), splat(0)};
    const float *scale = p->affine + 2 * sample * p->channels + c;
    return (Affine){load_some(scale, p->channels - c), load_some(scale + p->channels, p->channels - c)};
}

INLINE vec read_channels(const Picture *p, const float *pixel, idx c, Affine affine) {
    if (!pixel) return splat(0);
    vec x = load_some(pixel + c, p->channels - c) * affine.scale + affine.shift;
    return p->activated ? silu(x) : x;
}
