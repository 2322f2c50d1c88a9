"""The fast path sends the bytes and stream that the general path would, or else leaves the launch to it."""

import collections
import enum
import itertools
import math
import random
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numba.cuda.cudadrv.devicearray import DeviceNDArray

import numba_archtarget as nat
from numba_archtarget._model import dtypes
from numba_archtarget._model.compiled_kernel import LaunchNeeds
from numba_archtarget._model.map_uses import MapUses
from numba_archtarget._model.parameters import Parameter
from numba_archtarget.runtime import arguments, driver, fast_launch, launch_stub, ordering, streams
from numba_archtarget.runtime.program import Program
from numba_archtarget.runtime.tensor_map import _Encoder

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

Pair = collections.namedtuple("Pair", "first second")
Level = enum.IntEnum("Level", {"LOW": -1, "HIGH": 7})

SCALARS = [
    *(0, 1, -1, 2**31, 2**63 - 1, -(2**63), 2**63, 2**64 - 1, 2**64, -(2**63) - 1, -(2**70), True, False),
    *(0.1, -0.0, 0.0, 1e300, 70000.0, math.nan, 1 + 2j, complex(1e300, -0.0), Level.LOW, Level.HIGH),
    *(np.int8(-3), np.int8(4), np.uint64(2**64 - 1), np.uint64(1), np.int64(2**62 + 2**38 + 1), np.int64(-1)),
    *(np.float16(0.1), np.float16(-2), np.float32(0.1), np.float32(3e38), np.complex64(3j), np.True_, np.False_),
]
OTHERS = [None, None, 0, *SCALARS[:4]]
SCALAR_PARAMETERS = [Parameter("scalar", name) for name in dtypes.ELEMENTS] + [Parameter("pointer")]
# Shapes, and strides in elements.
LAYOUTS = [((), ()), ((6,), (1,)), ((9,), (1,)), ((0,), (1,)), ((3,), (2,)), ((1,), (5,)), ((4,), (0,))]
LAYOUTS += [((2, 3), (3, 1)), ((4, 2), (2, 1)), ((2, 3), (1, 2)), ((2, 3), (8, 1)), ((1, 3), (7, 1)), ((0, 3), (5, 2))]
ELEMENT_NAMES = ["float32", "int32", "complex64"]
UNREACHABLE = 1 << 40
EVENTS = []  # the waits between streams, and the stream and parameters of each launch


def take_events():
    taken, EVENTS[:] = EVENTS[:], []
    return taken


class Paths:
    """Both launch paths of a kernel with one signature, up to the point at which they would call the driver."""

    def __init__(self, parameters, stream, constants=(), as_numba_cuda=False):
        self.as_numba_cuda = as_numba_cuda
        compiled = SimpleNamespace(name="kernel", parameters=tuple(parameters), needs=LaunchNeeds(), _reports=False)
        compiled.map_uses = MapUses(stored=(0,))
        self.program, self.stream, self.constants, self.paths = Program(compiled), stream, frozenset(constants), []
        self.function = type("Function", (), {"context": 1, "device": SimpleNamespace(index=0)})()
        self.launch = SimpleNamespace(_stream=stream, _configs={self.function: (b"", b"")})

    def general(self, args):
        """What is sent and the arguments' own types, or None if they are refused."""
        try:
            resolved = arguments.resolve(args, self.stream, self.constants, self.as_numba_cuda)
            arguments.choose([self.program.compiled.parameters], resolved.args)
            self.sources, self.packed = resolved.sources, self.program.run(self.function, (b"", b""), resolved)
        except nat.LaunchError:
            take_events()
            return None
        return take_events(), [arguments.parameter_of(each) for each in resolved.args]

    def learn(self, args):
        if taken := self.general(args):
            fast_launch.learn(self.paths, self.program, self.function, args, self.sources, self.packed, ())
        return taken

    def fast(self, args):
        return take_events() if any(path(self.launch, args) for path in self.paths) else None


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    """Launches and waits go no further than `EVENTS`."""

    def send(data):
        EVENTS.append((launch_stub.HEAD.unpack_from(data)[1], data[launch_stub.HEAD.size :]))
        return 0

    monkeypatch.setattr(launch_stub, "sender", lambda function, offsets: send)
    monkeypatch.setattr(Program, "_send", lambda *given: EVENTS.append((given[4], bytes(given[3].data))))
    for module in (ordering, streams):
        monkeypatch.setattr(module, "wait", lambda stream, ahead: EVENTS.append(f"{stream} follows {ahead}"))
    monkeypatch.setattr(streams, "is_capturing", lambda stream: False)


