/* Sharing a kernel's work among the threads of PyTorch's own OpenMP runtime. */
#pragma once
#include "simd.h"

/* Does the tasks from `first` to `end`. `thread` is less than the thread count, and selects a thread's scratch memory. */
typedef void Tasks(const void *arguments, idx first, idx end, idx thread);

/* These are OpenMP's schedules. With STATIC each thread does one range of tasks. With GUIDED a thread that has finished
 * takes another range, and the ranges get shorter towards the end. */
typedef enum { STATIC, GUIDED } Schedule;

INLINE idx guided_range(idx tasks_left, idx threads) { return divide_up(tasks_left, 2 * threads); }

/* Returns when all `count` tasks are done. */
void run_tasks(Tasks *tasks, const void *arguments, idx count, Schedule schedule, idx threads);

/* Threads cost more than they save below this many multiplications. The count is never between 1 and `threads`,
 * since GNU OpenMP would then end the spare threads and start new ones for the next kernel. */
INLINE idx threads_for(idx work, idx threads) { return work < 100000 ? 1 : threads; }

/* One axis of a kernel's result, which is cut into blocks. A block's size is a multiple of `unit`, and about `limit` at
 * most. Starting a block costs as much time as `overhead` more elements would. */
typedef struct {
    idx size, limit, unit, overhead;
} Axis;

typedef struct {
    idx height, width, down, across; /* the size of a block, and the number of blocks along each axis */
} Blocks;

#define NO_AXIS ((Axis){1, 1, 1, 0})

/* Cut each of `matrices` results into the blocks that this many threads finish soonest, with a block as a task. */
Blocks split_into_blocks(idx matrices, Axis rows, Axis columns, idx threads);
