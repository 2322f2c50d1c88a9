"""Constant expressions, dead branches, and the questions that a kernel can ask about its target."""

import dataclasses
import enum
import operator
import re
from typing import NamedTuple

import numpy as np
import pytest
from language_support import DIALECTS, FLOATS, INTS, note, notes, refusal, refused_line
from numba import cuda, njit
from numba.cuda import types
from numba.cuda.extending import overload
from support import run_python

import numba_archtarget as nat
from numba_archtarget._numba.constants.constant_types import UNKNOWN
from numba_archtarget._numba.constants.evaluation import evaluate
from numba_archtarget.device import registers, warpgroup


@dataclasses.dataclass(frozen=True)
class Tuning:
    stages: int = 4
    tile: tuple = (128, 64)
    dtype: type = np.float32

    @property
    def area(self):
        return self.tile[0] * self.tile[1]


class Shape(NamedTuple):
    rows: int
    columns: int


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


BM, WIDE, TUNING, SHAPE, SIZES = 128, np.int64(256), Tuning(), Shape(16, 8), {"small": 3}


@pytest.mark.parametrize("target", DIALECTS)
def test_expressions_over_every_source_of_constants(target):
    closed = 5

    def kernel(out, depth: nat.Constant, shape: nat.Constant):
        note(BM // 2 + closed)
        note(WIDE >> 1)
        note(TUNING.stages * TUNING.tile[-1])
        note(TUNING.area)
        note(min(SHAPE.rows, shape.columns) + len(SHAPE))
        rows, columns = shape
        rows *= depth
        note(rows - columns)
        note(SIZES["small"] if depth in (2, 3) and not closed < 0 else 0)
        held = registers.array((depth, BM // 32), TUNING.dtype)
        note(held.shape[1] * 2 + held.dtype.bitwidth)
        out[0] = cuda.shared.array((BM // 2, depth + 1), np.int32).size

    constants = nat.Constant(3), nat.Constant(Shape(10, 7))
    assert notes(kernel, INTS, *constants, target=target) == [69, 128, 256, 8192, 9, 23, 3, 40]


@pytest.mark.parametrize("inline", ["never", "always"])
def test_constants_pass_through_device_functions(inline):
    @cuda.jit(device=True, inline=inline)
    def callee(count, held):
        if count * 2 > held.shape[0]:
            note(count - 1)
        else:
            held.nothing()

    def kernel():
        callee(BM // 16, registers.array(4, np.int32))

    assert notes(kernel) == [7]


def test_a_branch_on_the_type_of_a_local_is_dropped_before_typing():
    def kernel(out):
        held = registers.array(4, np.float32)
        for i in range(out.size):
            if held.shape[0] * 2 == 8 and out.dtype == np.float32:
                width = held.size
            else:
                out.nothing()
                width = 0
            note(width)
            out[i] = 0

    assert set(notes(kernel, FLOATS)) == {4}


def test_enums_strings_and_none_choose_branches():
    def kernel(mode: nat.Constant, name: nat.Constant, extra: nat.Constant):
        if mode is Mode.FAST and name != "slow" and extra is None:
            note(mode.value)
        else:
            note(extra.nothing)

    assert notes(kernel, nat.Constant(Mode.FAST), nat.Constant("quick"), nat.Constant(None)) == [1]


def test_an_argument_that_is_not_none_chooses_its_branch():
    def kernel(extra):
        if extra is None:
            note(extra.nothing)
        else:
            note(2)

    assert notes(kernel, INTS) == [2]


def test_a_value_that_a_loop_changes_is_no_constant():
    def kernel(out):
        count = 1
        for _ in range(out[0]):
            note(count)  # refused
            count += 1

    assert "not an integer known at compile time" in refusal(kernel, INTS)


def test_a_run_time_value_is_refused_where_a_constant_is_needed():
    assert "needs `count` at compile time, but this int32 is not" in refused_line("warpgroup.set_registers(a[0])", INTS)
    assert "takes an integer as `count`, not 'all'" in refused_line("warpgroup.set_registers('all')")
    assert "unexpected keyword argument 'groups'" in refused_line("cp_async.wait(groups=1)")


def test_a_misspelt_attribute_of_a_constant_is_refused():
    def kernel():
        note(TUNING.stage)  # refused

    assert "'Tuning' object has no attribute 'stage'" in refusal(kernel)


def test_a_plain_kernel_keeps_the_types_that_its_dead_branches_give():
    def kernel(out):
        x = out[0]
        if BM // 2 > 1000:
            x = 0.5
        out[1] = x * x + x

    assert "f64" in nat.compile(kernel, (FLOATS,), "sm_90a").ptx


def test_a_plain_kernel_loses_a_dead_branch_that_has_no_type():
    def kernel(out):
        out[0] = out.nothing() if BM // 2 > 1000 else BM * 3

    assert re.search(r"\b384\b", nat.compile(kernel, (INTS,), "sm_90a").ptx)


def test_a_recursive_function_takes_a_folded_argument():
    @nat.jit(device=True)
    def total(n):
        return 0 if n == 0 else n + total(n - 1)

    def kernel(out):
        out[0] = total(BM * 50)

    assert nat.compile(kernel, (INTS,), "sm_90a").cubin
    assert list(total.overloads) == [(types.int64,)]


def test_any_constant_reaches_a_parameter_that_is_annotated():
    @cuda.jit(device=True)
    def inner(out, shape: nat.Constant, scale: nat.Constant, count: nat.Constant):
        note(shape.rows * count if scale > 1 else 0)
        out[0] = scale * shape.columns

    @cuda.jit(device=True)
    def outer(out, shape: nat.Constant):
        inner(out, shape, 1.5, count=BM // 64)

    def kernel(out, shape: nat.Constant):
        outer(out, SHAPE)
        outer(out, shape=shape)

    assert notes(kernel, FLOATS, nat.Constant(Shape(5, 1))) == [32, 10]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "xor", "lt"]
)
def test_folding_gives_what_numba_computes_or_nothing(name):
    function = getattr(operator, name)
    compiled = njit("int64(int64, int64)")(lambda a, b: function(a, b))
    values = [0, 1, -1, 3, -7, 62, 63, 64, 1 << 40, (1 << 63) - 1, -(1 << 63) + 1]
    folded = [(a, b, result) for a in values for b in values if (result := evaluate(function, a, b)) is not UNKNOWN]
    assert len(folded) > 30
    assert [compiled(a, b) for a, b, _ in folded] == [result for _, _, result in folded]


@pytest.mark.parametrize(
    "call", [(operator.invert, True), (operator.add, 1 << 63, -1), (operator.mul, np.uint32(2), 3), (abs, -(1 << 63))]
)
def test_what_numba_computes_otherwise_is_not_folded(call):
    assert evaluate(*call) is UNKNOWN


def choose():
    pass


def choose_inlined():
    pass


def _chooser():
    def implementation():
        if nat.has("wgmma"):
            note(1)
        elif nat.has("tcgen05"):
            note(2)
        else:
            note(3)

    return implementation


overload(choose)(_chooser)
overload(choose_inlined, inline="always")(_chooser)
choose_on_device = cuda.jit(device=True)(_chooser())
choose_in_caller = cuda.jit(device=True, inline="always")(_chooser())


@pytest.mark.parametrize("function", [choose, choose_inlined, choose_on_device, choose_in_caller])
def test_has_answers_for_each_target_in_every_kind_of_callee(function):
    def kernel():
        function()

    assert [notes(kernel, target=target) for target in ("90a", "100f", "90", "90a")] == [[1], [2], [3], [1]]


def test_an_overload_can_ask_while_it_is_typed():
    def width():
        pass

    @overload(width)
    def _():
        answer = nat.current_target().major
        return lambda: note(answer)

    def kernel():
        width()

    assert [notes(kernel, target=target) for target in ("80", "120f")] == [[8], [12]]


@pytest.mark.parametrize(("target", "expected"), [("80", [80, 0, 0]), ("90a", [90, 1, 1]), ("100f", [100, 0, 1])])
def test_current_target_is_a_constant(target, expected):
    def kernel(out):
        major, minor, _ = nat.current_target()
        note(10 * major + minor)
        note(nat.current_target().suffix == "a")
        note(nat.current_target() >= (9, 0) and nat.current_target().provides("elect"))
        if nat.has("elect"):
            out[0] = warpgroup.elect()

    assert notes(kernel, INTS, target=target) == expected


def test_a_misspelt_feature_is_refused_with_the_line():
    assert "Did you mean 'wgmma'" in refused_line("nat.has('wgmm')", error=nat.TargetError)
    assert "at compile time" in refused_line("nat.has(a[0])", INTS)


def test_on_the_host_they_answer_for_a_kernel_that_names_no_target(monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "9.0")
    assert (nat.current_target(), nat.has("elect"), nat.has("wgmma")) == ((9, 0, ""), True, False)


def test_the_simulator_takes_the_plain_path_and_refuses_instructions(tmp_path):
    script = """
        import numpy as np
        import numba_archtarget as nat
        from numba_archtarget.device import warpgroup

        @nat.jit
        def kernel(out, insist):
            for i in nat.static_range(3):
                out[i] = warpgroup.lane() if insist or nat.has("elect") else i + 1

        out = np.zeros(3, np.int32)
        kernel[1, 1](out, False)
        print(out)
        try:
            kernel[1, 1](out, True)
        except nat.Error as error:
            print(error)
    """
    printed = run_python(script, tmp_path, NUMBA_ENABLE_CUDASIM="1")
    assert "[1 2 3]" in printed
    assert "warpgroup.lane needs a GPU" in printed


@pytest.mark.gpu
def test_a_kernel_specialises_on_its_constants():
    @nat.jit
    def kernel(out, depth: nat.Constant):
        held = registers.array(depth * 2, types.int32, fill=depth)
        out[0] = held[-1] + len(held)

    out = np.zeros(1, np.int32)
    for depth in (2, 5, 2):
        kernel[1, 1](out, depth)
        assert out[0] == 3 * depth


def test_a_device_function_named_like_a_method_that_it_calls_keeps_its_constants():
    @nat.jit(device=True)
    def syncthreads(count):
        for _ in nat.static_range(count):
            cuda.syncthreads()

    assert nat.compile(lambda: syncthreads(3), (), "sm_90a").ptx.count("bar.sync") == 3
