"""Roles, ring loads, the delayed release, the epilogue and the deferred output, outside the shipped kernels."""

import numpy as np
import pytest
from language_support import INTS, refused_line
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import epilogue, fragments, mma, registers, tiles, warpgroup, wgmma

hopper = pytest.mark.gpu(target="sm_90a")


@hopper
@pytest.mark.parametrize("steps_taken", [0, 4, 9])
def test_a_deferred_output_loses_no_tile_when_its_loop_is_left_early(steps_taken):
    @nat.jit(threads=128)
    def kernel(c, stop):
        acc = wgmma.accumulator(64, 64)
        output = epilogue.output(c, acc, tiles.like(c), deferred=True)
        for tile in range(3):
            for step in output.steps(9):
                if step == stop:
                    break
            acc += 1
            output.put((64 * tile, 0), acc)
        output.finish()

    out = cuda.to_device(np.zeros((192, 64), np.float32))
    kernel[1, 128](nat.TensorMap(out, (64, 32)), steps_taken)
    assert (out.copy_to_host().reshape(3, -1) == [[1], [2], [3]]).all()


@nat.jit(device=True)
def biased(x, row, column, bias):
    return x + bias[column] + row


@hopper
@pytest.mark.parametrize(("dtype", "summed"), [("f8", "f8"), ("f4", "f4"), ("f2", "f4"), ("i1", "i4")])
def test_mma_sync_takes_fragments_and_tiles_and_the_same_epilogue(dtype, summed):
    summed = np.dtype(summed).type

    @nat.jit(threads=32)
    def kernel(a, b, factors, bias, out):
        tile = tiles.allocate((32, 24), b.dtype)
        tile[:] = fragments.load(b, (32, 24), layout=fragments.mma_layout())
        cuda.syncwarp()
        left, acc = fragments.load(a, (32, 32), layout=fragments.mma_layout()), mma.accumulator(32, 24, summed)
        mma.multiply(acc, left, tile)
        mma.multiply(acc, left, fragments.load(tile, layout=acc.layout))  # the wrong way round, so it is exchanged
        finish = epilogue.prepare(biased, (bias,), 0.25, row_scale=factors, shape=out.shape)
        finish.apply(acc, (1, 2)).store(out, (1, 2))

    generator = np.random.default_rng(0)
    a, b = (generator.integers(-9, 9, shape).astype(dtype) for shape in [(32, 32), (32, 24)])
    factors, bias, out = *(generator.integers(1, 9, n).astype("f4") for n in (30, 21)), np.zeros((30, 21))
    kernel[1, 32](a, b, factors, bias, out)
    product = (a.astype(float) @ b)[:29, :19] / 2
    np.testing.assert_array_equal(out[1:, 2:], product * factors[1:, None] + bias[2:] + np.arange(1, 30)[:, None])


@pytest.mark.parametrize("count", [1, 2, 4])
def test_float64_mma_sync_needs_sm_90(count):
    def kernel(x):
        a, b = registers.array((1, 2 * count), types.float64, x[0]), registers.array((1, count), types.float64, x[1])
        x[0], x[1], x[2], x[3] = mma.sync(a[0], b[0], (x[0], x[1], x[2], x[3]), types.float64)

    assert f"DMMA.16x8x{4 * count}" in nat.compile(kernel, "void(float64[::1])", "sm_90").sass
    with pytest.raises(nat.TargetError, match="sm_90 or later"):
        nat.compile(kernel, "void(float64[::1])", "sm_80")


@pytest.mark.parametrize(("consumers", "counts"), [(1, []), (2, [40, 232]), (3, [32, 160])])
def test_roles_share_out_the_registers_once(consumers, counts):
    def kernel(out):
        role = warpgroup.specialize(consumers)
        if role.producer:
            out[0] = role.producer
        else:
            out[role.index] = 1

    lines = nat.compile(kernel, (INTS,), "sm_90a", threads=128 * (consumers + 1)).ptx.splitlines()
    assert sorted(int(line.split()[-1][:-1]) for line in lines if "setmaxnreg" in line) == counts


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("warpgroup.specialize(2)", "needs a block of 384 threads, but the kernel has threads=256"),
        ("warpgroup.specialize(2, 20)", "multiple of 8 from 24 to 168"),
        ("pipeline.ring(2, tiles.layout(32, int32)).load(a)", "a (tensor map, origin) for each"),
        ("schedules.Banded(8, 8, (a[0], 4))", "`tile` of Banded is a Constant"),
        ("epilogue.prepare(row_scale=1.0)", "takes an array"),
        (
            "mma.multiply(mma.accumulator(16, 8), tiles.allocate((16, 8), float32), tiles.allocate((8, 16), float32))",
            "shapes",
        ),
    ],
)
def test_wrong_arguments_are_refused(statement, words):
    assert words in refused_line(statement, INTS, threads=256)
