// Hopper instructions for the demo's kernels. Every pointer is a generic one, as cffi's from_buffer gives it.

#include <stdint.h>

static __device__ uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Points `draft`, a tensor map in shared memory, at `rows` rows of another array, and publishes it as `map`.
// A whole warp calls it.
extern "C" __device__ void retarget(uint8_t* map, uint8_t* draft, float* array, int rows) {
    const uint32_t at = shared_address(draft);
    if (threadIdx.x == 0) {
        asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
                     :: "r"(at), "l"(array) : "memory");
        // Dimensions count from the innermost, so the rows are number 1.
        asm volatile("tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, %1;"
                     :: "r"(at), "r"(rows) : "memory");
    }
    __syncwarp();
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                 " [%0], [%1], 128;"
                 :: "l"(__cvta_generic_to_global(map)), "r"(at) : "memory");
}

// Copies the box at the origin of `map` into `tile` with TMA, and waits for it. A whole warp calls it.
extern "C" __device__ void load_box(float* tile, uint8_t* map, int bytes) {
    __shared__ uint64_t barrier;
    const uint32_t arrived = shared_address(&barrier);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(arrived) : "memory");
        // TMA has views of its own of shared memory and of tensor maps: these bring both up to date.
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(arrived), "r"(bytes) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %2}], [%3];"
                     :: "r"(shared_address(tile)), "l"(map), "r"(0), "r"(arrived) : "memory");
    }
    __syncwarp();
    for (uint32_t done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(arrived) : "memory");
    }
}

// A tile whose rows are 128 bytes, swizzled by 128 bytes, with 1024 bytes from each eight rows to the next.
static __device__ uint64_t descriptor(const uint16_t* tile) {
    return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 16 | (shared_address(tile) & 0x3FFFF) >> 4;
}

// This thread's 16 sums of a[64, 64] @ b[32, 64].T, for bf16 tiles in shared memory. A whole warpgroup calls it.
extern "C" __device__ void multiply_tiles(float* sums, uint16_t* a, uint16_t* b) {
    // The tensor cores see what threads have stored only after this fence.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();

    float d[16] = {};
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), \
             "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15])
    // Naming the sums in the fence and in the wait keeps the compiler from touching them in between.
    asm volatile("wgmma.fence.sync.aligned;" : SUMS :: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        // A step is 16 elements along K: 32 bytes, and a descriptor counts in 16.
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"
                     " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                     : SUMS : "l"(descriptor(a) + 2 * step), "l"(descriptor(b) + 2 * step) : "memory");
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i] = d[i];
}
