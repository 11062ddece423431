// The kernel behind tensor checksums, which src/format/checksum.rs defines.

DEVICE u32 get_checksum_weight(u32 index) {
    u32 hash = (index ^ index >> 16) * RANDOM_MULTIPLIER_0;
    return (hash ^ hash >> 15) * RANDOM_MULTIPLIER_1 | 1;
}

// Adds this thread's part of a warp tile to `checksum`. The warp's threads take its values in turn.
struct AddChecksum {
    const WarpTile<CODE_ROWS>& tile;
    u64& checksum;

    DEVICE void add_value(u64 bits, u32 tile_index, u32 position) const {
        checksum += (bits ^ bits >> 32) * (u64(get_checksum_weight(TILE + tile_index)) * get_checksum_weight(position));
    }

    template <class T>
    DEVICE void run() const {
        constexpr u32 COUNT = CODE_ROWS * ROW_LEN / 32;
        static_assert(CODE_ROWS * ROW_LEN % TILE == 0, "a warp starts at a tile");
        const SegmentArgs& segment = tile.segment;
        u32 start = tile.get_warp_start(), lane = threadIdx.x % 32;
        if (tile.is_full && !segment.is_strided) {
            T values[COUNT];
            UNROLL for (u32 i = 0; i < COUNT; i++) values[i] = ((const T*)segment.values)[start + i * 32 + lane];
            UNROLL for (u32 i = 0; i < COUNT; i++) add_value(values[i], start / TILE + i * 32 / TILE, i * 32 % TILE + lane);
            return;
        }
        u32 end = min(start + COUNT * 32, segment.len);
        _Pragma("unroll 1") for (u32 index = start + lane; index < end; index += 32) {
            add_value(*locate_value<T>(tile.launch, segment, index), index / TILE, index % TILE);
        }
    }
};

// Adds the segment's checksum to the u64 at its `codes`.
PASS_KERNEL(halfwire_checksum, 6) {
    WarpTile<CODE_ROWS> tile(launch, blockIdx.x);
    __shared__ u64 warp_sums[THREADS / 32];
    u64 checksum = 0;
    dispatch_size(tile.segment, AddChecksum{tile, checksum});
    UNROLL for (u32 step = 1; step < 32; step *= 2) checksum += __shfl_xor_sync(FULL_WARP, checksum, step);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = checksum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLL for (u32 warp = 1; warp < THREADS / 32; warp++) checksum += warp_sums[warp];
    atomicAdd((u64*)tile.segment.codes, checksum);
}
