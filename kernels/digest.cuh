// The GPU's part of the signature check. src/backend/nccl/signature_check.rs is the host's.

DEVICE void write_digest(const DigestArgs& digest) {
    if (digest.address && blockIdx.x == 0 && threadIdx.x < 4) digest.address[threadIdx.x] = digest.words[threadIdx.x];
}

// Sets the mismatch flag unless all of the received digests equal this rank's.
DEVICE void compare_digests(const DigestArgs& digest) {
    if (blockIdx.x > 0) return;
    for (u32 index = threadIdx.x; index < digest.count; index += blockDim.x) {
        const u64* received = digest.address + u64(index) * digest.stride_bytes / 8;
        u64 difference = 0;
        UNROLL for (u32 i = 0; i < 4; i++) difference |= received[i] ^ digest.words[i];
        if (difference && digest.flags->first_mismatch == 0) digest.flags->first_mismatch = digest.sequence_number;
    }
}

extern "C" __global__ void halfwire_write_digest(const __grid_constant__ DigestArgs digest) { write_digest(digest); }

extern "C" __global__ void halfwire_compare_digests(const __grid_constant__ DigestArgs digest) { compare_digests(digest); }
