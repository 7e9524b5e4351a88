/* Fetching a kernel's next weights and activations while its matrix product runs.
 *
 * A product works within the caches, and the steps before and after it mostly wait for memory. So a kernel lists the
 * regions that those steps will touch, and each tile of the product prefetches a slice of them. The prefetches are
 * spread over the tile's inner loop, since a burst of them would stall it. */
#pragma once
#include "simd.h"

#define LINE 16 /* the floats in a cache line */

/* `rows` rows of `width` floats, which start `step` floats apart. */
typedef struct {
    const float *start;
    idx rows, width, step;
} Region;

/* A queue of at most three regions to prefetch. When a row is done, its region is shortened by that row. */
typedef struct {
    Region regions[3];
    idx count, floats;   /* how many regions and floats were added */
    idx current, column; /* the next slice starts at this column, in the first row of this region */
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

/* Take a slice of at most `floats` floats, which ends with its row at the latest. Return the stream that covers it in a
 * loop of `turns` turns. When nothing is left, the stream stays at `cached`: any address that is in the cache already. */
INLINE Stream next_slice(Upcoming *upcoming, idx floats, idx turns, const float *cached) {
    if (upcoming->current == upcoming->count) return (Stream){cached, 0};
    Region *region = upcoming->regions + upcoming->current;
    const float *start = region->start + upcoming->column;
    floats = least(floats, region->width - upcoming->column), upcoming->column += floats;
    if (upcoming->column == region->width) {
        upcoming->column = 0, region->start += region->step;
        if (!--region->rows) upcoming->current++;
    }
    return (Stream){start, (uint32_t)(floats + turns - 1) / (uint32_t)turns}; /* older Xeons divide 64 bits slowly */
}

/* The stream's step must be at most `lines` cache lines. */
INLINE void prefetch_turn(Stream *stream, const int lines) {
    for (int line = 0; line < lines; line++) __builtin_prefetch(stream->address + line * LINE, 0, PREFETCH_LOCALITY);
    stream->address += stream->step;
}
