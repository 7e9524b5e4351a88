/* The interface to the units that multiply only bytes: Intel's AMX, and Arm's dot product and matrix instructions.
 * amx.h and neon.h each define these three:
 *
 * TILE_ROWS
 *     The rows that `multiply_bytes` computes. It always reads that many, so its callers pad their buffers.
 * void arrange_columns(vec words[LANES])
 *     Reorders LANES words of LANES columns, in place, into the layout in which `multiply_bytes` reads its right operand.
 * void multiply_bytes(words, a, a_row, b, ahead, sums[TILE_ROWS][2])
 *     Multiplies the rows of `a`, which are `a_row` words apart, by the panel `b`. It prefetches from `ahead` a quarter
 *     as much as it reads of `b`. */
#pragma once
#include "simd.h"

/* For LANES columns: the sums of high * high bytes, and the sums of high * low and low * high (split_bytes.h). */
typedef struct {
    ivec high, mixed;
} ByteSums;

#ifdef AMX
#include "amx.h"
#else
#include "neon.h"
#endif
