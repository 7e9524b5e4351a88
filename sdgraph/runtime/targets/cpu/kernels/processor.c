/* Says which builds of the kernels this processor can run. This file is a library of its own, and is compiled for
 * the oldest processors of its architecture. The names are those of `VARIANTS` in build.py. */
#define _GNU_SOURCE
#include "simd.h"

#define IS(text) (!strcmp(variant, text))

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <unistd.h>
#endif

#define HAS_ALL(bits, wanted) (((bits) & (wanted)) == (wanted))

/* Linux lets a process use AMX only after it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). */
static int may_use_amx(void) {
#ifdef __linux__
    return syscall(158L, 0x1023L, 18L) == 0;
#else
    return 1;
#endif
}

static int supports_extensions(const char *variant) {
    struct {
        unsigned a, b, c, d;
    } vendor = {0}, basic = {0}, extended = {0}, newer = {0};
    __get_cpuid(0, &vendor.a, &vendor.b, &vendor.c, &vendor.d);
    __get_cpuid(1, &basic.a, &basic.b, &basic.c, &basic.d);
    __get_cpuid_count(7, 0, &extended.a, &extended.b, &extended.c, &extended.d);
    if (extended.a >= 1) __get_cpuid_count(7, 1, &newer.a, &newer.b, &newer.c, &newer.d);
    if (!HAS_ALL(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return 0;

    unsigned saved, upper; /* the groups of registers that the operating system saves when it switches threads */
    __asm__("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
    int avx2 = HAS_ALL(saved, 0x6) && HAS_ALL(extended.b, bit_AVX2 | bit_BMI | bit_BMI2);
    unsigned skylake = bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL;
    int avx512 = avx2 && HAS_ALL(saved, 0xe0) && HAS_ALL(extended.b, skylake);
    int avx512_vnni = avx512 && HAS_ALL(extended.c, 1u << 11);

    if (IS("avx2")) return avx2;
    if (IS("avx2-vnni")) return avx2 && HAS_ALL(newer.a, 1u << 4);
    if (IS("avx512")) return avx512;
    if (IS("avx512-vnni")) return avx512_vnni;
    if (IS("avx512-amd")) return avx512_vnni && vendor.b == signature_AMD_ebx;
    return IS("amx") && avx512_vnni && HAS_ALL(saved, 3u << 17) && HAS_ALL(extended.d, 3u << 24) && may_use_amx();
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static int has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static int supports_extensions(const char *variant) {
    return IS("dotprod") || (IS("i8mm") && has_feature("hw.optional.arm.FEAT_I8MM")); /* the M1 has dot products */
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int supports_extensions(const char *variant) {
    int dotprod = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
    return dotprod && (IS("dotprod") || (IS("i8mm") && i8mm));
}

#else
static int supports_extensions(const char *variant) { return 0; }
#endif

EXPORT idx supports(const char *variant) { return IS("generic") || supports_extensions(variant); }
