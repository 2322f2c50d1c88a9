"""Expressions on fragments, in each layout, beside the same text run by NumPy."""

import math
import operator
import random
import re

import numpy as np
import pytest
from language_support import refused_line
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import fragments, tiles
from numba_archtarget.device._core.scalars import FUNCTIONS

hopper = pytest.mark.gpu(target="sm_90a")
# The keywords that choose a layout, its threads, and a shape that has digits in registers, lanes and warps.
LAYOUTS = {
    "wgmma": ("warp_rows=16", 128, (64, 16)),
    "tensor memory": ("warp_rows=32", 128, (128, 8)),
    "mma.sync": ("layout=fragments.mma_layout()", 32, (16, 32)),
    "transposed": ("layout=fragments.mma_layout().T", 32, (16, 16)),
    "striped": ("layout=fragments.striped_layout(128, 2, 8)", 128, (32, 32)),
    "block": ("layout=fragments.striped_layout(256, 2, 64)", 256, (8, 256)),
}

ONE_EACH = "layout=fragments.striped_layout(64, 1, 8)", 64, (8, 8)  # which compiles soonest


@nat.jit(device=True)
def last_positive(earlier, later):
    """Associative, but not commutative."""
    return later if later > 0 else earlier


def by_numpy(text, names):
    """NumPy spells `reduce`, `accumulate` and `math`'s functions of arrays differently."""
    ufunc = np.frompyfunc(last_positive.py_func, 2, 1)
    of_math = type("math", (), {name: np.vectorize(getattr(math, name)) for name in re.findall(r"math\.(\w+)", text)})
    for method in ("reduce", "accumulate"):
        text = text.replace(f"x.{method}(last_positive,", f"ufunc.{method}(x,")
    with np.errstate(all="ignore"):
        return np.asarray(eval(text, {"np": np, "math": of_math, "ufunc": ufunc, "at": 1, **names}), np.float64)


def assert_as_numpy(texts, layout="wgmma", dtype=np.float32, special=(), tolerance=2e-5, blocks_of=1):
    """`x` and `y` have `dtype`, `i` and `j` are small integers, and `at` is 1 at run time."""
    keywords, threads, shape = LAYOUTS.get(layout, ONE_EACH)
    generator = np.random.default_rng(0)
    x, y = (generator.integers(-40, 40, (2, *shape)) / (8 if np.dtype(dtype).kind == "f" else 1)).astype(dtype)
    for array in (x, y):
        array.flat[generator.choice(array.size, 4 * len(special), replace=False)] = special * 4
    i, j = generator.integers(-9, 10, shape, np.int32), generator.integers(1, 6, shape, np.int32)
    inputs = {"x": x, "y": y, "i": i, "j": j}
    widened = {name: each.astype(np.float32) if each.dtype == np.float16 else each for name, each in inputs.items()}
    expected = [by_numpy(text, widened) for text in texts]
    stores = "out[{0}, 0, 0] = r{0}", "r{0}.store(out[{0}, 0])", "r{0}.store(out[{0}])"
    lines = [f"{name} = fragments.load({name}_in, {shape}, {keywords})" for name in inputs]
    for number, (text, result) in enumerate(zip(texts, expected, strict=True)):
        check = f"assert r{number}.shape == {result.shape}" if result.ndim else "pass"
        lines.append(f"r{number} = {text}; {check}; " + stores[result.ndim].format(number))
    names = {"__name__": "user", "np": np, "math": math, "fragments": fragments, "last_positive": last_positive}
    exec("\n    ".join(["def kernel(x_in, y_in, i_in, j_in, at, out):", *lines]), names)
    out = cuda.to_device(np.full((len(texts), max(shape), max(shape)), 77.0))
    threads *= blocks_of
    nat.jit(names["kernel"], threads=threads)[1, threads](*map(cuda.to_device, inputs.values()), 1, out)
    for text, result, got in zip(texts, expected, out.copy_to_host(), strict=True):
        rows, columns = np.atleast_2d(result).shape
        np.testing.assert_allclose(got[:rows, :columns], np.atleast_2d(result), tolerance, tolerance, err_msg=text)


def spelled(function):
    module = next(module for module in (np, math, operator) if getattr(module, function.__name__, None) is function)
    return f"{'np' if module is np else module.__name__}.{function.__name__}"


@hopper
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_function_of_numpy(dtype):
    ufuncs = {each: known for each, known in FUNCTIONS.items() if isinstance(each, np.ufunc)}
    operands = {False: "xy", True: "ij"}
    texts = [
        f"{spelled(each)}({', '.join(operands[known.takes in ('bits', 'integers')][: known.arity])})"
        for each, known in ufuncs.items()
    ]
    assert len(texts) > 70
    assert_as_numpy(texts, None, dtype, special=(np.nan, -0.0), tolerance=2e-5 if dtype == np.float32 else 1e-12)


