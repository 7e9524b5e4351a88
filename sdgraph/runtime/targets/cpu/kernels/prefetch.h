/* Fetching a kernel's next weights and activations while its matrix product runs.
 *
 * A product works within the caches, and the steps before and after it mostly wait for memory. So a kernel lists the
 * regions that those steps will touch, and each tile of the product prefetches a piece of them. The prefetches are
 * spread over the tile's inner loop, since a burst of them would stall it. */
#pragma once
#include "simd.h"

#define LINE 16 /* the floats in a cache line */

/* `rows` rows of `width` floats, which start `step` floats apart. */
typedef struct {
    const float *start;
    idx rows, width, step;
} Region;

/* The regions that are still to be prefetched. */
typedef struct {
    Region regions[3];
    idx count, floats;   /* the regions, and the floats in all of them */
    idx current, column; /* where the next piece starts: rows that are done are taken off the current region */
} Upcoming;

INLINE void add_region(Upcoming *upcoming, Region region) {
    if (region.rows <= 0) return;
    if (region.width == region.step) region = (Region){region.start, 1, region.rows * region.width};
    upcoming->regions[upcoming->count++] = region, upcoming->floats += region.rows * region.width;
}

/* Each turn of an inner loop prefetches from `address`, and then adds `step` to it. */
typedef struct {
    const float *address;
    idx step;
} Stream;

/* Take a piece of at most `floats` floats, for a loop with `share` as the reciprocal of its turns. When nothing is
 * left, the stream stays at `cached`, which is any address that is in the cache already. */
INLINE Stream next_piece(Upcoming *upcoming, idx floats, float share, const float *cached) {
    if (upcoming->current == upcoming->count) return (Stream){cached, 0};
    Region *region = upcoming->regions + upcoming->current;
    const float *start = region->start + upcoming->column;
    floats = least(floats, region->width - upcoming->column), upcoming->column += floats;
    if (upcoming->column == region->width) {
        upcoming->column = 0, region->start += region->step;
        if (!--region->rows) upcoming->current++;
    }
    return (Stream){start, floats * share + 0.99f};
}

/* The stream's step must be at most `lines` cache lines. */
INLINE void prefetch_turn(Stream *stream, const int lines) {
    for (int line = 0; line < lines; line++) __builtin_prefetch(stream->address + line * LINE, 0, PREFETCH_LOCALITY);
    stream->address += stream->step;
}
