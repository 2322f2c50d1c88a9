"""`kernels.matmul` beside cuBLAS, through PyTorch, and a Triton TMA matmul: `python benchmarks/matmul.py`."""

import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import timing
import torch
import triton_matmul
from numba import float32

import numba_archtarget as nat
from numba_archtarget.device import approx
from numba_archtarget.kernels import matmul, wgmma_plan
from numba_archtarget.kernels.gemm_layout import canonicalize
from numba_archtarget.kernels.planning import UNFINISHED, Planning
from numba_archtarget.kernels.tiling import Config

# M, N and K.
SHAPES = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (8192, 6144, 4096),
    (16384, 4096, 1024),
    (128, 8192, 8192),
    (512, 4096, 4096),
    (1536, 1536, 16384),
    (4000, 5000, 3000),
]
FP8_SHAPES = SHAPES[2:6]
EPILOGUE_SHAPES = SHAPES[2:8]
CHECKED_ROWS = 512
CUBLAS = {"cuBLAS": lambda a, b, out: torch.matmul(a, b, out=out)}


@nat.jit(device=True)
def bias_gelu(x, row, column, bias):
    """GELU in its tanh form, which is the one that cuBLAS fuses."""
    x += float32(bias[column])
    half = float32(0.5) * x
    return half + half * approx.tanh(x * (float32(0.7978845608) + float32(0.0356774081) * x * x))


def race(work, shape, dtype, ours, *peer_groups, finish=lambda exact: exact, tolerance=3e-3):
    """One row for the fastest of each group of peers. Every contender's result is checked first."""
    sets = timing.rotation(lambda: timing.gemm_operands(shape, dtype))
    contenders = {"ours": ours} | {name: peer for group in peer_groups for name, peer in group.items()}
    a, b, out = sets[0]
    sample = torch.linspace(0, len(a) - 1, CHECKED_ROWS, device="cuda").long()
    exact = finish(a.double()[sample] @ b.double())
    for contender in contenders.values():
        result = contender(a, b, out.fill_(torch.nan))
        timing.check(result[sample] + 0 * result.float().sum(), exact, tolerance)  # a NaN anywhere spoils the sample
    times, teraflop = timing.seconds(contenders, sets), 2e-12 * shape[0] * shape[1] * shape[2]
    for number, group in enumerate(peer_groups):
        peer, name = min(group, key=times.get), " x ".join(map(str, shape))
        label = f"{work}, beside Triton" if number else work
        yield timing.Row(label, name, peer, teraflop / times["ours"], teraflop / times[peer], "TFLOP/s")


def plain_rows():
    triton = {
        f"Triton {config[0]} x {config[1]}": functools.partial(triton_matmul.matmul, config=config)
        for config in triton_matmul.CONFIGS
    }
    for shape in SHAPES:
        fitting = dict(list(triton.items())[: 2 if shape[0] * shape[1] > 2048**2 else None])
        yield from race("matmul bf16", shape, torch.bfloat16, matmul, CUBLAS, fitting)
    for shape in SHAPES:
        yield from race("matmul fp16", shape, torch.float16, matmul, CUBLAS)


def drawn_rows(count=16):
    """M from 256, and N and K from 1024, to 8192. The rule that chooses tiles was fitted to none of these."""
    draw = random.Random(0).uniform
    for _ in range(count):
        shape = tuple(64 * round(2 ** draw(lowest, 7)) for lowest in (2, 4, 4))
        yield from race("matmul bf16, random shapes", shape, torch.bfloat16, matmul, CUBLAS)


def fp8_rows(fast):
    scale_a, scale_b = (torch.tensor(value, device="cuda") for value in (0.5, 0.25))
    ours = functools.partial(matmul, scale_a=scale_a, scale_b=scale_b, fast_accumulation=fast)

    def peer(a, b, out):
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out.dtype, use_fast_accum=fast, out=out)

    for shape in FP8_SHAPES:
        work, peers = f"matmul fp8, {'fast' if fast else 'float32'} accumulation", {"torch._scaled_mm": peer}
        yield from race(work, shape, torch.float8_e4m3fn, ours, peers, finish=lambda x: x / 8, tolerance=1e-2)


