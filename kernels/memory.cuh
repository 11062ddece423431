// Loads and stores a segment's values, codes and scales. Every access is within the segment's `len`,
// except that codes are padded to whole vec4s.

// The address of value `index` of a strided segment.
__device__ __noinline__ u8* locate_strided(const LaunchArgs& launch, u8* address, u32 index) {
    u64 position = launch.first_position + index;
    for (u32 i = 0; i < launch.dim_count; i++) {
        address += (long long)(position % launch.dims[i].len) * launch.dims[i].stride;
        position /= launch.dims[i].len;
    }
    return address;
}

template <class T>
DEVICE T* locate_value(const LaunchArgs& launch, const SegmentArgs& segment, u32 index) {
    return segment.is_strided ? (T*)locate_strided(launch, segment.values, index) : (T*)segment.values + index;
}

DEVICE float4 widen(u8 dtype, uint2 word) { return dtype == DTYPE_F16 ? F16::unpack(word) : Bf16::unpack(word); }

DEVICE uint2 narrow(u8 dtype, float4 v) { return dtype == DTYPE_F16 ? F16::pack(v) : Bf16::pack(v); }

// The slow path for a vec4 of any dtype and layout. Values past the segment's end read as zero.
__device__ __noinline__ float4 gather(const LaunchArgs& launch, const SegmentArgs& segment, u32 index) {
    u32 words[4] = {};
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (index + i >= segment.len) break;
        words[i] = segment.value_bytes == 4 ? *locate_value<u32>(launch, segment, index + i) : *locate_value<u16>(launch, segment, index + i);
    }
    if (segment.value_bytes == 2) return widen(segment.dtype, {words[0] | words[1] << 16, words[2] | words[3] << 16});
    return {from_bits(words[0]), from_bits(words[1]), from_bits(words[2]), from_bits(words[3])};
}

__device__ __noinline__ void scatter(const LaunchArgs& launch, const SegmentArgs& segment, u32 index, float4 v) {
    uint2 halves = narrow(segment.dtype, v);
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (index + i >= segment.len) break;
        if (segment.value_bytes == 4) *locate_value<float>(launch, segment, index + i) = get_value(&v, i);
        else *locate_value<u16>(launch, segment, index + i) = (i < 2 ? halves.x : halves.y) >> i % 2 * 16;
    }
}

// The ROWS consecutive rows of a segment that one warp processes.
template <u32 ROWS>
struct WarpTile {
    const LaunchArgs& launch;
    const SegmentArgs& segment;
    u32 start;  // The index of this thread's first value.
    bool is_full;

    DEVICE WarpTile(const LaunchArgs& launch, u32 block_index) : launch(launch), segment(find_segment(launch, block_index)) {
        u32 warp_index = (block_index - segment.first_block) * (THREADS / 32) + threadIdx.x / 32;
        start = warp_index * ROWS * ROW_LEN + threadIdx.x % 32 * 4;
        is_full = (warp_index + 1) * ROWS * ROW_LEN <= segment.len;
    }

    // The index of the warp's first value.
    DEVICE u32 get_warp_start() const { return start - threadIdx.x % 32 * 4; }
    // The index of this thread's first value in `row`.
    DEVICE u32 get_index(u32 row) const { return start + row * ROW_LEN; }
    DEVICE bool is_empty() const { return get_warp_start() >= segment.len; }
    DEVICE bool is_aligned() const { return (u64)segment.values % (4 * segment.value_bytes) == 0; }

    // The branches are outside the loops, so that all of a thread's loads are in flight at once.
    DEVICE void load_values(float4 (&vectors)[ROWS]) const {
        bool is_dense = is_full && !segment.is_strided;
        if (is_dense && segment.value_bytes == 4 && is_aligned()) {
            const float4* source = (const float4*)segment.values + start / 4;
            // Streaming loads leave the cache to the codes, but are slower once those overflow it.
            if (gridDim.x < (32 << 20) / (THREADS * ROWS * 4)) {
                UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = __ldcs(source + row * 32);
            } else {
                UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = source[row * 32];
            }
        } else if (is_dense && segment.value_bytes == 4) {
            const float* source = (const float*)segment.values + start;
            UNROLL for (u32 row = 0; row < ROWS; row++, source += ROW_LEN) vectors[row] = {source[0], source[1], source[2], source[3]};
        } else if (is_dense && is_aligned()) {
            const uint2* source = (const uint2*)segment.values + start / 4;
            uint2 words[ROWS];
            UNROLL for (u32 row = 0; row < ROWS; row++) words[row] = __ldcs(source + row * 32);
            UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = widen(segment.dtype, words[row]);
        } else {
            UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = gather(launch, segment, get_index(row));
        }
    }

