"""`default_bits=32`, and the advisory for kernels that compute in float64 without it."""

import math
import re
import runpy
import warnings

import numpy as np
import pytest
from numba import cuda, float32, float64

import numba_archtarget as nat

FLOATS = "void(float32[::1], float32[::1])"
# `i` and `j` are int32, `u` is uint32, `n` is int64, `x` is float32 and `d` is float64.
TYPES = {
    "int32": "i + 1; i * j - 7; i // j; i % j; i // 8; i % 8; -i; abs(i); i**3; min(i, 3); i >> 1; divmod(i, j)[1]; ~i",
    "uint32": "u * 2654435761; u // 3; u - 9; u << 4",
    "int64": "i + n; u + i",
    "float32": "x * 0.1; 1 - x; x**2; x / 3; max(x, 0.0); abs(x) ** 0.5; x // 0.3; (x if i > 0 else 0.0)",
    "float64": "d * 0.1; d * (2 * math.pi); max(d, 0.1); x + d",
}
# Where NumPy 2 would take float64 or 64 bits.
NARROWER = {"float32": "i / j; i * x; n * 0.5; math.sqrt(j); math.exp(1); float(i)", "int32": "int(x); (i > 0) + 1"}


@pytest.mark.gpu
def test_types_and_values_are_those_of_numpy_2():
    cases = [(text, kind) for table in (TYPES, NARROWER) for kind, texts in table.items() for text in texts.split("; ")]
    lines = [f"r{at} = {text}; out[{at}] = r{at}" for at, (text, _) in enumerate(cases)]
    names = {"__name__": "user", "math": math}
    exec("\n    ".join(["def kernel(i, j, u, n, x, d, out):", *lines]), names)
    kernel, out = nat.jit(names["kernel"], default_bits=32), np.zeros((2, len(cases)))
    for i, j in ((-21, 4), (2**31 - 1, 7)):
        values = np.int32(i), np.int32(j), np.uint32(5), np.int64(2**40), np.float32(-1.7), np.float64(0.03)
        kernel[1, 1](*values, out[0])
        with np.errstate(over="ignore"):
            names["kernel"](*values, out[1])
        for (text, kind), got, expected in zip(cases, *out, strict=True):
            assert got == (pytest.approx(expected, rel=3e-7) if kind == "float32" else expected), text
    found = kernel.overloads[kernel.signatures[0]].type_annotation.typemap
    named = [str(getattr(found[f"r{at}"], "literal_type", found[f"r{at}"])) for at in range(len(cases))]
    assert [(text, name) for (text, kind), name in zip(cases, named, strict=True) if name != kind] == []


def stray(x, out):
    total, count = 0.0, 0
    for i in range(cuda.threadIdx.x, 1000, cuda.blockDim.x):
        total += x[i] * 0.1
        count += i // 3
    out[0] = total / count


def test_literals_and_loop_variables_stay_in_32_bits():
    ptx = nat.compile(stray, FLOATS, "sm_90", default_bits=32).ptx
    assert not re.findall(r"\.f64|div\.[su]64", ptx)


@pytest.mark.parametrize("inline", ["never", "always"])
def test_a_callee_keeps_its_own_arithmetic(inline):
    @nat.jit(device=True, inline=inline)
    def helper(x):
        return x * 0.1 + 0.3

    def kernel(x, out):
        out[0] = helper(x[0])

    with pytest.warns(nat.PerformanceWarning, match=r"x \* 0.1"):
        assert ".f64" in nat.compile(kernel, FLOATS, "sm_90", default_bits=32).ptx


@pytest.mark.parametrize("options", [{"default_bits": 16}, {"default_bits": 32, "inline": "always"}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match="default_bits"):
        nat.jit(device=True, **options)(stray)


def test_the_advisory_names_the_literal_and_the_arithmetic():
    with pytest.warns(nat.PerformanceWarning, match="default_bits=32"):
        (advisory,) = nat.compile(stray, FLOATS, "sm_90").advisories
    assert f"line {stray.__code__.co_firstlineno + 3}: total += x[i] * 0.1" in advisory


def halved(x, out):
    out[0] = x[0] * 0.5  # the compiler does this in float32


def meant(x, out):
    out[0] = float64(x[0]) * 0.1 + x[1]


def cast(x, out):
    out[0] = x[0] * float32(0.1)


@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
@pytest.mark.parametrize(
    ("kernel", "signature", "options"),
    [
        *((each, FLOATS, {}) for each in (halved, meant, cast)),
        (stray, "void(float32[::1], float64[::1])", {}),
        (stray, FLOATS, {"default_bits": 64}),
    ],
)
def test_other_kernels_get_none(kernel, signature, options):
    assert nat.compile(kernel, signature, "sm_90", **options).advisories == ()


def test_unchanged_programs_under_install_stay_quiet(installed, monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "9.0")
    assert cuda.jit(stray).compile(FLOATS).compiled.advisories == ()
    with pytest.warns(nat.PerformanceWarning):
        nat.jit(stray).compile(FLOATS)


def test_a_cached_advisory_follows_its_line(tmp_path):
    for blank_lines in (0, 0, 5):
        path = tmp_path / "moved.py"
        path.write_text("\n" * blank_lines + "def kernel(x, out):\n    out[0] = x[0] * 0.1 + x[1]\n")
        with warnings.catch_warnings(record=True, action="always") as caught:
            nat.compile(runpy.run_path(path)["kernel"], FLOATS, "sm_90", cache=True)
        assert [f"line {blank_lines + 2}:" in str(each.message) for each in caught] == [True]