def epilogue_rows(shape):
    bias = torch.randn(shape[1], dtype=torch.bfloat16, device="cuda")
    gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    peers = {
        "cuBLASLt, fused": lambda a, b, out: torch._addmm_activation(bias, a, b, use_gelu=True, out=out),
        "addmm, then gelu": lambda a, b, out: gelu(torch.addmm(bias, a, b, out=out)),
    }
    ours = functools.partial(matmul, epilogue=bias_gelu, epilogue_args=(bias,))
    return race("matmul, bias and GELU", shape, torch.bfloat16, ours, peers, finish=lambda x: gelu(x + bias))


def host_row(calls=300):
    """The matrices are small, so the GPU keeps up and only the host is timed."""
    a, b, out = timing.gemm_operands((256,) * 3, torch.bfloat16)

    def microseconds(function):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(a, b, out=out)
        return (time.perf_counter() - start) / calls * 1e6

    rounds = [(microseconds(matmul), microseconds(torch.matmul)) for _ in range(timing.ROUNDS + 1)][1:]
    times = map(statistics.median, zip(*rounds, strict=True))
    return timing.Row("host time of a matmul", "256 x 256 x 256", "torch.matmul", *times, "µs")


def profile_row(shape):
    """The same kernel with and without `profile=True`. In a graph it records, and the host does not wait for it."""
    m, n, k = shape
    config = Config(128, 256, cluster_rows=2, defers=True).fitted(2, 2, nat.current_device().max_shared_bytes)
    plain = wgmma_plan.kernel_for(config)
    sets, contenders = timing.rotation(lambda: timing.gemm_operands(shape, torch.bfloat16)), {}
    with tempfile.TemporaryDirectory() as folder:
        profiled = nat.jit(plain.py_func, **plain.targetoptions, profile=f"{folder}/gemm.json")
        for name, kernel in {"ours": profiled, "no profile": plain}.items():
            layout = canonicalize(*map(nat.ArrayView.of, sets[0]), keep_rows=False)
            with mock.patch.object(wgmma_plan, "kernel_for", lambda config, kernel=kernel: kernel):
                launch = wgmma_plan.plan(layout, Planning(nat.current_device()), config, 1, False)
            contenders[name] = functools.partial(launch_planned, launch)
        with contextlib.redirect_stdout(sys.stderr):
            times = timing.seconds(contenders, sets)
    for a, b, out in sets:
        timing.check(out[:CHECKED_ROWS], a[:CHECKED_ROWS].double() @ b.double(), 3e-3)
    return timing.Row(
        "time with profile=True", f"{m} x {n} x {k}", "no profile", *(1e6 * each for each in times.values()), "µs"
    )


def launch_planned(launch, *arrays):
    launch(None, *(each.data_ptr() for each in arrays), torch.cuda.current_stream().cuda_stream, *UNFINISHED)


def first_call(whose):
    """Prints the seconds of a process's first GEMM, after its imports and the start of CUDA."""
    arrays = timing.gemm_operands((4096,) * 3, torch.bfloat16)
    torch.cuda.synchronize()
    start = time.perf_counter()
    {"ours": matmul, "triton": triton_matmul.matmul}[whose](*arrays)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)


def compile_row(rounds=3):
    def seconds(whose):
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(["NUMBA_ARCHTARGET_CACHE_DIR", "TRITON_CACHE_DIR"], empty)
            return float(subprocess.check_output([sys.executable, __file__, whose], env=os.environ | caches))

    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        times = list(pool.map(seconds, ["ours", "triton"] * rounds))
    medians = statistics.median(times[::2]), statistics.median(times[1::2])
    return timing.Row("first compile of a matmul", "4096 x 4096 x 4096", "Triton", *medians, "s")


def rows():
    yield from plain_rows()
    yield from drawn_rows()
    yield from fp8_rows(fast=True)
    yield from fp8_rows(fast=False)
    for shape in EPILOGUE_SHAPES:
        yield from epilogue_rows(shape)
    yield from map(profile_row, SHAPES[1:4])
    yield host_row()
    yield compile_row()


if __name__ == "__main__":
    if sys.argv[1:]:
        first_call(sys.argv[1])
    else:
        timing.show(rows())