def compare(first, others, parameters=None, stream=None, constants=(), as_numba_cuda=False):
    """Launch with `first`, and hold the paths equal on `others`. Returns how many of them took the fast path."""
    if parameters is None:
        try:
            parameters = list(map(arguments.parameter_of, arguments.resolve(first, 1, frozenset(constants))[0]))
        except nat.LaunchError:
            return 0
        if "object" in str(parameters):  # no kernel is compiled for an integer of more than 64 bits
            return 0
    paths = Paths(parameters, stream, constants, as_numba_cuda)
    if not (learned := paths.learn(first)):
        return 0
    launches = [(args, fast) for args in others if (fast := paths.fast(args))]
    for args, fast in launches:
        assert paths.general(args) == (fast, learned[1]), (parameters, first, args)
    return len(launches)


def compare_arrays(arrays):
    singles = [(array,) for array in arrays]
    return sum(compare(first, singles) for first in singles)


class Tensor:
    """Answers as a tensor of PyTorch does, with no memory behind it."""

    def __init__(self, address, shape, strides, dtype, device=0, neg=False, conj=False, pinned=False):
        self.shape, self.ndim, self.dtype, self.is_cuda = shape, len(shape), dtype, device >= 0
        self.data_ptr, self.stride, self.numel = lambda: address, lambda: strides, lambda: math.prod(shape)
        self.get_device, self.is_pinned = lambda: device, lambda: pinned
        self.is_neg, self.is_conj = lambda: neg, lambda: conj
        self.storage_offset, self.element_size = lambda: 4, lambda: np.dtype(dtype).itemsize


class CuPyArray:
    def __init__(self, address, shape, strides, dtype, device=0):
        self.shape, self.ndim, self.strides, self.dtype = shape, len(shape), strides, dtype
        self.data = SimpleNamespace(ptr=address, device_id=device)


@pytest.fixture
def stand_ins(monkeypatch):
    """Arrays of each library at made-up addresses. GPU 0 reaches GPU 1's memory below `UNREACHABLE`."""
    torch, cupy = ModuleType("torch"), ModuleType("cupy")
    torch.Tensor, torch._C = Tensor, SimpleNamespace(_cuda_getCurrentRawStream=lambda device: 70 + device)
    cupy.ndarray = CuPyArray
    cupy.cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=80 + device))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", cupy)

    def pointer_attribute(function, attribute, address):
        if address >= UNREACHABLE:
            raise driver.DriverError("no peer access")

    monkeypatch.setattr(driver, "simulation", None)  # a simulated GPU would refuse these addresses
    monkeypatch.setattr(driver, "call", pointer_attribute)
    monkeypatch.setattr(driver, "current_context", lambda: 1)
    monkeypatch.setattr(_Encoder, "encode", lambda self, address: repr((address, self.geometry.shape)).encode())
    arrays, addresses = collections.defaultdict(list), itertools.count(4096, 256)
    for (shape, steps), name in itertools.product(LAYOUTS, ELEMENT_NAMES):
        dtype, address = np.dtype(name), next(addresses)
        strides = tuple(step * dtype.itemsize for step in steps)
        states = [{}, {"neg": True}, {"device": -1}, {"device": -1, "pinned": True}, {"device": 1}]
        states += [{"conj": True}] * (dtype.kind == "c")
        arrays["torch"] += [Tensor(address, shape, steps, name, **state) for state in states]
        arrays["torch"].append(Tensor(UNREACHABLE, shape, steps, name, device=1))
        arrays["torch"] += [Tensor(start, shape, steps, name) for start in (0, 4 * dtype.itemsize)]  # no storage
        places = [(address, 0), (address, 1), (UNREACHABLE, 1)]
        arrays["cupy"] += [CuPyArray(start, shape, strides, dtype, device) for start, device in places]
        view = nat.ArrayView(address, shape, strides, dtypes.of(name))
        changes = [{}, {"readonly": True}, {"on_host": True}, {"device": 0}, {"current_stream": (90).__index__}]
        arrays["view"] += [replace(view, **change) for change in [*changes, {"device": 1, "address": UNREACHABLE}]]
        on_device = DeviceNDArray.__new__(DeviceNDArray)  # the constructor needs the driver
        on_device.shape, on_device.ndim, on_device.strides, on_device.dtype = shape, len(shape), strides, dtype
        on_device.gpu_data = SimpleNamespace(device_ctypes_pointer=SimpleNamespace(value=address))
        arrays["numba"].append(on_device)
    for width, box, padded in itertools.product((16, 17), (4, 8), (False, True)):
        layout = (4, width), (128, 4)
        interfaces = [
            {"shape": layout[0], "strides": layout[1], "typestr": "<f4", "data": (4096, readonly), "stream": stream}
            for readonly, stream in ((False, None), (False, 91), (False, 92), (True, None))
        ]
        described = [SimpleNamespace(__cuda_array_interface__=each) for each in interfaces]
        described += [Tensor(4096, layout[0], (32, 1), "float32"), CuPyArray(4096, *layout, np.dtype("f4"))]
        arrays["map"] += [nat.TensorMap(each, (4, box), padded=padded) for each in described]
    return arrays


