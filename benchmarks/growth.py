"""What ten times the work costs, and what many compiles leave behind: `python benchmarks/growth.py`.

Each sample is a fresh process that has compiled one small kernel already. Memory is the growth of its peak resident
size. With a GPU, the 500 kernels are also launched and checked, and the GPU's memory shows modules that stay.
"""

import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from numba import cuda

import numba_archtarget as nat

SIGNATURE = "void(float32[::1])"
ROUNDS = 3
COMPILES = 500


def long_kernel(lines):
    body = "".join(f"    x = x * a[{line}] + {line}\n" for line in range(lines))
    namespace = {}
    exec(f"def kernel(a):\n    x = a[0]\n{body}    a[0] = x", namespace)
    return namespace["kernel"], {}


def unrolled_kernel(steps):
    def kernel(a):
        x = a[0]
        for step in nat.static_range(steps):
            x = x * x + a[step]
        a[0] = x

    return kernel, {}


def linking_kernel(inputs):
    source = 'extern "C" __device__ float f{0}(float x) {{ return x * {1} + {0}; }}'  # new for each size
    sources = [cuda.CUSource(source.format(number, inputs), f"f{number}.cu") for number in range(inputs)]
    namespace = {f"f{n}": cuda.declare_device(f"f{n}", "float32(float32)", abi="c") for n in range(inputs)}
    body = "".join(f"    x = f{number}(x)\n" for number in range(inputs))
    exec(f"def kernel(a):\n    x = a[0]\n{body}    a[0] = x", namespace)
    return namespace["kernel"], {"link": sources}


CASES = {"lines": (long_kernel, 100), "unrolled steps": (unrolled_kernel, 100), "linked inputs": (linking_kernel, 10)}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def sample(case, size):
    def build(size):
        function, options = CASES[case][0](size)
        assert nat.compile(function, SIGNATURE, target="sm_90a", **options).cubin

    build(2)
    start, before = time.perf_counter(), peak_megabytes()
    build(int(size))
    return time.perf_counter() - start, peak_megabytes() - before


def in_new_process(case, size):
    return json.loads(
        subprocess.run([sys.executable, __file__, case, str(size)], check=True, stdout=subprocess.PIPE).stdout
    )


def left_behind():
    """Megabytes of the host and of the GPU gained over many kernels that are compiled, launched and dropped."""
    on_gpu = cuda.is_available()
    values = cuda.device_array(1, np.float32) if on_gpu else None

    def run(numbers):
        for number in numbers:
            callee = nat.jit(device=True)(lambda: number)  # noqa: B023

            @nat.jit(SIGNATURE, target=None if on_gpu else "sm_90a")
            def kernel(a):
                a[0] = callee()  # noqa: B023

            if on_gpu:
                kernel[256, 1](values)
                assert values[0] == number
            if number % 50 == 0:
                gc.collect()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([resident, -cuda.current_context().get_memory_info().free if on_gpu else 0]) / 2**20

    before = run(range(100))
    return run(range(COMPILES)) - before


def main():
    print("| work | usual | ten times | time ratio |\n| --- | --- | --- | --- |")
    for case, (_, usual) in CASES.items():
        rounds = [(*in_new_process(case, usual), *in_new_process(case, 10 * usual)) for _ in range(ROUNDS)]
        small, small_memory, large, large_memory = map(statistics.median, zip(*rounds, strict=True))
        costs = f"{small:.2f} s, {small_memory:.0f} MB | {large:.2f} s, {large_memory:.0f} MB"
        print(f"| {usual} {case} | {costs} | {large / small:.1f} |", flush=True)
    print("\n{} compiles: {:.1f} MB more on the host, and {:.1f} MB on the GPU".format(COMPILES, *left_behind()))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(sample(*sys.argv[1:])))
    else:
        main()
