/* The instructions of Intel's matrix unit, AMX. It has eight registers, each of 16 rows by 64 bytes. */
#ifndef AMX_INSTRUCTIONS
#define AMX_INSTRUCTIONS

/* `stride` is in bytes. */
#define LOAD_WITH(instruction, number, from, stride) \
    __asm__ volatile(instruction " (%0,%1,1), %%tmm" #number : : "r"(from), "r"((idx)(stride)) : "memory")
#define LOAD_REGISTER(number, from, stride) LOAD_WITH("tileloadd", number, from, stride)
/* This form of load doesn't push other data out of the first-level cache. */
#define STREAM_REGISTER(number, from, stride) LOAD_WITH("tileloaddt1", number, from, stride)
#define STORE_REGISTER(number, to, stride) \
    __asm__ volatile("tilestored %%tmm" #number ", (%0,%1,1)" : : "r"(to), "r"((idx)(stride)) : "memory")
#define CLEAR_FIRST_FOUR_REGISTERS() __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3")

/* sums += left * right. A row of `right` has four bytes of each of 16 columns. In the int8 build those are unsigned. */
#ifdef INT8
#define MULTIPLY_REGISTERS "tdpbsud"
#else
#define MULTIPLY_REGISTERS "tdpbssd"
#endif
#define ADD_PRODUCT(sums, left, right) \
    __asm__ volatile(MULTIPLY_REGISTERS " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

/* Each thread calls this before it multiplies, since oneDNN may have set other shapes. */
INLINE void begin_products(void) {
    /* Palette 1; then 64 bytes a row for each register; then 16 rows for each. */
    static const uint16_t shapes[32] = {[0] = 1, [8 ... 15] = 64, [24 ... 27] = 16 << 8 | 16};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void end_products(void) { __asm__ volatile("tilerelease"); }

#endif
