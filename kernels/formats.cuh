// One struct for each format of src/format/table.rs. src/format/scalar.rs defines their bits.
//
// A warp holds a row of 128 consecutive values, one vec4 for each thread, so that all its memory
// accesses are coalesced. Two rows make a tile. A format has:
//   Word         the codes of a vec4
//   Scale        the type of a block's scale, if SCALE_BYTES is not zero
//   find_scales  the scale of this thread's vec4 in each row of a tile
//   encode, decode

constexpr u32 ROW_LEN = 128;

// What an encoder needs to know besides the values and their scale.
struct Rounding {
    u32 random_index;   // Of the vec4's first value.
    u32 overflow_bits;  // Of the tensor's dtype. Smaller magnitudes must not round up to it.
    u32 coarse_scale_bits;
    u32 headroom;
};

template <Format FORMAT>
struct Unscaled : FormatProperties<FORMAT> {
    typedef u8 Scale;
    static DEVICE void find_scales(const float4*, u32* scales, const Rounding&) { scales[0] = scales[1] = 0; }
};

struct F32 : Unscaled<FORMAT_NONE> {
    typedef float4 Word;
    static DEVICE Word pack(float4 v) { return {canonicalize_nan(v.x), canonicalize_nan(v.y), canonicalize_nan(v.z), canonicalize_nan(v.w)}; }
    static DEVICE Word encode(float4 v, u32, const Rounding&) { return pack(v); }
    static DEVICE float4 decode(Word word, u32) { return word; }
};

// The values of an uncompressed fp16 tensor.
struct F16 : Unscaled<FORMAT_NONE> {
    typedef uint2 Word;
    static DEVICE Word pack(float4 v) { return {to_f16x2(v.x, v.y), to_f16x2(v.z, v.w)}; }
    static DEVICE float4 unpack(Word word) {
        float2 low = from_f16x2(word.x), high = from_f16x2(word.y);
        return {low.x, low.y, high.x, high.y};
    }
    static DEVICE Word encode(float4 v, u32, const Rounding&) { return pack(v); }
    static DEVICE float4 decode(Word word, u32) { return unpack(word); }
};

struct Bf16 : Unscaled<FORMAT_BF16> {
    typedef uint2 Word;
    static DEVICE Word pack(float4 v) { return {to_bf16x2(v.x, v.y), to_bf16x2(v.z, v.w)}; }
    static DEVICE float4 unpack(Word w) {
        return {from_bits(w.x << 16), from_bits(w.x & 0xFFFF0000), from_bits(w.y << 16), from_bits(w.y & 0xFFFF0000)};
    }
    static DEVICE Word encode(float4 v, u32, const Rounding& rounding) {
        if (UNLIKELY(overflows(v, BF16_OVERFLOW_BITS))) v = saturate(v, from_bits(BF16_OVERFLOW_BITS - 1), rounding.overflow_bits);
        return pack(v);
    }
    static DEVICE float4 decode(Word word, u32) { return unpack(word); }
};

// The scale is the largest exponent field of the block's finite values.
struct Fp16 : FormatProperties<FORMAT_FP16> {
    typedef uint2 Word;
    typedef u8 Scale;

    // Its top byte is the exponent plus one, which wraps to zero for NaN and infinity.
    static DEVICE u32 get_sort_key(float value) { return to_bits(value) * 2 + (1 << 24); }
    static DEVICE u32 get_sort_key(float4 v) { return max(max(get_sort_key(v.x), get_sort_key(v.y)), max(get_sort_key(v.z), get_sort_key(v.w))); }

