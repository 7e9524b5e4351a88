/* Runs a short program of elementwise operators and norms on each row of a tensor, in one trip to memory.
 *
 * The program's values are numbered: first its inputs, and then each instruction's result. The last one is the output. */
#include "gemm.h"

/* rows.py has the same names in this order. */
enum { ADD, SUBTRACT, MULTIPLY, SCALE, SHIFT, ACTIVATE, RMS_NORM, LAYER_NORM, ROTATE_PAIRS, ROTATE_HALVES, MULTIPLY_COMPLEX };

#define MOST_REGISTERS 32
#define AXES 3 /* besides the last one */
#define OTHER_OF_PAIR(i) (i ^ 1)
#define FIRST_OF_PAIR(i) (i & ~1)
#define SECOND_OF_PAIR(i) (i | 1)
#define SIGN_IN_PAIR(i) (i % 2 ? 1.0f : -1.0f)

typedef struct {
    idx operation, a, b; /* `a` and `b` are numbers of values */
    double constant;
} Instruction;

typedef struct {
    const char *data;
    idx strides[AXES], is_bfloat16; /* in bytes; the last axis is dense */
} Input;

/* Each pair, taken as a complex number, times i. */
INLINE vec rotate_pairs(vec x) { return SHUFFLE(x, x, OTHER_OF_PAIR) * (vec){EACH_LANE(SIGN_IN_PAIR)}; }

INLINE float mean_square(const float *a, float centre, idx width) {
    vec sums[2] = {0};
    for (idx i = 0; i < width; i += 2 * LANES)
        for (int half = 0; half < 2; half++) {
            vec x = load(a + i + half * LANES) - centre;
            sums[half] += x * x;
        }
    return sum_in_halves(sums[0] + sums[1]) / width;
}

INLINE float mean_of(const float *a, idx width) {
    vec sums[2] = {0};
    for (idx i = 0; i < width; i += 2 * LANES) sums[0] += load(a + i), sums[1] += load(a + i + LANES);
    return sum_in_halves(sums[0] + sums[1]) / width;
}

#define EACH(expression)                       \
    for (idx i = 0; i < width; i += LANES) {   \
        vec x = load(a + i), y = load(b + i);  \
        (void)x, (void)y;                      \
        store(to + i, expression);             \
    }                                          \
    return

INLINE void run(idx operation, const float *a, const float *b, float constant, float *to, idx width) {
    switch (operation) {
    case ADD: EACH(x + y);
    case SUBTRACT: EACH(x - y);
    case MULTIPLY: EACH(x * y);
    case SCALE: EACH(x * constant);
    case SHIFT: EACH(x + constant);
    case ACTIVATE: EACH(activate(x, constant));
    case ROTATE_PAIRS: EACH(rotate_pairs(x));
    case ROTATE_HALVES: EACH(i < width / 2 ? -load(a + i + width / 2) : load(a + i - width / 2));
    case MULTIPLY_COMPLEX: EACH(x * SHUFFLE(y, y, FIRST_OF_PAIR) + rotate_pairs(x) * SHUFFLE(y, y, SECOND_OF_PAIR));
    default: {
        float centre = operation == LAYER_NORM ? mean_of(a, width) : 0;
        float factor = 1 / __builtin_sqrtf(mean_square(a, centre, width) + constant);
        EACH((x - centre) * factor);
    }
    }
}

typedef struct {
    const Instruction *program;
    const Input *inputs;
    idx input_count, count; /* the second is the number of all values */
    const idx *shape;
    float *out, *scratch;
    idx stride; /* between the values in the scratch memory */
} Rows;

static void run_program(const void *arguments, idx row, idx end, idx thread) {
    const Rows r = *(const Rows *)arguments;
    const idx width = r.shape[AXES], seconds = r.shape[1], thirds = r.shape[2];
    float *own = r.scratch + thread * r.count * r.stride;
    for (idx first = row / thirds / seconds, second = row / thirds % seconds, third = row % thirds; row < end; row++) {
        const float *values[MOST_REGISTERS];
        for (idx n = 0; n < r.input_count; n++) {
            const Input *input = r.inputs + n;
            const char *from = input->data + first * input->strides[0] + second * input->strides[1] + third * input->strides[2];
            values[n] = input->is_bfloat16 ? own + n * r.stride : (const float *)from;
            for (idx i = 0; input->is_bfloat16 && i < width; i += LANES)
                store(own + n * r.stride + i, (vec)((uvec)load_shorts((const uint8_t *)from + 2 * i) << 16));
        }
        for (idx n = r.input_count; n < r.count; n++) {
            const Instruction *step = r.program + n - r.input_count;
            float *to = n + 1 < r.count ? own + n * r.stride : r.out + row * width;
            run(step->operation, values[step->a], values[step->b], step->constant, to, width);
            values[n] = to;
        }
        if (++third == thirds) third = 0, second++;
        if (second == seconds) second = 0, first++;
    }
}

/* `shape` has AXES sizes, and then the rows' width, which is a multiple of 32. */
EXPORT idx run_on_rows(const Instruction *program, idx length, const Input *inputs, idx input_count, const idx *shape,
                       float *out, idx threads) {
    idx rows = shape[0] * shape[1] * shape[2], width = shape[AXES];
    threads = threads_for(rows * width * 4, threads);
    Rows r = {program, inputs, input_count, input_count + length, shape, out, NULL, width + 16};
    if (!(r.scratch = scratch_acquire(threads * r.count * r.stride))) return 1;
    run_tasks(run_program, &r, rows, STATIC, threads);
    scratch_release();
    return 0;
}
