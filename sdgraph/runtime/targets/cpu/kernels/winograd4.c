/* F(4x4, 3x3): a quarter of the multiplications, and weights four times the size.
 * The interpolation points are 0, +-A, +-B and infinity; these A and B round a third as much as 1 and 2. */
#include "simd.h"

#define SIDE 4
#define CONVOLVE NAMED(winograd4)
#define PACK NAMED(pack_winograd4)
#define A 0.625f
#define B 1.5f

INLINE void transform_kernel(const vec *g, int from, vec *u, int to) {
    const float at_a = 1 / (2.0 * A * A * (A * A - B * B)), at_b = 1 / (2.0 * B * B * (B * B - A * A));
    vec even_a = g[0] + A * A * g[2 * from], even_b = g[0] + B * B * g[2 * from];
    u[0] = g[0] / (A * A * B * B);
    u[to] = (even_a + A * g[from]) * at_a;
    u[2 * to] = (even_a - A * g[from]) * at_a;
    u[3 * to] = (even_b + B * g[from]) * at_b;
    u[4 * to] = (even_b - B * g[from]) * at_b;
    u[5 * to] = g[2 * from];
}

INLINE void transform_input(const vec *d, vec *v, idx to) {
    vec even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    vec even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    v[0] = A * A * B * B * d[0] - (A * A + B * B) * d[2] + d[4];
    v[to] = even_a + A * odd_a;
    v[2 * to] = even_a - A * odd_a;
    v[3 * to] = even_b + B * odd_b;
    v[4 * to] = even_b - B * odd_b;
    v[5 * to] = A * A * B * B * d[1] - (A * A + B * B) * d[3] + d[5];
}

INLINE void transform_output(const vec *m, idx from, vec *y, int to) {
    vec sum_a = m[from] + m[2 * from], gap_a = m[from] - m[2 * from];
    vec sum_b = m[3 * from] + m[4 * from], gap_b = m[3 * from] - m[4 * from];
    y[0] = m[0] + sum_a + sum_b;
    y[to] = A * gap_a + B * gap_b;
    y[2 * to] = A * A * sum_a + B * B * sum_b;
    y[3 * to] = A * A * A * gap_a + B * B * B * gap_b + m[5 * from];
}

#include "winograd.h"
