// The kernels that encode and decode, and the operations that the other kernels share with them.

// Copies uncompressed values of any dtype to their codes, or back.
struct Copy {
    WarpTile<CODE_ROWS> tile;
    bool is_decoding;

    template <class T, u32 COUNT>
    DEVICE void copy_full_tile() const {
        u64 first = u64(tile.get_warp_start()) * tile.segment.value_bytes / sizeof(T) + threadIdx.x % 32;
        T *values = (T*)tile.segment.values + first, *codes = (T*)tile.segment.codes + first;
        T *source = is_decoding ? codes : values, *target = is_decoding ? values : codes;
        constexpr u32 BATCH = COUNT < 4 ? COUNT : 4;
        for (u32 done = 0; done < COUNT; done += BATCH) {
            T batch[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; i++) batch[i] = source[(done + i) * 32];
            UNROLL for (u32 i = 0; i < BATCH; i++) target[(done + i) * 32] = batch[i];
        }
    }

    template <class T>
    DEVICE void run() const {
        const SegmentArgs& segment = tile.segment;
        if (tile.is_full && !segment.is_strided) {
            if ((u64)segment.values % 16 == 0) return copy_full_tile<uint4, CODE_ROWS * sizeof(T) / 4>();
            return copy_full_tile<T, CODE_ROWS * 4>();
        }
        u32 first = tile.get_warp_start(), end = min(first + CODE_ROWS * ROW_LEN, segment.len);
        for (u32 index = first + threadIdx.x % 32; index < end; index += 32) {
            T *value = locate_value<T>(tile.launch, segment, index), *code = (T*)segment.codes + index;
            if (is_decoding) *value = *code;
            else *code = *value;
        }
    }
};

struct Encode {
    const WarpTile<CODE_ROWS>& tile;
    const float4 (&vectors)[CODE_ROWS];

    template <class F>
    DEVICE void run() const {
        Encoded<F, CODE_ROWS> encoded;
        encoded.encode(tile, vectors, tile.segment.random_index);
        encoded.store(tile);
    }
};

// Decodes the copy that is `offset` bytes after the segment's own.
template <u32 ROWS>
struct Decode {
    const WarpTile<ROWS>& tile;
    float4 (&vectors)[ROWS];
    long long offset;

    template <class F>
    DEVICE void run() const {
        Encoded<F, ROWS> encoded;
        encoded.load(tile, offset);
        UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = encoded.decode(row);
    }
};

// Encodes and decodes `vectors` in registers.
template <u32 ROWS>
struct Round {
    const WarpTile<ROWS>& tile;
    float4 (&vectors)[ROWS];
    u32 random_index;

    template <class F>
    DEVICE void run() const {
        Encoded<F, ROWS> encoded;
        encoded.encode(tile, vectors, random_index);
        UNROLL for (u32 row = 0; row < ROWS; row++) vectors[row] = encoded.decode(row);
    }
};

PASS_KERNEL(halfwire_encode, 10) {
    write_digest(launch.pass.digest);
    WarpTile<CODE_ROWS> tile(launch, blockIdx.x);
    if (tile.is_empty()) return;
    u32 shift = launch.pass.shift;
    if (tile.segment.format == FORMAT_NONE && !shift) return dispatch_size(tile.segment, Copy{tile, false});
    float4 vectors[CODE_ROWS];
    tile.load_values(vectors);
    if (shift && tile.segment.format != FORMAT_FP16) {
        UNROLL for (u32 row = 0; row < CODE_ROWS; row++) vectors[row] = vectors[row] * from_bits((127 - shift) << 23);
    }
    dispatch_format(tile.segment, Encode{tile, vectors});
}

PASS_KERNEL(halfwire_decode, 10) {
    AbortCheck abort_check(launch.pass.guard);
    WarpTile<CODE_ROWS> tile(launch, get_reversed_block_index());
    if (tile.is_empty()) return;
    if (tile.segment.format == FORMAT_NONE) {
        if (!abort_check.is_aborted()) dispatch_size(tile.segment, Copy{tile, true});
        return;
    }
    float4 vectors[CODE_ROWS];
    dispatch_format(tile.segment, Decode<CODE_ROWS>{tile, vectors, 0});
    if (!abort_check.is_aborted()) tile.store_values(vectors);
}
