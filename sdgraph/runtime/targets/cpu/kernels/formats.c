/* One decoder for each weight format, and the table of them. A new format is a function and a row here. */
#include "formats.h"

#include "gemm.h"

#define EACH_VECTOR(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i += LANES)
#define ITSELF(i) i

INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

INLINE ivec signed_bytes(const uint8_t *from) { return (ivec)((uvec)load_bytes(from) << 24) >> 24; }

/* Floats with a sign bit, `e` bits of exponent and `m` of mantissa. Magnitudes from `first_special` on become NaN. */
INLINE vec small_floats(ivec bits, int e, int m, int first_special) {
    int bias = (1 << (e - 1)) - 1;
    ivec size = bits & ((1 << (e + m)) - 1), is_subnormal = size < (1 << m);
    ivec normal = (size << (23 - m)) + ((127 - bias) << 23);
    ivec subnormal = (ivec)(to_floats(size) * (1.0f / (1 << (bias + m - 1))));
    ivec sign = (ivec)((uvec)bits >> (e + m) << 31);
    return (vec)((is_subnormal & subnormal) | (~is_subnormal & normal) | sign | (size >= first_special));
}

INLINE vec halves(ivec bits) {
    ivec is_infinite = (bits & 0x7fff) == 0x7c00; /* clearing a NaN's mantissa, and its sign if that was 0 */
    return (vec)((ivec)small_floats(bits, 5, 10, 0x7c00) & ~(is_infinite & (0x7fffff | (ivec)((uvec)~bits >> 15 << 31))));
}

/* One float16, in every lane. */
INLINE vec half_at(const uint8_t *from) {
#if defined(AVX_REGISTERS) && defined(__AVX2__) && defined(__F16C__)
    typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
    vec x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"((uint16_t)(from[0] | from[1] << 8) + (shorts){0}));
    return x;
#else
    return halves((from[0] | from[1] << 8) + (ivec){0});
#endif
}

/* The nearest float16, if `in_half`. Adding a number 2^13 times as large pushes the lower bits out. */
INLINE vec rounded(vec x, int in_half) {
    if (!in_half) return x;
    vec large = at_least((vec)((ivec)x & 0x7f800000), splat(0x1p-14f)) * 0x1.8p13f;
    return (x + large) - large;
}

/* Values i and on of a GGML bit field. Each `lanes` bytes hold that many values in their lowest `bits` bits, the next
 * that many above those, and so on. */
INLINE ivec field(const uint8_t *from, int bits, int lanes, int i) {
    int values = 8 / bits * lanes;
    return load_bytes(from + i / values * lanes + i % lanes) >> (i % values / lanes * bits) & ((1 << bits) - 1);
}

INLINE ivec fifth_bits(const uint8_t *from, int i) {
    int32_t bits;
    memcpy(&bits, from, 4);
    return ((bits >> i) + (ivec){0}) >> (ivec){EACH_LANE(ITSELF)} << 4 & 16;
}

INLINE vec scaled(ivec codes, vec scale, int in_half) { return rounded(to_floats(codes) * scale, in_half); }

INLINE vec shifted(ivec codes, vec scale, vec offset, int in_half) {
    return rounded(scaled(codes, scale, in_half) + offset, in_half);
}

/* A K-quant's block has 16 signed bytes of scales or minima, which multiply one of its two float16 numbers. */
INLINE void group_factors(const void *bytes, vec factor, int in_half, float *to) {
    EACH_VECTOR(i, 16) store(to + i, scaled(signed_bytes((const uint8_t *)bytes + i), factor, in_half));
}

/* Q4_K and Q5_K start with two float16 numbers, and eight 6-bit scales and minima in twelve bytes. */
INLINE void six_bit_factors(const uint8_t *block, int in_half, float *scales, float *offsets) {
    uint32_t in[3];
    memcpy(in, block + 4, 12);
    uint32_t __attribute__((vector_size(16))) out = {
        in[0] & 0x3f3f3f3f, (in[2] & 0x0f0f0f0f) | (in[0] >> 2 & 0x30303030),
        in[1] & 0x3f3f3f3f, (in[2] >> 4 & 0x0f0f0f0f) | (in[1] >> 2 & 0x30303030)};
    group_factors(&out, half_at(block), in_half, scales);       /* the first eight count */
    group_factors(&out, -half_at(block + 2), in_half, offsets); /* the last eight count */
}

