// The kernel that adds the ranks' copies of a shard in rank order, then divides and scales.

DEVICE long long get_source_offset(const PassArgs& pass, u32 source) {
    return source == pass.local_index ? 0 : pass.copy_offset + (long long)(source * pass.copy_stride);
}

// Stores the codes of a result, and replaces `vectors` with what they decode to.
struct EncodeResult {
    const WarpTile<REDUCE_ROWS>& tile;
    float4 (&vectors)[REDUCE_ROWS];

    template <class F>
    DEVICE void run() const {
        if (tile.launch.pass.output == OUTPUT_VALUES) return;
        Encoded<F, REDUCE_ROWS> result;
        result.encode(tile, vectors, tile.segment.random_index);
        result.store(tile);
        UNROLL for (u32 row = 0; row < REDUCE_ROWS; row++) vectors[row] = result.decode(row);
    }
};

struct ReduceInF32 {
    const WarpTile<REDUCE_ROWS>& tile;
    // This rank's values on entry, and the result on return.
    float4 (&vectors)[REDUCE_ROWS];
    // Set, with nothing stored, if a result of the warp overflows the segment's dtype.
    bool& has_overflow;

    template <class F>
    DEVICE void run() const {
        // Several sources are loaded before any is added, to keep enough bytes in flight.
        constexpr u32 BATCH = sizeof(typename F::Word) > 8 ? 2 : 4;
        const PassArgs& pass = tile.launch.pass;
        float4 totals[REDUCE_ROWS];
        UNROLL for (u32 row = 0; row < REDUCE_ROWS; row++) totals[row] = {-0.0f, -0.0f, -0.0f, -0.0f};
        u32 unencoded_source = pass.rounds_local_values ? pass.local_index : pass.copy_count;
        for (u32 first = 0; first < pass.copy_count; first += BATCH) {
            Encoded<F, REDUCE_ROWS> sources[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; i++) {
                if (first + i < pass.copy_count && first + i != unencoded_source) sources[i].load(tile, get_source_offset(pass, first + i));
            }
            UNROLL for (u32 i = 0; i < BATCH; i++) {
                if (first + i >= pass.copy_count) break;
                if (first + i == unencoded_source) sources[i].encode(tile, vectors, tile.segment.local_random_index);
                UNROLL for (u32 row = 0; row < REDUCE_ROWS; row++) totals[row] = totals[row] + sources[i].decode(row);
            }
        }
        divide(totals, pass.divisor);
        UNROLL for (u32 row = 0; row < REDUCE_ROWS; row++) {
            vectors[row] = totals[row] * float(pass.scale);
            has_overflow |= overflows(vectors[row], get_overflow_bits(tile.segment.dtype));
        }
        has_overflow = __any_sync(FULL_WARP, has_overflow);
        if (!has_overflow) EncodeResult{tile, vectors}.run<F>();
    }
};

// The whole reduction for a warp in which some result overflows the segment's dtype. Those results
// are computed in f64. Nothing is live across the call, so the common path keeps its registers.
__device__ __noinline__ void reduce_with_overflow(const LaunchArgs& launch, bool stores_values) {
    const PassArgs& pass = launch.pass;
    WarpTile<REDUCE_ROWS> tile(launch, blockIdx.x);
    float4 vectors[REDUCE_ROWS];
    double totals[4 * REDUCE_ROWS];
    UNROLL for (u32 i = 0; i < 4 * REDUCE_ROWS; i++) totals[i] = get_value(vectors, i) = -0.0f;
    for (u32 source = 0; source < pass.copy_count; source++) {
        float4 terms[REDUCE_ROWS];
        if (pass.rounds_local_values && source == pass.local_index) {
            tile.load_values(terms);
            dispatch_format(tile.segment, Round<REDUCE_ROWS>{tile, terms, tile.segment.local_random_index});
        } else {
            dispatch_format(tile.segment, Decode<REDUCE_ROWS>{tile, terms, get_source_offset(pass, source)});
        }
        UNROLL for (u32 i = 0; i < 4 * REDUCE_ROWS; i++) {
            get_value(vectors, i) += get_value(terms, i);
            totals[i] += get_value(terms, i);
        }
    }
    u32 overflow_bits = get_overflow_bits(tile.segment.dtype);
    UNROLL for (u32 i = 0; i < 4 * REDUCE_ROWS; i++) {
        float& result = get_value(vectors, i);
        result = result / float(pass.divisor) * float(pass.scale);
        if (overflows(result, overflow_bits)) result = scale_in_f64(pass, totals[i] / pass.divisor, overflow_bits);
    }
    dispatch_format(tile.segment, EncodeResult{tile, vectors});
    if (stores_values) tile.store_values(vectors);
}

