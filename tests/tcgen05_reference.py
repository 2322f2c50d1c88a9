"""tcgen05 in CUDA C, with the descriptors as the bit fields of the PTX ISA's tables ("Matrix Descriptors")."""

from ptx_trace import assert_same

_HELPERS = """
template <class Bits, class Fields> __device__ Bits bits(Fields fields) {
    Bits result;
    memcpy(&result, &fields, sizeof result);
    return result;
}
struct Tile { u64 start:14, :2, leading:14, :2, stride:14, fixed:3, base:3, absolute:1, :8, swizzle:3; };
struct Plain { u32 selector:2, sparse:1, saturate:1, d:2, :1, a:3, b:3, negate_a:1, negate_b:1, transpose_a:1,
                   transpose_b:1, n:6, :1, m:5, :1, shift:2; };
struct Scaled { u32 :2, sparse:1, :1, b_id:2, :1, a:3, b:3, negate_a:1, negate_b:1, transpose_a:1, transpose_b:1,
                    n:6, ue8m0:1, :3, m:2, a_id:2, k96:1; };
enum { UNSWIZZLED = 0, SWIZZLE_128 = 2, SWIZZLE_64 = 4, SWIZZLE_32 = 6 };
enum { D_F16, D_F32, D_S32 };
enum { F16 = 0, BF16 = 1, TF32 = 2, E4M3 = 0, E5M2 = 1, E2M3 = 3, E3M2 = 4, E2M1 = 5, FP4 = 1, U8 = 0, S8 = 1 };

__device__ u64 tile(int offset, u32 leading, u32 stride, u32 swizzle) {
    u64 start = (shared(offset) & 0x3FFFF) >> 4;
    return bits<u64>(Tile{start, leading >> 4, stride >> 4, 1, 0, 0, swizzle});
}
__device__ u32 plain(u32 m, u32 n, u32 d, u32 a, u32 b, u32 transpose_a = 0, u32 transpose_b = 0, u32 negate = 0,
                     u32 saturate = 0) {
    return bits<u32>(Plain{0, 0, saturate, d, a, b, negate, 0, transpose_a, transpose_b, n >> 3, m >> 4, 0});
}
__device__ u32 scaled(u32 m, u32 n, u32 a, u32 b, u32 ue8m0, u32 id) {
    return bits<u32>(Scaled{0, id, a, b, 0, 0, 0, 0, n >> 3, ue8m0, m >> 7, id, 0});
}
// The latest headers have a second overload that takes the same arguments, so the type picks one.
template <class Kind, class Group, class A> using Mma = void (*)(Kind, Group, u32, A, u64, u32, bool);
template <class Kind, class Group, class... Rest> __device__ void mma(Kind kind, Group group, Rest... rest) {
    Mma<Kind, Group, u64>{tcgen05_mma}(kind, group, rest...);
}
template <class Kind, class Group, class... Rest> __device__ void mma_held(Kind kind, Group group, Rest... rest) {
    Mma<Kind, Group, u32>{tcgen05_mma_tmem_a}(kind, group, rest...);
}
#define after() tcgen05_fence_after_thread_sync()
#define before() tcgen05_fence_before_thread_sync()
"""

_KERNEL = """
extern "C" __global__ void kernel(u32* out) {{
    auto group = cta_group_{blocks};
    if (threadIdx.x < 32) {{
        tcgen05_alloc(group, at<u32>({slot}), {columns});
        tcgen05_relinquish_alloc_permit(group);
    }}
    before(); __syncthreads(); after();
    u32 memory = *at<u32>({slot});
    {body}
    before(); __syncthreads(); after();
    if (threadIdx.x < 32) tcgen05_dealloc(group, memory, {columns});
}}
"""


def assert_as_in_c(compiled, body, *, columns, slot=0, blocks=1, names="tcgen05", **who):
    """`body` comes between the allocation of `columns` as `memory`, through the shared offset `slot`, and its end."""
    source = _KERNEL.format(body=body, columns=columns, blocks=blocks, slot=slot)
    assert_same(compiled, _HELPERS + source, names, r"UTC\w*MMA|UTCCP|UTCBAR|LDTM|STTM", **who)