    DEVICE void store_values(float4 (&vectors)[ROWS]) const {
        bool is_dense = is_full && !segment.is_strided;
        UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = F32::pack(vectors[row]);
        if (is_dense && segment.value_bytes == 4 && is_aligned()) {
            float4* target = (float4*)segment.values + start / 4;
            UNROLL for (u32 row = 0; row < ROWS; row++) __stcs(target + row * 32, vectors[row]);
        } else if (is_dense && segment.value_bytes == 4) {
            float* target = (float*)segment.values + start;
            UNROLL for (u32 row = 0; row < ROWS; row++, target += ROW_LEN) {
                target[0] = vectors[row].x, target[1] = vectors[row].y, target[2] = vectors[row].z, target[3] = vectors[row].w;
            }
        } else if (is_dense && is_aligned()) {
            uint2* target = (uint2*)segment.values + start / 4;
            UNROLL for (u32 row = 0; row < ROWS; row++) __stcs(target + row * 32, narrow(segment.dtype, vectors[row]));
        } else {
            UNROLL for (u32 row = 0; row < ROWS; row++) scatter(launch, segment, get_index(row), vectors[row]);
        }
    }
};

// One thread's part of a warp tile, in the format F.
template <class F, u32 ROWS>
struct Encoded {
    typedef typename F::Word Word;
    typedef typename F::Scale Scale;
    Word words[ROWS];
    u32 scales[ROWS];

    // `random_index` is that of the segment's first value.
    DEVICE void encode(const WarpTile<ROWS>& tile, const float4 (&vectors)[ROWS], u32 random_index) {
        const PassArgs& pass = tile.launch.pass;
        Rounding rounding = {0, get_overflow_bits(tile.segment.dtype), pass.coarse_scale_bits, pass.headroom};
        UNROLL for (u32 row = 0; row < ROWS; row += 2) F::find_scales(vectors + row, scales + row, rounding);
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            rounding.random_index = random_index + tile.get_index(row);
            words[row] = F::encode(vectors[row], scales[row], rounding);
        }
    }

    DEVICE float4 decode(u32 row) const { return F::decode(words[row], scales[row]); }

    // Loads the copy that is `offset` bytes after the segment's own. Codes past the end read as zero.
    DEVICE void load(const WarpTile<ROWS>& tile, long long offset) {
        const u8* codes = tile.segment.codes + offset;
        const Word* source = (const Word*)codes + tile.start / 4;
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            bool is_inside = tile.get_index(row) < tile.segment.len;
            words[row] = is_inside ? __ldcs(source + row * 32) : Word{};
            scales[row] = 0;
            if constexpr (F::SCALE_BYTES > 0) {
                const Scale* scale = (const Scale*)(codes + tile.segment.scales_offset) + tile.start / F::BLOCK_LEN;
                if (is_inside) scales[row] = scale[row * ROW_LEN / F::BLOCK_LEN];
            }
        }
    }

    DEVICE void store(const WarpTile<ROWS>& tile) const {
        u8* codes = tile.segment.codes;
        Word* target = (Word*)codes + tile.start / 4;
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            if (tile.get_index(row) >= tile.segment.len) break;
            target[row * 32] = words[row];
            if constexpr (F::SCALE_BYTES > 0) {
                Scale* scale = (Scale*)(codes + tile.segment.scales_offset) + tile.start / F::BLOCK_LEN;
                if (tile.get_index(row) % F::BLOCK_LEN == 0) scale[row * ROW_LEN / F::BLOCK_LEN] = scales[row];
            }
        }
    }
};