    static DEVICE void find_scales(const float4* tile, u32* scales, const Rounding& rounding) {
        u32 max_key = warp_reduce_max<32>(max(get_sort_key(tile[0]), get_sort_key(tile[1]))) >> 24;
        scales[0] = scales[1] = (max(max_key, MIN_EXPONENT + 1) - 1) | rounding.coarse_scale_bits;
    }
    static DEVICE Word encode(float4 v, u32 scale, const Rounding& rounding) {
        v = v * from_bits((268 - scale - rounding.headroom) << 23);
        if (UNLIKELY(scale == 254)) v = saturate(v, from_bits(MAX_FP16_CODE_BITS), F32_OVERFLOW_BITS);
        return F16::pack(v);
    }
    static DEVICE float get_step(u32 scale, u32 headroom) { return from_bits((scale + headroom - 14) << 23); }
    static DEVICE float4 decode(Word word, u32 scale) { return F16::unpack(word) * get_step(scale, 0); }
};

// The scale is the block's absmax, rounded up to a bf16 unless that overflows the tensor's dtype. A
// block with a non-finite value has zero codes and an infinite step, and so decodes to NaN.
template <Format FORMAT>
struct AbsmaxScaled : FormatProperties<FORMAT> {
    typedef u16 Scale;
    using FormatProperties<FORMAT>::BLOCK_LEN;
    using FormatProperties<FORMAT>::QMAX;

    static DEVICE u32 get_magnitude_bits(float value) { return to_bits(value) & 0x7FFFFFFF; }
    // The larger magnitude, or NaN.
    static DEVICE float max_magnitude(float a, float b) {
#if FEATURES >= 800
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
        return a;
#else
        return from_bits(max(get_magnitude_bits(a), get_magnitude_bits(b)));
#endif
    }
    static DEVICE void find_scales(const float4* tile, u32* scales, const Rounding& rounding) {
        UNROLL for (u32 row = 0; row < 2; row++) {
            float4 v = tile[row];
            u32 absmax_bits = warp_reduce_max<BLOCK_LEN / 4>(to_bits(max_magnitude(max_magnitude(v.x, v.y), max_magnitude(v.z, v.w))));
            u32 limit = absmax_bits < rounding.overflow_bits ? (rounding.overflow_bits - 1) >> 16 : NON_FINITE_ABSMAX;
            scales[row] = min(max((absmax_bits + 0xFFFF) >> 16, MIN_ABSMAX), limit);
        }
    }
    static DEVICE float4 normalize(float4 v, u32 absmax) { return v * (float(QMAX) / from_bits(absmax << 16)); }
    static DEVICE u32 zero_if_non_finite(u32 codes, u32 absmax) { return absmax == NON_FINITE_ABSMAX ? 0 : codes; }
    static DEVICE float get_step(u32 absmax) { return from_bits(absmax << 16) * (1.0f / QMAX); }
};

struct Int8 : AbsmaxScaled<FORMAT_INT8> {
    typedef u32 Word;
    static DEVICE Word encode(float4 v, u32 absmax, const Rounding&) {
        v = normalize(v, absmax) + float4{TO_INTEGER, TO_INTEGER, TO_INTEGER, TO_INTEGER};
        return zero_if_non_finite(pack_low_bytes(to_bits(v.x), to_bits(v.y), to_bits(v.z), to_bits(v.w)), absmax);
    }
    static DEVICE float4 decode(Word word, u32 absmax) { return unpack_biased_bytes(word ^ 0x80808080, 128) * get_step(absmax); }
};

struct Fp8 : AbsmaxScaled<FORMAT_FP8> {
    typedef u32 Word;
// NVRTC 12.0 has these instructions only for sm_90.
#if FEATURES >= 900 || (FEATURES >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
    static DEVICE Word pack(float4 v) {
        u32 word;
        asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b};}"
            : "=r"(word) : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
        return word;
    }
#else
    static DEVICE u32 to_e4m3(float value) {
        // Below 2^-6 the codes count steps of 2^-9, which is the spacing of floats at 2^14.
        u32 subnormal = to_bits(fabsf(value) + 16384.0f);
        u32 magnitude = get_magnitude_bits(value);
        u32 normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3);
        return (fabsf(value) < 1.0f / 64 ? subnormal : normal) | (to_bits(value) >> 24 & 0x80);
    }
    static DEVICE Word pack(float4 v) { return pack_low_bytes(to_e4m3(v.x), to_e4m3(v.y), to_e4m3(v.z), to_e4m3(v.w)); }
