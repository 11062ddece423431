// The write guard. NCCL calls return before they complete, so each kernel that writes a user tensor
// reads the abort flags and the commit tokens at entry, and skips its stores if the call has failed.
// src/backend/nccl/abort.rs is the host's side.

// One warp's check. The flags are in host memory, which is too slow for every warp to read. So the
// first warp of a launch reads them, and caches the result in enough copies to avoid contention.
struct AbortCheck {
    const WriteGuardArgs& guard;
    u64 cached;  // Twice a pass number, plus 1 if that pass is aborted.

    DEVICE volatile u64& get_cache_entry(u32 index) const { return guard.flag_cache[index % FLAG_CACHE_COUNT * FLAG_CACHE_STRIDE]; }

    DEVICE u64 read_and_cache_flags() const {
        volatile AbortFlags& flags = *guard.flags;
        // The next call may have begun, and its mismatch does not abort this one.
        u64 first_mismatch = flags.first_mismatch;
        u64 any_flag = flags.is_abort_requested | flags.first_invalid_commit | (first_mismatch <= guard.sequence_number ? first_mismatch : 0);
        u64 token_difference = guard.expected_tokens.sum;
        _Pragma("unroll 1") for (u32 i = 0; i < guard.expected_tokens.count; i++) token_difference -= guard.expected_tokens.tokens[i];
        if (token_difference && !any_flag) flags.first_invalid_commit = guard.sequence_number;
        u64 entry = 2 * guard.pass_number + ((any_flag | token_difference) != 0);
        get_cache_entry(threadIdx.x) = entry;
        return entry;
    }

    // Construct it before the warp's loads, so that their latency hides its own.
    DEVICE AbortCheck(const WriteGuardArgs& guard) : guard(guard), cached(0) {
        if (!guard.flag_cache) return;
        bool is_first_warp = blockIdx.x == 0 && threadIdx.x < 32;
        cached = is_first_warp ? read_and_cache_flags() : get_cache_entry(blockIdx.x);
        // A call that is enqueued behind this one must not commit the values that were not written.
        if (is_first_warp && cached & 1) {
            _Pragma("unroll 1") for (u32 i = threadIdx.x; i < COMMIT_TOKEN_COUNT; i += 32) guard.flags->commit_tokens[i] = 0;
        }
    }

    DEVICE bool is_aborted() {
        // CUDA does not guarantee that the first warp starts first, so the wait for it is bounded.
        for (u32 attempt = 0; cached < 2 * guard.pass_number; attempt++) {
            cached = attempt < 256 ? get_cache_entry(blockIdx.x) : read_and_cache_flags();
        }
        return cached & 1;
    }
};