// The reduction of f64 and of integers, which wrap the same way with or without a sign.
struct ReduceInOwnType {
    const WarpTile<REDUCE_ROWS>& tile;
    bool stores_values;

    // Adds all sources' terms, each multiplied by `factor`.
    template <class T>
    DEVICE T add_terms(const T* value, const T* code, T factor) const {
        const PassArgs& pass = tile.launch.pass;
        T total = 0;
        for (u32 source = 0; source < pass.copy_count; source++) {
            bool is_unencoded = pass.rounds_local_values && source == pass.local_index;
            T term = (is_unencoded ? *value : *(const T*)((const u8*)code + get_source_offset(pass, source))) * factor;
            total = source ? T(total + term) : term;
        }
        return total;
    }

    template <class T>
    DEVICE T compute_result(const T* value, const T* code) const { return add_terms(value, code, T(1)); }

    // A result that is not finite is computed again from terms that are scaled down.
    DEVICE double compute_result(const double* value, const double* code) const {
        const PassArgs& pass = tile.launch.pass;
        double result = add_terms(value, code, 1.0) / pass.divisor * pass.scale;
        if (isfinite(result)) return result;
        double total = add_terms(value, code, 1.0 / F64_SUM_DIVISOR);
        result = total / pass.divisor * pass.scale * F64_SUM_DIVISOR;
        if (result != result) return __longlong_as_double(~0ull >> 1);
        double limit = __longlong_as_double(0x7FEFFFFFFFFFFFFFull);
        return pass.is_mean && isfinite(total) ? fmin(fmax(result, -limit), limit) : result;
    }

    template <class T>
    DEVICE void run() const {
        u32 first = tile.get_warp_start(), end = min(first + REDUCE_ROWS * ROW_LEN, tile.segment.len);
        for (u32 index = first + threadIdx.x % 32; index < end; index += 32) {
            T *value = locate_value<T>(tile.launch, tile.segment, index), *code = (T*)tile.segment.codes + index;
            T result = compute_result((const T*)value, (const T*)code);
            if (tile.launch.pass.output != OUTPUT_VALUES) *code = result;
            if (stores_values) *value = result;
        }
    }
};

PASS_KERNEL(halfwire_reduce, 7) {
    const PassArgs& pass = launch.pass;
    AbortCheck abort_check(pass.guard);
    WarpTile<REDUCE_ROWS> tile(launch, blockIdx.x);
    if (tile.is_empty()) return;
    u8 dtype = tile.segment.dtype;
    if (dtype != DTYPE_F32 && dtype != DTYPE_F16 && dtype != DTYPE_BF16) {
        ReduceInOwnType reduce{tile, pass.output != OUTPUT_CODES && !abort_check.is_aborted()};
        return dtype == DTYPE_F64 ? reduce.run<double>() : dispatch_size(tile.segment, reduce);
    }
    float4 vectors[REDUCE_ROWS];
    if (pass.rounds_local_values) tile.load_values(vectors);
    bool has_overflow = false;
    dispatch_format(tile.segment, ReduceInF32{tile, vectors, has_overflow});
    bool stores_values = pass.output != OUTPUT_CODES && !abort_check.is_aborted();
    if (UNLIKELY(has_overflow)) return reduce_with_overflow(launch, stores_values);
    if (stores_values) tile.store_values(vectors);
}
