// An NCCL stub that transfers no data, so that gpu_passes.py can time the GPU work of one of 8 ranks.
//
// Only ncclAllReduce has an effect. It raises a given fraction of the fp16 scales, as the maximum over
// all ranks would, and it sums the commit tokens. Its kernel launches are included in halfwire's time.

#include <cstddef>

static unsigned raised_per_1024 = 0;

// Simulates a max-reduction of `count` scale bytes: a hash of the index selects the ones to raise.
__global__ void raise_scales(const unsigned char* input, unsigned char* output, size_t count, unsigned threshold) {
    size_t index = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned hash = unsigned(index) * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
    // The first 32 bytes may be a signature digest, which must not change.
    if (index < count) output[index] = input[index] + (index >= 32 && hash >> 22 < threshold && input[index] < 248 ? 8 : 0);
}

// Simulates the sum of 8 equal commit tokens.
__global__ void sum_commit_tokens(const unsigned long long* token, unsigned long long* sum) { *sum = 8 * *token; }

struct UniqueId {
    char bytes[128];
};

#define DEFINE_NO_OP(name) \
    int name() { return 0; }

extern "C" {

void set_raised_scale_fraction(double fraction) { raised_per_1024 = unsigned(fraction * 1024 + 0.5); }

int ncclAllReduce(const unsigned char* send_buffer, unsigned char* recv_buffer, size_t count, int data_type, int, void*,
                  cudaStream_t stream) {
    constexpr int NCCL_UINT64 = 5;
    if (data_type == NCCL_UINT64) {
        sum_commit_tokens<<<1, 1, 0, stream>>>((const unsigned long long*)send_buffer, (unsigned long long*)recv_buffer);
    } else if (send_buffer != recv_buffer) {
        raise_scales<<<(count + 255) / 256, 256, 0, stream>>>(send_buffer, recv_buffer, count, raised_per_1024);
    }
    return 0;
}

int ncclGetVersion(int* version) { return *version = 0; }
int ncclCommGetAsyncError(void*, int* error) { return *error = 0; }
int ncclCommInitRankConfig(void**, int, UniqueId, int, void*) { return 0; }
const char* ncclGetErrorString(int) { return ""; }
const char* ncclGetLastError(void*) { return ""; }

DEFINE_NO_OP(ncclGetUniqueId)
DEFINE_NO_OP(ncclCommDestroy)
DEFINE_NO_OP(ncclCommAbort)
DEFINE_NO_OP(ncclGroupStart)
DEFINE_NO_OP(ncclGroupEnd)
DEFINE_NO_OP(ncclSend)
DEFINE_NO_OP(ncclRecv)
DEFINE_NO_OP(ncclAllGather)
DEFINE_NO_OP(ncclBroadcast)
}
