/* The matrix product that every kernel is built on.
 *
 * The right-hand matrix is packed in panels of PANEL columns, laid out [panel][depth][PANEL].
 * The left-hand one is read where it lies. One tile of the result stays in twelve registers. */
#pragma once
#include "simd.h"

#define TILE_ROWS 6
#define PANEL (2 * LANES)

/* c (+)= a b for at most TILE_ROWS rows and one panel. `ahead` is fetched meanwhile: a quarter of a panel. */
void multiply_tile(idx rows, idx depth, const float *a, idx a_row, idx a_step, const float *b, float *c, idx c_row,
                   int accumulate, const float *ahead);

/* c = a b for a block that fits the second-level cache. Sums run `depth_limit` terms at a time. */
void multiply_block(idx rows, idx panels, idx depth, idx depth_limit, const float *a, idx a_row, const float *b,
                    float *c, idx c_row);

/* Working memory for one kernel at a time; NULL, and nothing to release, if there is none. */
float *scratch_acquire(idx floats);
void scratch_release(void);

/* Threads cost more than they save below this many multiplications. */
INLINE int threads_for(idx work, idx threads) { return work < 100000 ? 1 : (int)threads; }

#ifdef _OPENMP
#include <omp.h>
#else
INLINE int omp_get_thread_num(void) { return 0; }
#endif