/* A decoder turns DECODED values' worth of blocks into floats. `h` is `Stored.in_half`. */
#define DECODER(name) static void name(const uint8_t *b, int h, float *to)
#define EACH_BLOCK(bytes) for (const uint8_t *end = b + DECODED / 32 * bytes; b < end; b += bytes, to += 32) EACH_VECTOR(i, 32)

DECODER(q8_0) { EACH_BLOCK(34) store(to + i, scaled(signed_bytes(b + 2 + i), half_at(b), h)); }
DECODER(q4_0) { EACH_BLOCK(18) store(to + i, scaled(field(b + 2, 4, 16, i) - 8, half_at(b), h)); }
DECODER(q4_1) { EACH_BLOCK(20) store(to + i, shifted(field(b + 4, 4, 16, i), half_at(b), half_at(b + 2), h)); }

DECODER(q5_0) {
    EACH_BLOCK(22) store(to + i, scaled((field(b + 6, 4, 16, i) | fifth_bits(b + 2, i)) - 16, half_at(b), h));
}

DECODER(q5_1) {
    EACH_BLOCK(24) store(to + i, shifted(field(b + 8, 4, 16, i) | fifth_bits(b + 4, i), half_at(b), half_at(b + 2), h));
}

DECODER(q2_k) {
    float scales[16], offsets[16];
    EACH_VECTOR(g, 16) store(scales + g, scaled(load_bytes(b + g) & 15, half_at(b + 80), h));
    EACH_VECTOR(g, 16) store(offsets + g, scaled(load_bytes(b + g) >> 4, -half_at(b + 82), h));
    EACH_VECTOR(i, 256) store(to + i, shifted(field(b + 16, 2, 32, i), splat(scales[i / 16]), splat(offsets[i / 16]), h));
}

DECODER(q3_k) {
    int8_t sixes[16];
    float scales[16];
    for (int g = 0; g < 16; g++) sixes[g] = ((b[96 + g % 8] >> g / 8 * 4 & 15) | (b[104 + g % 4] >> g / 4 * 2 & 3) << 4) - 32;
    group_factors(sixes, half_at(b + 108), h, scales);
    EACH_VECTOR(i, 256) store(to + i, scaled((field(b + 32, 2, 32, i) | field(b, 1, 32, i) << 2) - 4, splat(scales[i / 16]), h));
}

DECODER(q4_k) {
    float scales[16], offsets[16];
    six_bit_factors(b, h, scales, offsets);
    EACH_VECTOR(i, 256) store(to + i, shifted(field(b + 16, 4, 32, i), splat(scales[i / 32]), splat(offsets[8 + i / 32]), h));
}

DECODER(q5_k) {
    float scales[16], offsets[16];
    six_bit_factors(b, h, scales, offsets);
    EACH_VECTOR(i, 256) {
        ivec codes = field(b + 48, 4, 32, i) | field(b + 16, 1, 32, i) << 4;
        store(to + i, shifted(codes, splat(scales[i / 32]), splat(offsets[8 + i / 32]), h));
    }
}

DECODER(q6_k) {
    float scales[16];
    group_factors(b + 192, half_at(b + 208), h, scales);
    EACH_VECTOR(i, 256) {
        ivec codes = field(b, 4, 64, i) | field(b + 128, 2, 32, i) << 4;
        store(to + i, scaled(codes - 32, splat(scales[i / 16]), h));
    }
}

#define EACH_VALUE for (int i = 0; i < DECODED; i += LANES)

DECODER(f32) { memcpy(to, b, 4 * DECODED); }
DECODER(f16) { EACH_VALUE store(to + i, halves(load_shorts(b + 2 * i))); }
DECODER(bf16) { EACH_VALUE store(to + i, (vec)((uvec)load_shorts(b + 2 * i) << 16)); }
DECODER(int8) { EACH_VALUE store(to + i, to_floats(signed_bytes(b + i))); }
DECODER(fp8_e4m3) { EACH_VALUE store(to + i, small_floats(load_bytes(b + i), 4, 3, 0x7f)); }
DECODER(fp8_e5m2) { EACH_VALUE store(to + i, halves(load_bytes(b + i) << 8)); }

