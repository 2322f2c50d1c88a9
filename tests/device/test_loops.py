import numpy as np
import pytest
from language_support import DIALECTS, FLOATS, INTS, note, notes, refusal, refused_line
from numba import cuda

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import loops, registers


@pytest.mark.parametrize("bounds", [(3,), (0,), (1,), (2, 11, 4), (5, -2, -3), (4, 1), (200,)])
def test_static_range_takes_the_steps_of_range(bounds):
    def kernel():
        for i in static_range(*bounds):
            note(i + 10)

    assert notes(kernel) == [i + 10 for i in range(*bounds)]


@pytest.mark.parametrize("target", DIALECTS)
@pytest.mark.parametrize("lto", [False, True])
def test_indices_stay_constant_through_operators_branches_and_calls(target, lto):
    @cuda.jit(device=True)
    def callee(index):
        note(index % 7)

    def kernel():
        for i in static_range(2):
            for j in static_range(3):
                if j == 1:
                    continue
                k = (i << 3) + j // 2
                k ^= 4
                k = min(k, max(k, 0))
                callee(-k + 100)

    expected = [(100 - (((i << 3) + j // 2) ^ 4)) % 7 for i in range(2) for j in (0, 2)]
    assert notes(kernel, target=target, lto=lto) == expected


@pytest.mark.parametrize("target", DIALECTS)
def test_a_large_body_is_unrolled_too(target):
    filler = nat.asm("pmevent 1;" * 2000, "void()")

    def kernel(out):
        for i in static_range(8):
            note(i)
            if out[i]:
                filler()

    assert sorted(notes(kernel, INTS, target=target)) == list(range(8))


def test_a_loop_with_long_bytecode_is_unrolled():
    names = {"__name__": "user", "static_range": static_range, "note": note}
    exec("def kernel(out):\n for i in static_range(300):\n  note(i)\n" + "  out[0] = i\n" * 100, names)
    assert notes(names["kernel"], INTS) == list(range(300))


@nat.jit
def mixing(out, count):
    for i in static_range(4):
        if i >= count:
            break
        out[i] = np.float32(i) / 2 + max(i, 2) + (1, 2, 3, 4)[i]
    for position, i in enumerate(static_range(6, 8)):
        out[4 + position] = i
    for i in loops.dynamic_range(count, 0, -2, unroll=2):
        out[6] += i
    for i in loops.dynamic_range(np.int32(2**31 - 3), np.int32(2**31 - 1), count):
        out[7] += i - 2**31


def test_the_index_is_an_integer_to_the_rest_of_numba():
    assert nat.compile(mixing, (FLOATS, nat.Constant(3)), "sm_90a").resources.local_bytes == 0


@pytest.mark.gpu
def test_loops_compute_what_python_does():
    out = np.zeros(8, np.float32)
    mixing[1, 1](out, np.int32(3))
    assert out.tolist() == [3, 4.5, 6, 0, 6, 7, 4, -3]


@pytest.mark.parametrize("target", DIALECTS)
def test_dynamic_range_is_unrolled_as_often_as_asked(target):
    def kernel(count, copies: nat.Constant):
        for _ in loops.dynamic_range(count, unroll=copies):
            note(1)

    assert len(notes(kernel, nat.Constant(4), nat.Constant(1), target=target)) == 1
    assert len(notes(kernel, nat.Constant(300), nat.Constant(3), target=target)) == 3


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("nat.static_range(a[0])", "at compile time"),
        ("nat.static_range(1 << 62)", "more than 4096 steps"),
        ("nat.static_range(0, 4, 0)", "must not be zero"),
        ("nat.static_range()", "not 0 values"),
        ("nat.static_range(2.5)", "at compile time"),
        ("loops.dynamic_range(2.5)", "takes an integer"),
        ("loops.dynamic_range(a[0], unroll=0)", "unrolls 1 to"),
    ],
)
def test_bad_bounds_are_refused(loop, words):
    assert words in refused_line(f"for i in {loop}: a[i] = 0", INTS)


def test_the_limit_counts_nested_loops():
    def kernel(out):
        for i in static_range(100):
            for j in static_range(100):  # refused
                out[i] += j

    assert "10000 copies" in refusal(kernel, INTS)


def test_in_plain_python_they_are_range():
    assert list(static_range(1, 4)) == list(loops.dynamic_range(1, 4, unroll=2)) == [1, 2, 3]


@cuda.jit(device=True)
def reverse_rows(held):
    for i in static_range(held.shape[0] // 2):
        held[i], held[-1 - i] = held[-1 - i], held[i]


@nat.jit
def in_registers(data):
    held = registers.array((32, 4), np.float32, fill=1)
    for _ in range(data.size // 128):
        for i in static_range(held.size):
            held[i // 4, i % 4] += data[i]
        reverse_rows(held)
    for i in static_range(held.size):
        data[i] = held[i // 4, i % 4]
    held.fill(2)
    data[0] *= held[3, -1]


@pytest.mark.parametrize("target", DIALECTS)
def test_register_arrays_stay_in_registers(target):
    compiled = nat.compile(in_registers, (FLOATS,), target)
    assert ".local" not in compiled.ptx
    assert compiled.resources.registers > 128


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"debug": True, "opt": False}], ids=str)
def test_register_arrays_hold_their_values(options):
    data = np.arange(128, dtype=np.float32)
    expected = (data.reshape(32, 4)[::-1] + 1).ravel()
    expected[0] *= 2
    nat.jit(**options)(in_registers.py_func)[1, 1](data)
    np.testing.assert_array_equal(data, expected)


def test_a_run_time_index_into_registers_is_refused():
    def kernel(out):
        held = registers.array(4, np.float32)
        for i in range(4):
            out[i] = held[i]  # refused

    assert "static_range" in refusal(kernel, FLOATS)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("registers.array(4, float32)[a[0]] = 1", "not known at compile time"),
        ("for i in nat.static_range(2): registers.array(4, float32)[i if a[0] else i + 1] = 1", "not known at"),
        ("registers.array(4, float32)[4]", "Index 4 is out of range"),
        ("registers.array(4, float32)[0, 0]", "takes 1 indices"),
        ("registers.array(4, float32)[1:]", "are integers"),
        ("registers.array((2, 2), float32)[0] = 1, 2, 3", "takes UniTuple(float32 x 2)"),
        ("registers.array(256, float32)", "a thread has 255"),
        ("registers.array(0, float32)", "positive integer"),
        ("registers.array(4, complex64)", "real numbers"),
    ],
)
def test_wrong_uses_of_registers_are_refused(statement, words):
    assert words in refused_line(statement, INTS)


@pytest.mark.gpu
def test_dynamic_range_takes_the_steps_of_range():
    @nat.jit
    def kernel(bounds, out):
        t = cuda.threadIdx.x
        for i in loops.dynamic_range(bounds[t, 0], bounds[t, 1], bounds[t, 2]):
            out[t, i] += 1

    bounds = [(start, stop, step) for start in (0, 3, 6) for stop in (0, 3, 6) for step in (-3, -2, -1, 1, 2, 3)]
    out = np.zeros((len(bounds), 10), np.int32)
    kernel[1, len(bounds)](np.array(bounds), out)
    assert out.tolist() == [[i in range(*each) for i in range(10)] for each in bounds]


def test_a_function_returns_a_register_array_only_if_it_was_given_it():
    @nat.jit(device=True)
    def filled(held):
        held.fill(5)
        return held

    @nat.jit(device=True)
    def made():
        return 1, filled(registers.array(4, np.float32))  # refused

    assert "cannot return the registers((4,), float32) that it has made" in refusal(lambda: note(made()[0]))
