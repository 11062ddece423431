// The kernels' arguments. src/engine/cuda/source.rs generates the constants in capitals that no
// file defines, the Format enum, and assertions that these structs have the layouts of Rust's.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNLIKELY(condition) __builtin_expect(condition, 0)

// src/engine/guard.rs describes the next four structs.

struct AbortFlags {
    u64 is_abort_requested;
    u64 first_mismatch;
    u64 first_invalid_commit;
    u64 commit_tokens[COMMIT_TOKEN_COUNT];
};

struct DigestArgs {
    u64 words[4];
    u64* address;
    u32 count;
    u32 stride_bytes;
    volatile AbortFlags* flags;
    u64 sequence_number;
};

struct ExpectedTokenSum {
    const u64* tokens;
    u64 count;
    u64 sum;
};

struct WriteGuardArgs {
    volatile AbortFlags* flags;
    volatile u64* flag_cache;
    u64 pass_number;
    u64 sequence_number;
    ExpectedTokenSum expected_tokens;
};

// Consecutive values of one tensor, with their codes and scales.
struct SegmentArgs {
    u8* values;
    u8* codes;
    int scales_offset;  // In bytes from `codes`.
    u32 len;
    u32 first_block;         // The first thread block that processes the segment.
    u32 random_index;        // Of the first value, for the codes that the pass writes.
    u32 local_random_index;  // The same for a reduction's local source.
    Format format;
    u8 dtype;  // One of the DTYPE_ constants, or else an integer type.
    u8 value_bytes;
    bool is_strided;
};

struct Dim {
    u64 len;
    long long stride;  // In bytes.
};

// What all segments of a pass share.
struct PassArgs {
    DigestArgs digest;
    WriteGuardArgs guard;
    // Copy i of a code or scale is `copy_offset + i * copy_stride` bytes after the segment's own.
    long long copy_offset;
    u64 copy_stride;
    double scale;
    u32 copy_count;
    u32 local_index;          // The source that is read from the segment instead of from its copy.
    u32 rounds_local_values;  // Whether that source is rounded from the values, having no codes yet.
    u32 divisor;
    u32 output;             // OUTPUT_CODES, OUTPUT_VALUES, or else both.
    u32 coarse_scale_bits;  // Set in every fp16 scale.
    u32 headroom;           // The binades that fp16 codes leave unused for NCCL's sum.
    u32 shift;              // The binades by which f32 and bf16 values are scaled down for that sum.
    u32 is_mean;            // Whether a result of finite inputs is limited to the finite range.
};

struct LaunchArgs {
    PassArgs pass;
    u32 segment_count;
    // The layout of the launch's one strided segment, innermost dimension first.
    u32 dim_count;
    u64 first_position;
    Dim dims[MAX_DIMS];
    SegmentArgs segments[MAX_SEGMENTS];
};

// Declares a kernel that processes segments. Each warp takes a few rows of one segment.
#define PASS_KERNEL(name, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) name(const __grid_constant__ LaunchArgs launch)

// A pass that reads codes starts from the end, where those that were written last are still cached.
DEVICE u32 get_reversed_block_index() { return gridDim.x - 1 - blockIdx.x; }

// The segment that the thread block `block_index` processes.
DEVICE const SegmentArgs& find_segment(const LaunchArgs& launch, u32 block_index) {
    u32 low = 0, high = launch.segment_count;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (launch.segments[middle].first_block <= block_index) low = middle;
        else high = middle;
    }
    return launch.segments[low];
}
