/* The kernels' scratch memory, and advice to the operating system about large tensors. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "gemm.h"

#define HUGE_PAGE (2 << 20)

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>
static SRWLOCK scratch_lock = SRWLOCK_INIT;
#define lock AcquireSRWLockExclusive
#define unlock ReleaseSRWLockExclusive
#define free_aligned _aligned_free
static void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, 4096); }
#else
#include <pthread.h>
#include <sys/mman.h>
static pthread_mutex_t scratch_lock = PTHREAD_MUTEX_INITIALIZER;
#define lock pthread_mutex_lock
#define unlock pthread_mutex_unlock
#define free_aligned free
static void *allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, HUGE_PAGE, bytes) ? NULL : memory;
}
#endif

/* Faulting in a large new tensor 4 kB at a time can take longer than computing it. */
EXPORT idx prefer_huge_pages(char *start, idx bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = HUGE_PAGE;
    uintptr_t first = ((uintptr_t)start + huge - 1) & -huge, last = ((uintptr_t)start + bytes) & -huge;
    if (first < last) madvise((void *)first, last - first, MADV_HUGEPAGE);
#endif
    return 0;
}

static void *scratch;
static idx scratch_floats;

float *scratch_acquire(idx floats) {
    lock(&scratch_lock);
    if (floats > scratch_floats) {
        free_aligned(scratch);
        scratch_floats = round_up(floats, HUGE_PAGE / sizeof(float));
        if (!(scratch = allocate_aligned(scratch_floats * sizeof(float)))) {
            scratch_floats = 0;
            unlock(&scratch_lock);
            return NULL;
        }
        prefer_huge_pages(scratch, scratch_floats * sizeof(float));
    }
    return scratch;
}

void scratch_release(void) { unlock(&scratch_lock); }