@hopper
def test_operators_and_the_functions_of_math():
    texts = [f"i {symbol} j" for symbol in ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "=="]]
    texts += ["-x", "+x", "~i", "abs(i)", "x**2", "x**-3", "2**x", "abs(x) ** 0.5", "x // 0.75", "x % -0.75", "3 - x"]
    texts += ["divmod(i, j)[0] * 10 + divmod(i, j)[1]", "i << 40", "i >> 40", "i.astype(np.uint32) > i", "np.sign(i)"]
    texts += [f"math.{name}(abs(x) + 0.5)" for name in ("erf", "erfc", "gamma", "lgamma", "log", "floor", "sqrt")]
    texts += ["np.where(x > y, x, 0)", "np.clip(x, -1, abs(y))", "x.clip(None, 1)", "np.round(x)", "np.fmod(i, j)"]
    texts += ["np.zeros_like(x) + np.ones_like(i) + np.full_like(x, 2.5)", "x.copy() * len(x) + x.size"]
    assert_as_numpy(texts, None)


@hopper
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_and_scans_along_each_axis(layout):
    forms = ["x.sum({})", "x.max({}, keepdims=True)", "np.argmin(x, {})", "np.cumsum(i, {})"]
    forms += ["x.reduce(last_positive, {})", "x.accumulate(last_positive, {})"]
    texts = [form.format(f"axis={axis}") for form in forms for axis in (0, 1)]
    assert_as_numpy([*texts, "x.sum()", "x.argmax()", "x - x.mean(1)[:, None]"], layout)


@hopper
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.int64])
def test_other_types_and_nans(dtype):
    texts = [
        "x.max(0)",
        "x.min(-1)",
        "x.argmax(0)",
        "x.argmin(1)",
        "(x > 0).sum(1)",
        "(x > 4).any(0)",
        "(x != 0).all(1)",
    ]
    texts += ["x.T[1:9]", "x[:, 3]", "j[:, :8].prod(1)", "(j * 2**28).sum(0)"]
    special = (np.nan, np.inf) if np.dtype(dtype).kind == "f" else ()
    assert_as_numpy(texts, dtype=dtype, special=special, blocks_of=2)


def random_expression(draw, shape, depth):
    """Text whose value has this shape, given that of `x`. Each extent stays a power of two, which all layouts hold."""
    (rows, columns), whole = shape, draw.whole
    if not depth:
        return random_slice(draw, shape)
    one, other = (random_expression(draw, shape, depth - 1) for _ in range(2))
    line = random_expression(draw, draw.choice([(rows, 1), (1, columns)]), 0)
    forms = [f"({one} + {other})", f"np.maximum({one}, {line})", f"np.where({one} > 0, {line}, {other})"]
    forms += [f"{one}.cumsum({draw.randrange(2)})", f"({one} - {other}.min({draw.randrange(2)}, keepdims=True))"]
    if rows <= whole[1] and columns <= whole[0]:
        forms += [f"({one} * {random_slice(draw, (columns, rows))}.T)"] * 2
    return draw.choice(forms)


