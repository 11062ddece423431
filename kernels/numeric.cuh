// Conversions and arithmetic on a vec4: the four consecutive values that one thread holds.

// The architecture whose instructions are used. Tests lower it to run the older code on a new GPU.
#ifndef FEATURES
#define FEATURES __CUDA_ARCH__
#endif

constexpr u32 FULL_WARP = 0xFFFFFFFFu;

DEVICE u32 to_bits(float value) { return __float_as_uint(value); }
DEVICE float from_bits(u32 word) { return __uint_as_float(word); }
DEVICE float canonicalize_nan(float value) { return value != value ? from_bits(NAN_BITS) : value; }
DEVICE float4 operator*(float4 v, float factor) { return {v.x * factor, v.y * factor, v.z * factor, v.w * factor}; }
DEVICE float4 operator/(float4 v, float divisor) { return {v.x / divisor, v.y / divisor, v.z / divisor, v.w / divisor}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Value `index` of consecutive vec4s. It must be a constant, for them to stay in registers.
DEVICE float& get_value(float4* vectors, u32 index) {
    float4& v = vectors[index / 4];
    return index % 4 == 0 ? v.x : index % 4 == 1 ? v.y : index % 4 == 2 ? v.z : v.w;
}

// The f32 bits of the least magnitude that rounds to infinity in `dtype`.
DEVICE u32 get_overflow_bits(u8 dtype) {
    return dtype == DTYPE_F16 ? F16_OVERFLOW_BITS : dtype == DTYPE_BF16 ? BF16_OVERFLOW_BITS : F32_OVERFLOW_BITS;
}

// Whether `value` is NaN, or has a magnitude of at least `overflow_bits`.
DEVICE bool overflows(float value, u32 overflow_bits) { return !(fabsf(value) < from_bits(overflow_bits)); }
DEVICE bool overflows(float4 v, u32 overflow_bits) {
    return overflows(v.x, overflow_bits) | overflows(v.y, overflow_bits) | overflows(v.z, overflow_bits) | overflows(v.w, overflow_bits);
}

DEVICE float clamp_magnitude(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }

// Limits the values that do not overflow to a magnitude of `limit`.
DEVICE float4 saturate(float4 v, float limit, u32 overflow_bits) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        float& value = get_value(&v, i);
        value = overflows(value, overflow_bits) ? value : clamp_magnitude(value, limit);
    }
    return v;
}

// The largest `word` of each LANES consecutive threads.
template <u32 LANES>
DEVICE u32 warp_reduce_max(u32 word) {
#if FEATURES >= 800
    if constexpr (LANES == 32) {
        asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(word));
        return word;
    }
#endif
    UNROLL for (u32 step = 1; step < LANES; step *= 2) word = max(word, __shfl_xor_sync(FULL_WARP, word, step));
    return word;
}

DEVICE u32 to_f16x2(float low, float high) {
    u32 pair;
#if FEATURES >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE float2 from_f16x2(u32 pair) {
    float2 values;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

DEVICE u32 to_bf16x2(float low, float high) {
#if FEATURES >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    u32 a = low != low ? NAN_BITS : to_bits(low) + 0x7FFF + (to_bits(low) >> 16 & 1);
    u32 b = high != high ? NAN_BITS : to_bits(high) + 0x7FFF + (to_bits(high) >> 16 & 1);
    return __byte_perm(a, b, 0x7632);
#endif
}

// Adding this rounds a small float to an integer and leaves it in the low bits. The conversion
// instructions are several times slower.
constexpr float TO_INTEGER = 12582912.0f;

DEVICE u32 pack_low_bytes(u32 a, u32 b, u32 c, u32 d) {
    return __byte_perm(__byte_perm(a, b, 0x0040), __byte_perm(c, d, 0x0040), 0x5410);
}

// The four bytes of `word` as floats, each minus `bias`.
DEVICE float4 unpack_biased_bytes(u32 word, float bias) {
    float v[4];
    UNROLL for (u32 i = 0; i < 4; i++) v[i] = from_bits(__byte_perm(word, to_bits(TO_INTEGER), 0x7650 + i)) - (TO_INTEGER + bias);
    return {v[0], v[1], v[2], v[3]};
}

template <u32 ROWS>
DEVICE void divide(float4 (&vectors)[ROWS], u32 divisor) {
    if (divisor & (divisor - 1)) {
        UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = vectors[row] / float(divisor);
    } else {
        // The exact reciprocal of a power of two.
        UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = vectors[row] * from_bits(0x7F000000 - to_bits(float(divisor)));
    }
}

// Scales `total` in f64. A mean of finite inputs is limited to the magnitudes below `overflow_bits`.
DEVICE float scale_in_f64(const PassArgs& pass, double total, u32 overflow_bits) {
    float result = total * pass.scale;
    return pass.is_mean && isfinite(total) ? clamp_magnitude(result, from_bits(overflow_bits - 1)) : result;
}