/* Each byte has two values, the first in its upper half. `decode` applies the block scales. */
DECODER(nvfp4) {
    for (int i = 0; i < DECODED; i += 2 * LANES) {
        ivec pairs = load_bytes(b + i / 2), first = pairs >> 4, second = pairs & 15;
        store(to + i, small_floats(SHUFFLE(first, second, FIRST_HALVES), 2, 1, 8));
        store(to + i + LANES, small_floats(SHUFFLE(first, second, SECOND_HALVES), 2, 1, 8));
    }
}

static const struct {
    const char *name;
    idx bytes; /* of DECODED values */
    void (*decoder)(const uint8_t *, int, float *);
} FORMATS[] = {
#define ROW(name, bytes) {#name, bytes, name}
    ROW(f32, 1024),  ROW(f16, 512),  ROW(bf16, 512), ROW(int8, 256), ROW(fp8_e4m3, 256), ROW(fp8_e5m2, 256),
    ROW(nvfp4, 128), ROW(q8_0, 272), ROW(q4_0, 144), ROW(q4_1, 160), ROW(q5_0, 176),     ROW(q5_1, 192),
    ROW(q2_k, 84),   ROW(q3_k, 110), ROW(q4_k, 144), ROW(q5_k, 176), ROW(q6_k, 210),
};

/* -1 for a format that has no decoder. */
EXPORT idx format_number(const char *name) {
    for (size_t number = 0; number < sizeof FORMATS / sizeof *FORMATS; number++)
        if (!strcmp(FORMATS[number].name, name)) return number;
    return -1;
}

/* NVFP4 has an fp8 scale for every 16 values. The scales are kept as cuBLAS wants them, in tiles of 128 rows by 4. */
static void apply_block_scales(const Stored *weight, idx row, idx first, float *to) {
    idx tiles = divide_up(weight->depth, 64);
    const uint8_t *from = weight->block_scales + row / 128 * tiles * 512 + row % 32 * 16 + row % 128 / 32 * 4;
    uint8_t bytes[16] = {0};
    float scales[16];
    for (idx tile = first / 64; tile < least(tiles, first / 64 + 4); tile++) memcpy(bytes + tile % 4 * 4, from + tile * 512, 4);
    EACH_VECTOR(g, 16) store(scales + g, small_floats(load_bytes(bytes + g), 4, 3, 0x7f));
    for (idx i = 0; i < least(DECODED, weight->depth - first); i += LANES) store(to + i, load(to + i) * scales[i / 16]);
}

void decode(const Stored *weight, idx row, idx first, float *to) {
    idx bytes = FORMATS[weight->format].bytes, count = weight->depth - first;
    const uint8_t *from = weight->codes + row * weight->row_bytes + first / DECODED * bytes;
    uint8_t padded[4 * DECODED];
    if (count < DECODED) { /* in every format, zero bytes decode to zeros */
        memset(padded, 0, bytes);
        from = memcpy(padded, from, count * bytes / DECODED);
    }
    FORMATS[weight->format].decoder(from, weight->in_half, to);
    if (weight->block_scales) apply_block_scales(weight, row, first, to);
    if (weight->scale) {
        float scale = weight->scale[row * weight->scale_step];
        EACH_VALUE store(to + i, load(to + i) * scale);
    }
}

void prefetch_values(const Stored *weight, idx row, idx first, idx count) {
    idx bytes = FORMATS[weight->format].bytes;
    const uint8_t *from = weight->codes + row * weight->row_bytes + first / DECODED * bytes;
    for (idx at = 0; at < count / DECODED * bytes + 63; at += 64) __builtin_prefetch(from + at, 0, 2);
}

typedef struct {
    const Stored *weight;
    float *out;
} Decoding;

static void decode_rows(const void *arguments, idx row, idx end, idx thread) {
    const Decoding d = *(const Decoding *)arguments;
    for (idx depth = d.weight->depth; row < end; row++)
        for (idx first = 0; first < depth; first += DECODED) {
            float values[DECODED];
            decode(d.weight, row, first, values);
            memcpy(d.out + row * depth + first, values, 4 * least(DECODED, depth - first));
        }
}

/* The whole matrix as float32, for a product that the C kernels don't compute. */
EXPORT idx dequantize(const Stored *weight, float *out, idx threads) {
    threads = threads_for(weight->outputs * weight->depth, threads);
    run_tasks(decode_rows, &(Decoding){weight, out}, weight->outputs, STATIC, threads);
    return 0;
}
