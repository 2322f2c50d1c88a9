"""`kernels.matmul` beside cuBLAS on other types and untuned shapes: `python benchmarks/any_matmul.py [GROUP ...]`."""

import functools
import math
import random
import statistics
import sys
import time

import time_tilings
import timing
import torch

from numba_archtarget.kernels import matmul, matmul_workspace_bytes
from numba_archtarget.kernels.prebuild import LAYOUTS

CHECKED_ROWS = 64
TOLERANCES = {
    "bfloat16": 3e-3,
    "float16": 4e-4,
    "int8": 0,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float64": 1e-13,
    "complex128": 1e-13,
}
WIDE_TYPES = "float32", "float64", "complex64", "complex128"
WIDE_SHAPES = [(512,) * 3, (1024,) * 3, (2048,) * 3, (2704, 3312, 2200), (4096,) * 3, (5001, 4099, 4503), (8192,) * 3]
NARROW_WIDE_SHAPES = [(1, 8192, 8192), (4096, 4096, 256), (256, 256, 2**17)]


def race(work, shape, dtype, layout="nn", **options):
    name, function = ("torch._int_mm", torch._int_mm) if dtype == "int8" else ("cuBLAS", torch.matmul)
    contenders = {"ours": functools.partial(matmul, **options), name: lambda a, b, out: function(a, b, out=out)}
    sets = timing.rotation(lambda: timing.gemm_operands(shape, getattr(torch, dtype), layout))
    (a, b, out), wide = sets[0], torch.complex128 if "complex" in dtype else torch.float64
    sample = torch.linspace(0, shape[-3] - 1, CHECKED_ROWS, device="cuda").long()
    exact = a[..., sample, :].to(wide) @ b.to(wide)
    for whose, contender in contenders.items():
        result = contender(a, b, out.zero_())[..., sample, :].to(wide)
        tolerance = TOLERANCES[dtype] * (1 if whose == "ours" else 4)  # cuBLAS may add its parts of K in bf16
        timing.check(result.view(torch.float64), exact.view(torch.float64), tolerance)
    teraflop = 2e-12 * math.prod(shape) * (4 if "complex" in dtype else 1)
    is_slow = teraflop > 0.05 and dtype not in ("bfloat16", "float16", "int8")
    times = timing.seconds(contenders, sets, **{"calls": 2, "rounds": 5} if is_slow else {})
    label = f"{' x '.join(map(str, shape))}, {layout}"
    return timing.Row(f"matmul {work}", label, name, teraflop / times["ours"], teraflop / times[name], "TFLOP/s")


def wide_rows(dtype):
    shapes = WIDE_SHAPES[: -1 if "complex" in dtype else None] + NARROW_WIDE_SHAPES
    return (race(dtype, shape, dtype) for shape in shapes)


def residue_rows():
    for shape in [(4096,) * 3, (8192,) * 3, (9001, 8300, 10_007)]:
        yield race("float64 from int8", shape, "float64", precision="int8")


def untuned_rows(count=300, seed=4):
    """No tiling was chosen on these, and the cost model was fitted to none of them."""
    draw = random.Random(seed)
    for number in range(count):
        shape = [8 * round(2 ** draw.uniform(4, highest)) for highest in (10, 10, 11)]
        yield race("16 bits, log-uniform shapes", shape, ("bfloat16", "float16")[number // 4 % 2], LAYOUTS[number % 4])


def untuned_wide_rows(count=60, seed=5):
    for dtype in WIDE_TYPES:
        draw = random.Random(seed)
        for number in range(count):
            shape = [8 * round(2 ** draw.uniform(4, highest)) for highest in (9, 9, 10)]
            yield race(f"{dtype}, log-uniform shapes", shape, dtype, LAYOUTS[number % 4])


def vector_rows(count=24, seed=6):
    """A vector times a matrix of 2 to 64 million elements, which is stored by rows or by columns."""
    for dtype in WIDE_TYPES:
        draw = random.Random(seed)
        for number in range(count):
            step, n = 1 if number % 3 == 2 else 8, 2 ** draw.uniform(8, 15)
            sides = (step * round(side / step) for side in (n, 2 ** draw.uniform(21, 26) / n))
            yield race(f"{dtype}, one row", (1, *sides), dtype, LAYOUTS[number % 2])


def untuned_special_rows(count=40, seed=7):
    """Drawn as `time_tilings.py` draws them, with another seed."""
    kinds = {2: "1 to 64 rows", 3: "few tiles and a long K", 4: "batches"}
    for number, (sizes, layout) in enumerate(time_tilings.shapes(10 * count, seed)):
        if kind := kinds.get(number % 10):
            yield race(f"bf16, untuned, {kind}", sizes[sizes[0] == 1 :], "bfloat16", layout)


def special_rows():
    for shape in [(64, 64, 2**20), (256, 256, 2**17), (768, 512, 2**16), (128, 128, 300_000), (320, 320, 100_000)]:
        yield race("bf16, few tiles and a long K", shape, "bfloat16", "tn")
    for shape in [(1, 8192, 8192), (16, 4096, 14336), (64, 14336, 4096), (4, 6144, 4096), (40, 5120, 5120)]:
        yield race("bf16, 1 to 64 rows", shape, "bfloat16", "nt")
    for shape in [(4096, 32, 32, 32), (512, 128, 128, 64), (64, 256, 256, 256), (2000, 64, 64, 64), (900, 48, 80, 96)]:
        yield race("bf16, batches", shape, "bfloat16")
    for shape, layout in [((4096, 50_257, 768), "nt"), ((4096, 768, 50_257), "nn")]:
        yield race("bf16, a vocabulary of 50,257", shape, "bfloat16", layout)


def int8_rows():
    return (race("int8", (side,) * 3, "int8", "nt") for side in (2048, 4096, 8192))


def error_rows(side=4096):
    """The worst error relative to |a| @ |b|, in units of float32's rounding."""
    for kind, draw in {"normal": torch.randn, "uniform in [0, 1)": torch.rand}.items():
        a, b = draw(2, side, side, device="cuda")
        exact, scale = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        errors = (float(((c - exact).abs() / scale).max()) * 2**24 for c in (matmul(a, b), a @ b))
        yield timing.Row("worst error of a float32 matmul", f"{side}³, {kind}", "cuBLAS", *errors, "x 2⁻²⁴")


def planning_rows():
    """The host's time for a shape that it has not seen."""
    for dtype in ("bfloat16", "float64", "float32"):
        (a, b, out), times = timing.gemm_operands((2048,) * 3, getattr(torch, dtype), "nt"), []
        for m in range(1800, 2048, 8):
            rows, start = (a[:m], out[:m]), time.perf_counter()
            matmul_workspace_bytes(rows[0], b, rows[1])
            times.append(1e3 * (time.perf_counter() - start))
        yield timing.Row("planning of a matmul", dtype, "the goal", statistics.median(times), 0.3, "ms")


GROUPS = {
    **{dtype: functools.partial(wide_rows, dtype) for dtype in WIDE_TYPES},
    "residues": residue_rows,
    "int8": int8_rows,
    "error": error_rows,
    "planning": planning_rows,
    "vectors": vector_rows,
    "special": special_rows,
    "untuned": untuned_rows,
    "untuned-special": untuned_special_rows,
    "untuned-wide": untuned_wide_rows,
}

if __name__ == "__main__":
    timing.show(row for group in sys.argv[1:] or GROUPS for row in GROUPS[group]())