@pytest.mark.parametrize("parameter", [None, *SCALAR_PARAMETERS], ids=str)
def test_every_scalar_after_every_other(parameter):
    singles = [(value,) for value in SCALARS]
    taken = sum(compare(first, singles, parameter and [parameter]) for first in singles)
    assert bool(taken) != str(parameter).startswith(("bfloat", "float8"))


def test_every_constant_after_every_other():
    singles = [(value,) for value in (1, 1.0, True, 2, 0.0, -0.0, math.nan, "a", None, (1, 2), (1, 2.0), (1,))]
    assert [compare(first, singles, constants=[0]) for first in singles] == [1] * len(singles)


@pytest.mark.parametrize("library", ["torch", "cupy", "numba", "view", "map"])
def test_every_array_after_every_other(stand_ins, library):
    assert compare_arrays(stand_ins[library]) >= len(LAYOUTS) * len(ELEMENT_NAMES)


def test_random_lists_of_arguments(stand_ins):
    rng, taken = random.Random(0), 0

    def draw(shape):
        if isinstance(shape, tuple):
            return getattr(type(shape), "_make", tuple)(map(draw, shape))
        return rng.choice(shape)

    for _ in range(400):
        libraries = [stand_ins[rng.choice(sorted(stand_ins))] for _ in range(2)]
        # Neighbours in these lists differ in little, and so test one guard at a time.
        pools = [pool[(start := rng.randrange(len(pool))) : start + 2] for pool in (*libraries, SCALARS, OTHERS)]
        rng.shuffle(pools)
        shape = rng.choice([tuple(pools), (Pair(*pools[:2]), pools[2]), ((pools[0], (pools[1],)), (), pools[3])])
        launch = {"stream": rng.choice([None, 33]), "as_numba_cuda": rng.random() < 0.5}
        taken += compare(draw(shape), [draw(shape) for _ in range(12)], **launch)
    assert taken > 300


def test_a_lazily_negated_vector_after_a_plain_one(stand_ins):
    plain, negated = (Tensor(4096, (4,), (1,), "float32", neg=neg) for neg in (False, True))
    paths = Paths([Parameter("array", "float32", 1, "C")], None)
    paths.learn((plain,))
    assert paths.fast((plain,))[0][0] == 70
    assert paths.fast((negated,)) is None
    with pytest.raises(nat.LaunchError, match="resolve_neg"):
        arguments.resolve((negated,), None, frozenset())


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1])
def test_an_integer_of_more_than_64_bits_never_wraps(value):
    with pytest.raises(nat.LaunchError, match=r"Argument 1 of kernel: .* 65 bits"):
        Paths([Parameter("scalar", "int64")], None).program.pack((value,), streams.DEFAULT, 0)


@pytest.mark.gpu
def test_real_tensors():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    tensors = [torch.zeros(6), torch.zeros(6).pin_memory()]
    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        whole = torch.zeros(32, dtype=dtype, device="cuda")
        for shape, steps in LAYOUTS:
            tensor = whole.as_strided(shape, steps)
            tensors += [tensor, torch._neg_view(tensor), tensor.conj(), torch.nn.Parameter(tensor)]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert compare_arrays(tensors) >= 3 * len(LAYOUTS)


@pytest.mark.gpu
def test_real_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    arrays = []
    for name in ELEMENT_NAMES:
        whole = cupy.empty((4, 6), name)
        arrays += [whole, whole.T, whole[:2], whole[::2, ::-1], whole[0], whole[1], whole[:, 0], whole[:0], whole[0, 0]]
    with cupy.cuda.Stream(non_blocking=True):
        assert compare_arrays(arrays) >= len(arrays)
