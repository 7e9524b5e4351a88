/* F(2x2, 3x3): 4/9 of the multiplications. For maps so small that reading F(4x4)'s weights would take longer. */
#include "simd.h"

#define SIDE 2
#define CONVOLVE NAMED(winograd2)
#define PACK NAMED(pack_winograd2)

INLINE void transform_kernel(const vec *g, int from, vec *u, int to) {
    u[0] = g[0];
    u[to] = (g[0] + g[from] + g[2 * from]) * 0.5f;
    u[2 * to] = (g[0] - g[from] + g[2 * from]) * 0.5f;
    u[3 * to] = g[2 * from];
}

INLINE void transform_input(const vec *d, vec *v, idx to) {
    v[0] = d[0] - d[2];
    v[to] = d[1] + d[2];
    v[2 * to] = d[2] - d[1];
    v[3 * to] = d[3] - d[1];
}

INLINE void transform_output(const vec *m, idx from, vec *y, int to) {
    y[0] = m[0] + m[from] + m[2 * from];
    y[to] = m[from] - m[2 * from] + m[3 * from];
}

#include "winograd.h"
