// The kernel behind the report.

// src/engine/mod.rs describes it.
struct ErrorSums {
    double squares[FORMAT_COUNT];
    double flushed[FORMAT_COUNT];
};

DEVICE void accumulate_error(float value, float rounded, double& squares, double& flushed) {
    float error = rounded - value;
    if (overflows(error, F32_OVERFLOW_BITS)) return;
    squares += double(error) * error;
    flushed += rounded == 0 && value != 0;
}

// Adds the segment's errors to the ErrorSums at its `codes`. For `none` every value is rounded to zero.
PASS_KERNEL(halfwire_measure, 4) {
    WarpTile<CODE_ROWS> tile(launch, blockIdx.x);
    __shared__ double block_sums[2];
    if (threadIdx.x < 2) block_sums[threadIdx.x] = 0;
    __syncthreads();
    float4 values[CODE_ROWS], rounded[CODE_ROWS];
    tile.load_values(values);
    UNROLL for (u32 row = 0; row < CODE_ROWS; row++) rounded[row] = tile.segment.format == FORMAT_NONE ? float4{} : values[row];
    dispatch_format(tile.segment, Round<CODE_ROWS>{tile, rounded, tile.segment.random_index});
    double sums[2] = {};
    UNROLL for (u32 i = 0; i < 4 * CODE_ROWS; i++) accumulate_error(get_value(values, i), get_value(rounded, i), sums[0], sums[1]);
    UNROLL for (u32 i = 0; i < 2; i++) {
        UNROLL for (u32 step = 1; step < 32; step *= 2) sums[i] += __shfl_xor_sync(FULL_WARP, sums[i], step);
        if (threadIdx.x % 32 == 0) atomicAdd(&block_sums[i], sums[i]);
    }
    __syncthreads();
    ErrorSums& totals = *(ErrorSums*)tile.segment.codes;
    if (threadIdx.x < 2) atomicAdd((threadIdx.x ? totals.flushed : totals.squares) + tile.segment.format, block_sums[threadIdx.x]);
}
