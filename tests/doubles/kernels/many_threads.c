/* Takes the place of `run_tasks` (link with --wrap=run_tasks), to show how a kernel's tasks would fill many threads.
 *
 * The tasks run one after another. Each range is booked to the thread that would have taken it, by its number of tasks
 * or, after `measure_time(1)`, by its duration. */
#include <time.h>

#include "threads.h"

#define MOST_THREADS 256

static double busy, elapsed; /* the sum of all threads' work, and how long the slowest thread took */
static int is_timed, depth;

EXPORT void measure_time(int on) { is_timed = on; }

EXPORT void read_and_reset(double *to) { to[0] = busy, to[1] = elapsed, busy = elapsed = 0; }

static double now(void) {
    struct timespec time;
    return clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time), time.tv_sec + time.tv_nsec * 1e-9;
}

void __wrap_run_tasks(Tasks *tasks, const void *arguments, idx count, Schedule schedule, idx threads) {
    if (depth) return tasks(arguments, 0, count, 0); /* within a task, and so on that task's thread */
    double finished[MOST_THREADS] = {0}, slowest = 0;
    depth++;
    for (idx first = 0, end, turn = 0; first < count; first = end, turn++) {
        idx thread = schedule == STATIC ? turn : 0;
        for (idx other = 0; schedule == GUIDED && other < threads; other++)
            if (finished[other] < finished[thread]) thread = other;
        end = schedule == STATIC || threads == 1 ? count * (turn + 1) / threads : first + guided_range(count - first, threads);
        double started = now();
        /* All use the first thread's scratch memory. It is then in cache, as each real thread's own would be. */
        if (first < end) tasks(arguments, first, end, 0);
        double work = is_timed ? now() - started : (double)(end - first) / count;
        busy += work, finished[thread] += work;
        if (finished[thread] > slowest) slowest = finished[thread];
    }
    depth--, elapsed += slowest;
}
