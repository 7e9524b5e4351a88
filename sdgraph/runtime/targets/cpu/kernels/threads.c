/* The kernels are neither compiled nor linked with OpenMP. openmp.py finds the runtime that PyTorch has loaded, and
 * passes its functions to `use_openmp`. A second runtime would start threads that compete with PyTorch's for the cores. */
#include "threads.h"

/* What Intel's and LLVM's runtimes take as the place of a parallel region in the source. */
typedef struct {
    int32_t reserved, flags, more_reserved[2];
    const char *source;
} Location;

/* In the order of `_FUNCTIONS` in openmp.py. GNU's runtime has `gnu_parallel`, and Intel's and LLVM's have the rest. */
static struct {
    int (*thread_number)(void), (*team_size)(void);
    void (*gnu_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int32_t (*global_thread_number)(Location *);
    void (*request_threads)(Location *, int32_t caller, int32_t threads);
    void (*fork_call)(Location *, int32_t argument_count, void (*)(int32_t *, int32_t *, void *), ...);
} openmp;

EXPORT idx use_openmp(const void *functions) { return memcpy(&openmp, functions, sizeof openmp), 0; }

typedef struct {
    Tasks *tasks;
    const void *arguments;
    idx count;
    Schedule schedule;
    char padding[64]; /* keeps the counter, which every thread writes, off the cache line of the other fields */
    idx next;
} Loop;

/* Each thread of the team runs this. The runtime may have given the team fewer threads than were asked for. */
static void run_share(void *shared) {
    Loop *loop = shared;
    idx thread = openmp.thread_number(), team = openmp.team_size(), count = loop->count;
    if (loop->schedule == STATIC) {
        idx first = count * thread / team, end = count * (thread + 1) / team;
        if (first < end) loop->tasks(loop->arguments, first, end, thread);
        return;
    }
    for (idx first = __atomic_load_n(&loop->next, __ATOMIC_RELAXED); first < count;) {
        idx end = first + guided_range(count - first, team);
        if (!__atomic_compare_exchange_n(&loop->next, &first, end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        loop->tasks(loop->arguments, first, end, thread);
        first = __atomic_load_n(&loop->next, __ATOMIC_RELAXED);
    }
}

static void run_share_for_fork_call(int32_t *global_thread, int32_t *thread, void *loop) { run_share(loop); }

void run_tasks(Tasks *tasks, const void *arguments, idx count, Schedule schedule, idx threads) {
    static Location unknown = {.flags = 2 /* KMP_IDENT_KMPC */, .source = ";unknown;unknown;0;0;;"};
    Loop loop = {tasks, arguments, count, schedule};
    if (threads == 1 || count <= 1) {
        if (count) tasks(arguments, 0, count, 0);
    } else if (openmp.gnu_parallel) {
        openmp.gnu_parallel(run_share, &loop, threads, 0);
    } else {
        openmp.request_threads(&unknown, openmp.global_thread_number(&unknown), threads);
        openmp.fork_call(&unknown, 1, run_share_for_fork_call, &loop);
    }
}

#define ENOUGH_TASKS 8 /* for each thread; more tasks would hardly improve the balance */

/* The next smaller size of equal blocks, or 0. */
static idx smaller_block(Axis axis, idx size) {
    return size > axis.unit ? even_piece(axis.size, size - axis.unit, axis.unit) : 0;
}

/* Tries ever smaller blocks, and estimates for each size how long the busiest thread works. threads.h explains `Axis`. */
Blocks split_into_blocks(idx matrices, Axis rows, Axis columns, idx threads) {
    idx tallest = even_piece(rows.size, rows.limit, rows.unit), widest = even_piece(columns.size, columns.limit, columns.unit);
    idx enough = threads == 1 ? 0 : ENOUGH_TASKS * threads, shortest_time = INT64_MAX;
    Blocks best = {0};
    for (idx height = tallest; height; height = smaller_block(rows, height)) {
        idx down = divide_up(rows.size, height);
        for (idx width = widest; width; width = smaller_block(columns, width)) {
            idx across = divide_up(columns.size, width), tasks = matrices * down * across;
            /* A quarter of a task is added to the busiest thread's, because cores never run at quite the same speed. */
            idx quarter_tasks = 4 * divide_up(tasks, threads) + 1;
            idx time = quarter_tasks * (height + rows.overhead) * (width + columns.overhead);
            if (time < shortest_time) shortest_time = time, best = (Blocks){height, width, down, across};
            if (tasks >= enough) break;
        }
        if (matrices * down * divide_up(columns.size, widest) >= enough) break;
    }
    return best;
}