def random_slice(draw, shape):
    spelled = []
    for length, extent in zip(shape, draw.whole, strict=True):
        step = draw.choice([1, 1, 2] if 2 * length <= extent else [1])
        span = step * (length - 1) + 1
        start = draw.choice(
            [0, draw.randrange(extent // length) * length if step == 1 else 0, draw.randint(0, extent - span)]
        )
        forms = [f"{start}:{start + span}:{step}", f"at * {start} : at * {start} + {span} : {step}"]
        spelled.append(draw.choice([*forms, f"{start + span - 1}:{start - 1 if start else ''}:-{step}"]))
    return f"{draw.choice('xy')}[{', '.join(spelled)}]"


@hopper
@pytest.mark.parametrize(("seed", "layout"), enumerate(LAYOUTS))
def test_random_expressions_of_slices_and_transposes(seed, layout):
    draw = random.Random(seed)
    draw.whole = LAYOUTS[layout][2]
    shapes = [tuple(extent >> draw.randrange(3) for extent in draw.whole) for _ in range(2)] + [(min(draw.whole),) * 2]
    texts = [random_expression(draw, shape, 1) for shape in shapes]
    assert_as_numpy([*texts, "x[-1]", "x[3, at - 3]", "x[..., 2][None]"], layout)


def test_aligned_slices_and_transposes_move_nothing():
    def kernel(source, out):
        x = fragments.load(source, (128, 64))
        x[64:, 8:40].T.store(out)
        for part in nat.static_range(4):
            x[:, 16 * part : 16 * part + 16].sum(axis=1).store(out[part])

    compiled = nat.compile(kernel, (types.float32[:, ::1],) * 2, "sm_90a")
    assert (compiled.needs.tile_bytes, compiled.resources.local_bytes, "BAR." in compiled.sass) == (0, 0, False)


@hopper
@pytest.mark.parametrize(
    ("dtype", "offset", "columns"), [("f4", 0, 1000), ("f2", 8, 1000), ("i1", 1, 999), ("f8", 0, 7)]
)
def test_striped_fragments_move_as_vectors_where_the_array_allows(dtype, offset, columns):
    @nat.jit(threads=64)
    def kernel(source, out):
        x = fragments.load(source, (2, 1024), (0, -16), layout=fragments.striped_layout(64, 16), fill=5)
        tile = tiles.allocate((2, 1024), source.dtype)
        tile[:] = x
        fragments.load(tile, layout=x.layout).store(out)

    source = np.random.default_rng(0).integers(-99, 99, (2, 1024)).astype(dtype)
    out = cuda.to_device(np.zeros((3, 1024), dtype))
    kernel[1, 64](cuda.to_device(source)[:, offset : offset + columns], out[:, :1020])
    expected = np.zeros((3, 1024), dtype)
    expected[:2, :1020] = 5
    expected[:2, 16 : 16 + columns] = source[:, offset : offset + columns]
    np.testing.assert_array_equal(out.copy_to_host(), expected)
    assert "ld.v" in kernel.inspect_asm(kernel.signatures[0])


@hopper
def test_gather_scatter_and_atomic_add():
    @nat.jit(threads=128)
    def kernel(table, keys, picked, scattered, counts):
        key, rows = fragments.load(keys, (64, 8)), fragments.row_indices(64)
        (table[key] + fragments.gather(table, key + 20, where=rows < 9, fill=1000)).store(picked)
        scattered[63 - rows, fragments.column_indices(8)] = key
        tile = tiles.allocate(30, types.int32)
        tile.fill(0, "block")
        cuda.atomic.add(tile, key, 1)
        fragments.atomic_add(counts, rows % 4, 100, where=rows > 7)  # four threads hold each row, and one adds
        cuda.syncthreads()
        fragments.atomic_add(counts, fragments.column_indices(32), tile[fragments.column_indices(32)])

    table, keys = np.arange(30.0) ** 2, np.random.default_rng(0).integers(-30, 30, (64, 8), np.int32)
    picked, scattered, counts = np.zeros((64, 8)), np.zeros((64, 8), np.int32), np.zeros(30, np.int32)
    kernel[1, 128](table, keys, picked, scattered, counts)
    masked = np.where((keys < 10) & (np.arange(64)[:, None] < 9), table[(keys + 20) % 30], 1000)
    np.testing.assert_array_equal(picked, table[keys] + masked)
    np.testing.assert_array_equal(scattered, keys[::-1])
    np.testing.assert_array_equal(counts, np.bincount(keys.ravel() % 30) + 1400 * (np.arange(30) < 4))


@hopper
def test_print_shows_rows(capfd):
    @nat.jit(threads=128)
    def kernel():
        x = fragments.row_indices(2) * 100 + fragments.column_indices(24)
        tile = tiles.allocate((2, 24), types.float32)
        tile[:] = x / 4
        print("x is", x)
        if cuda.threadIdx.x == 0:
            print(tile[1, 20:23])

    kernel[1, 128]()
    cuda.synchronize()
    label, first, second, part = (" ".join(line.split()) for line in capfd.readouterr().out.splitlines())
    assert (label, first) == ("x is", f"[[ {' '.join(map(str, range(24)))}]")
    assert (second, part) == (f"[ {' '.join(map(str, range(100, 124)))}]]", "[ 30 30.25 30.5]")


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("x.sun(axis=0)", "Did you mean `.sum`?"),
        ("x.reshape(8, 64)", "store it to a tile"),
        ("np.sort(x)", "The nearest are `x.argmin`"),
        ("np.sinc(x)", "fragments.apply"),
        ("np.linalg.norm(x)", "np.sqrt((x * x).sum(axis))"),
        ("x @ x.T", "mma.multiply"),
        ("a[0, 0] = 1 if x > 0 else 2", "x.any()"),
        ("a[0, 0] = x", "x.store(array, origin)"),
        ("x[0, 0] = 1", "never changed in part"),
        ("float32(x)", "x.astype(dtype)"),
        ("max(x, 0)", "np.maximum"),
        ("x + a", "Load it with fragments.load"),
        ("x[x > 0]", "This subscript"),
        ("x[:, :3]", "Take the next larger shape"),
        ("x[: cuda.gridDim.x]", "known at compile time"),
        ("x[64]", "out of range"),
        ("x.sum(axis=2)", "has no axis 2"),
        ("x - x.max(axis=1)", "keepdims=True"),
        ("x.cumsum()", "axis=0 or axis=1"),
        ("np.exp(x, x)", "It has no `out`"),
        ("x.reduce('mean')", "'sum', 'prod'"),
        ("(x if cuda.gridDim.x > 1 else 0.0).store(a)", "One variable cannot hold both"),
        ("x + fragments.full((64, 8), 1, layout=fragments.mma_layout())", "to a group of 32"),
        ("fragments.full(512, 1, layout=fragments.striped_layout(256, 2)).sum()", "Give the kernel threads=256"),
        ("tiles.allocate(8, float32) * 2", "fragments.load(tile)"),
    ],
)
def test_what_is_not_offered_names_the_nearest_thing_that_is(statement, words):
    assert words in refused_line(f"x = fragments.full((64, 8), 1); {statement}", types.float32[:, ::1])
