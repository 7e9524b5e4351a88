/* A weight matrix in the format that it is stored in. sdgraph/quantized has the same formats in PyTorch. */
#pragma once
#include "simd.h"

#define DECODED 256 /* the values that one call of `decode` gives; every format's block size divides it */

/* Python fills this in, as `StoredWeight` in stored.py. */
typedef struct {
    const uint8_t *codes;        /* `outputs` rows, which are `row_bytes` apart */
    const float *scale;          /* a factor for each row, `scale_step` floats apart, or NULL */
    const uint8_t *block_scales; /* NVFP4 only */
    idx format;                  /* from `format_number` */
    idx outputs, depth, row_bytes, scale_step;
    idx in_half; /* round each step of a GGML block's arithmetic to float16, as diffusers does */
} Stored;

/* Write the DECODED values of a row from `first` on, which is a multiple of DECODED. Zeros follow the row's end. */
void decode(const Stored *weight, idx row, idx first, float *to);

/* Start to load the bytes of `count` values into the cache. */
void prefetch_values(const Stored *weight, idx row, idx first, idx count);