#endif
    static DEVICE Word encode(float4 v, u32 absmax, const Rounding&) { return zero_if_non_finite(pack(normalize(v, absmax)), absmax); }
    // Moves the fields of the two codes in the high bytes into those of f16, which gives 1/256 of
    // their values.
    static DEVICE u32 widen_pair(u32 codes) { return (codes & 0x80008000) | (codes >> 1 & 0x3F803F80); }
    static DEVICE float4 decode(Word word, u32 absmax) {
        uint2 pairs = {widen_pair(__byte_perm(word, 0, 0x1404)), widen_pair(__byte_perm(word, 0, 0x3424))};
        return F16::unpack(pairs) * (get_step(absmax) * 256);
    }
};

struct Int4 : AbsmaxScaled<FORMAT_INT4> {
    typedef u16 Word;
    static DEVICE u32 round_stochastically(float value, u32 mixed_index) {
        u32 hash = mixed_index * RANDOM_MULTIPLIER_0;
        hash = (hash ^ hash >> 15) * RANDOM_MULTIPLIER_1;
        // The product is exact, so fusing it changes nothing.
        float dithered = __fmaf_rn(float(hash >> 8), 1.0f / 16777216, value);
        return to_bits(__fadd_rd(clamp_magnitude(dithered, QMAX), TO_INTEGER));
    }
    static DEVICE Word encode(float4 v, u32 absmax, const Rounding& rounding) {
        v = normalize(v, absmax);
        u32 mixed = rounding.random_index ^ rounding.random_index >> 16;
        u32 bytes = 0x0F0F0F0F & pack_low_bytes(round_stochastically(v.x, mixed), round_stochastically(v.y, mixed ^ 1),
                                                round_stochastically(v.z, mixed ^ 2), round_stochastically(v.w, mixed ^ 3));
        return zero_if_non_finite(__byte_perm(bytes | bytes >> 4, 0, 0x4420), absmax);
    }
    static DEVICE float4 decode(Word word, u32 absmax) {
        u32 bytes = (__byte_perm(word, word >> 4, 0x5140) & 0x0F0F0F0F) ^ 0x08080808;
        return unpack_biased_bytes(bytes, 8) * get_step(absmax);
    }
};

#define ASSERT_SIZES(format, F)                                                                 \
    static_assert(sizeof(F::Word) * 8 == 4 * FormatProperties<format>::CODE_BITS &&             \
                      F::BLOCK_LEN == FormatProperties<format>::BLOCK_LEN &&                    \
                      F::SCALE_BYTES == FormatProperties<format>::SCALE_BYTES &&                \
                      (F::SCALE_BYTES == 0 || sizeof(F::Scale) == F::SCALE_BYTES),              \
                  #F " does not have the sizes of its row in the format table");
FOR_EACH_FORMAT(ASSERT_SIZES)

// Calls `operation.run<F>()` with the struct F of the segment's format. Uncompressed 16-bit floats
// use the struct of their dtype.
template <class Operation>
DEVICE void dispatch_format(const SegmentArgs& segment, const Operation& operation) {
    bool is_uncompressed = segment.format == FORMAT_NONE;
    if (is_uncompressed && segment.dtype == DTYPE_F16) return operation.template run<F16>();
    switch (is_uncompressed && segment.dtype == DTYPE_BF16 ? FORMAT_BF16 : segment.format) {
#define DISPATCH_CASE(format, F) \
    case format: return operation.template run<F>();
        FOR_EACH_FORMAT(DISPATCH_CASE)
        default: __builtin_unreachable();
    }
}

// Calls `operation.run<T>()` with the unsigned type T of the size of the segment's values.
template <class Operation>
DEVICE void dispatch_size(const SegmentArgs& segment, const Operation& operation) {
    switch (segment.value_bytes) {
        case 1: return operation.template run<u8>();
        case 2: return operation.template run<u16>();
        case 4: return operation.template run<u32>();
        default: return operation.template run<u64>();
    }
}
