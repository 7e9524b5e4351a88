/* AMX's instructions in plain C, after the pseudocode in Intel's manual. It takes the place of amx_instructions.h. */
#if defined(INT8) || defined(INT16)
#define AMX
#define AMX_INSTRUCTIONS
#include <stdint.h>
#include <string.h>

static _Thread_local int8_t registers[8][16][64];
static _Thread_local int is_configured;

static void begin_products(void) { is_configured = 1; }
static void end_products(void) { is_configured = 0, memset(registers, 0x55, sizeof registers); }

/* A real processor raises SIGILL if a thread uses a register before it has configured their shapes. */
static int8_t (*tile_register(int number))[64] {
    if (!is_configured) __builtin_trap();
    return registers[number];
}

static void LOAD_REGISTER(int number, const void *from, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(tile_register(number)[row], (const char *)from + row * stride, 64);
}

static void STORE_REGISTER(int number, void *to, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)to + row * stride, tile_register(number)[row], 64);
}

#define STREAM_REGISTER LOAD_REGISTER
#define CLEAR_FIRST_FOUR_REGISTERS() memset(tile_register(0), 0, 4 * sizeof *registers)

#ifdef INT8
typedef uint8_t RightByte; /* TDPBSUD */
#else
typedef int8_t RightByte; /* TDPBSSD */
#endif

static __attribute__((noinline, optimize("O3"))) void ADD_PRODUCT(int sums, int left, int right) {
    int8_t(*a)[64] = tile_register(left), (*b)[64] = tile_register(right);
    int16_t columns[16][64];
    for (int n = 0; n < 16; n++)
        for (int k = 0; k < 64; k++) columns[n][k] = (RightByte)b[k / 4][4 * n + k % 4];
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 16; n++) {
            int32_t sum = 0;
            for (int k = 0; k < 64; k++) sum += (int16_t)a[m][k] * columns[n][k];
            ((int32_t *)registers[sums][m])[n] += sum;
        }
}
#endif
