// The kernels around ncclAllReduce of the codes. src/schedule/wire.rs has the schedule.

// Converts fp16 tiles to the largest of their own scale and the other ranks' copies of it. Each thread
// compares one tile's scale, and its warp rewrites the few tiles whose scale increases.
PASS_KERNEL(halfwire_rescale, 8) {
    const PassArgs& pass = launch.pass;
    compare_digests(pass.digest);
    const SegmentArgs& segment = find_segment(launch, blockIdx.x);
    u32 lane = threadIdx.x % 32;
    u32 first_tile = ((blockIdx.x - segment.first_block) * (THREADS / 32) + threadIdx.x / 32) * RESCALE_TILES;
    u8* scale = segment.codes + segment.scales_offset + first_tile + lane;
    bool is_inside = lane < RESCALE_TILES && (first_tile + lane) * Fp16::BLOCK_LEN < segment.len;
    u32 local_scale = is_inside ? scale[0] : 0, max_scale = local_scale;
    for (u32 i = 0; is_inside && i < pass.copy_count; i++) max_scale = max(max_scale, u32(scale[pass.copy_offset + i * pass.copy_stride]));
    u32 increase = max_scale - local_scale;
    if (increase) scale[0] = max_scale;
    for (u32 changed_tiles = __ballot_sync(FULL_WARP, increase); changed_tiles;) {
        constexpr u32 BATCH = 4;
        uint4 *addresses[BATCH], words[BATCH];
        float multipliers[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            u32 tile = __ffs(changed_tiles) - 1, index = (first_tile + tile) * Fp16::BLOCK_LEN + lane * 8;
            multipliers[i] = from_bits((127 - min(__shfl_sync(FULL_WARP, increase, tile), 126u)) << 23);
            addresses[i] = changed_tiles && index < segment.len ? (uint4*)segment.codes + index / 8 : nullptr;
            if (addresses[i]) words[i] = *addresses[i];
            changed_tiles &= changed_tiles - 1;
        }
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            if (!addresses[i]) continue;
            uint2 low = F16::pack(F16::unpack({words[i].x, words[i].y}) * multipliers[i]);
            uint2 high = F16::pack(F16::unpack({words[i].z, words[i].w}) * multipliers[i]);
            *addresses[i] = {low.x, low.y, high.x, high.y};
        }
    }
}

// Loads NCCL's sum of f32, bf16 or fp16, and divides it. Each row is still to be multiplied by its
// step. Dividing first keeps a mean finite where the sum would not be.
DEVICE void load_sum(const WarpTile<CODE_ROWS>& tile, float4 (&vectors)[CODE_ROWS], float (&steps)[CODE_ROWS]) {
    const PassArgs& pass = tile.launch.pass;
    if (tile.segment.format == FORMAT_FP16) {
        Encoded<Fp16, CODE_ROWS> encoded;
        encoded.load(tile, 0);
        UNROLL for (u32 row = 0; row < CODE_ROWS; row++) {
            vectors[row] = F16::unpack(encoded.words[row]);
            steps[row] = Fp16::get_step(encoded.scales[row], pass.headroom);
        }
    } else {
        if (tile.segment.format == FORMAT_BF16) Decode<CODE_ROWS>{tile, vectors, 0}.run<Bf16>();
        else Decode<CODE_ROWS>{tile, vectors, 0}.run<F32>();
        UNROLL for (u32 row = 0; row < CODE_ROWS; row++) steps[row] = from_bits((127 + pass.shift) << 23);
    }
    divide(vectors, pass.divisor);
}

// The rest of halfwire_decode_sum for a thread in which some result overflows. Those results are
// computed in f64.
__device__ __noinline__ void decode_sum_with_overflow(const LaunchArgs& launch) {
    WarpTile<CODE_ROWS> tile(launch, get_reversed_block_index());
    float4 vectors[CODE_ROWS];
    float steps[CODE_ROWS];
    load_sum(tile, vectors, steps);
    UNROLL for (u32 i = 0; i < 4 * CODE_ROWS; i++) {
        float& value = get_value(vectors, i);
        float result = value * steps[i / 4] * float(launch.pass.scale);
        value = overflows(result, F32_OVERFLOW_BITS) ? scale_in_f64(launch.pass, double(value) * steps[i / 4], F32_OVERFLOW_BITS) : result;
    }
    tile.store_values(vectors);
}

// Decodes NCCL's sum, and divides and scales it.
PASS_KERNEL(halfwire_decode_sum, 10) {
    AbortCheck abort_check(launch.pass.guard);
    WarpTile<CODE_ROWS> tile(launch, get_reversed_block_index());
    if (tile.is_empty()) return;
    float4 vectors[CODE_ROWS];
    float steps[CODE_ROWS];
    load_sum(tile, vectors, steps);
    bool has_overflow = false;
    UNROLL for (u32 row = 0; row < CODE_ROWS; row++) {
        vectors[row] = vectors[row] * steps[row] * float(launch.pass.scale);
        has_overflow |= overflows(vectors[row], F32_OVERFLOW_BITS);
    }
    if (abort_check.is_aborted()) return;
    if (UNLIKELY(has_overflow)) return decode_sum_with_overflow(launch);
    tile.store_values(vectors);
}
