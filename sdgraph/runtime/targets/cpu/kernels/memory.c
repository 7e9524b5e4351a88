#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "gemm.h"

/* Faulting in a large new tensor 4 kB at a time can take longer than computing it. */
idx prefer_huge_pages(char *start, idx bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = 2 << 20;
    uintptr_t first = ((uintptr_t)start + huge - 1) & -huge, last = ((uintptr_t)start + bytes) & -huge;
    if (first < last) madvise((void *)first, last - first, MADV_HUGEPAGE);
#endif
    return 0;
}

static pthread_mutex_t scratch_lock = PTHREAD_MUTEX_INITIALIZER;
static void *scratch;
static idx scratch_floats;

float *scratch_acquire(idx floats) {
    pthread_mutex_lock(&scratch_lock);
    if (floats > scratch_floats) {
        free(scratch);
        scratch_floats = round_up(floats, 1 << 19);
        if (posix_memalign(&scratch, 2 << 20, scratch_floats * sizeof(float))) {
            scratch = NULL, scratch_floats = 0;
            pthread_mutex_unlock(&scratch_lock);
            return NULL;
        }
        prefer_huge_pages(scratch, scratch_floats * sizeof(float));
    }
    return scratch;
}

void scratch_release(void) { pthread_mutex_unlock(&scratch_lock); }
