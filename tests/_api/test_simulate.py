import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda, vectorize
from support import run_python

import numba_archtarget as nat


def _twice(values):
    i = cuda.grid(1)
    if i < values.size:
        values[i] *= 2


twice = nat.jit(_twice)
plain_twice = cuda.jit(_twice)


def numbers():
    return np.arange(70, dtype=np.float32)


@pytest.fixture
def simulated():
    with nat.simulate("sm_90a") as device:
        yield device


@pytest.mark.parametrize(
    ("target", "capability"), [("sm_80", (8, 0)), (" SM_90A\r\n", (9, 0)), ("10.0a", (10, 0)), ("sm_120a", (12, 0))]
)
def test_each_gpu_runs_a_kernel_built_for_it(target, capability):
    with nat.simulate(target) as device:
        assert cuda.is_available()
        assert cuda.get_current_device().compute_capability == device.capability == capability
        assert nat.current_device().sm_count == cuda.get_current_device().MULTIPROCESSOR_COUNT
        values = cuda.to_device(numbers())
        for _ in range(3):  # by the general path, and then by the fast one
            twice[3, 32](values)
        np.testing.assert_array_equal(values.copy_to_host(), 8 * numbers())
        assert twice.overloads[twice.signatures[0]].compiled.target.capability == capability


def test_a_cluster_runs_on_a_gpu_with_fewer_sms_than_it_has_blocks():
    with nat.simulate("sm_90a", sm_count=1):
        values = cuda.to_device(numbers())
        nat.jit(twice.py_func).configure(3, 32, sharedmem=200_000, cluster=3)(values)
        np.testing.assert_array_equal(values.copy_to_host(), 2 * numbers())


def test_a_gpu_that_is_not_simulated_is_refused_with_those_that_are():
    with pytest.raises(nat.TargetError, match="sm_80, sm_90a, sm_100a, sm_103a or sm_120a"), nat.simulate("sm_75"):
        pass


def test_a_plain_kernel_from_before_the_block_runs_and_stays_as_it_was(simulated):
    on_host, values = numbers(), cuda.to_device(numbers())
    plain_twice[3, 32](on_host)
    plain_twice.forall(70)(values)
    np.testing.assert_array_equal([on_host, values.copy_to_host()], [2 * numbers()] * 2)
    assert not plain_twice.overloads


def test_every_kind_of_array_reaches_kernels():
    with nat.simulate("sm_90a"):
        shared = [make(70, np.float32) for make in (cuda.managed_array, cuda.mapped_array, cuda.pinned_array)]
        for array in shared:
            array[:] = numbers()
            twice[3, 32](array)
        mapped = numbers()
        with cuda.mapped(mapped) as on_device:
            twice[3, 32](on_device)
    np.testing.assert_array_equal([*map(np.asarray, shared), mapped], [2 * numbers()] * 4)


def test_slices_copies_streams_and_events(simulated):
    stream, start, end = cuda.stream(), cuda.event(), cuda.event()
    values = cuda.to_device(numbers(), stream)
    start.record(stream)
    twice[1, 32, stream](values[10:20])
    end.record(stream)
    end.synchronize()
    copy = cuda.device_array_like(values)
    copy.copy_to_device(values)
    expected = numbers()
    expected[10:20] *= 2
    np.testing.assert_array_equal(copy.copy_to_host(), expected)
    assert copy[11] == 22
    assert start.elapsed_time(end) > 0


def test_other_threads_see_the_simulated_gpu(simulated):
    values = cuda.to_device(numbers())
    thread = threading.Thread(target=lambda: twice[3, 32](values))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(values.copy_to_host(), 2 * numbers())


def test_memory_never_written_is_reported_and_the_gpu_goes_on(simulated):
    values, copy = cuda.device_array(70, np.float32), cuda.device_array(70, np.float32)
    values[:32].copy_to_device(numbers()[:32])
    copy.copy_to_device(values)
    with pytest.raises(nat.SimulationError, match=r"never written.*byte 128 of an array"):
        twice[3, 32](copy)
    twice[1, 32](values)
    np.testing.assert_array_equal(values[:32].copy_to_host(), 2 * numbers()[:32])


def test_an_array_works_in_its_own_simulation_only():
    with nat.simulate("sm_90a"):
        outer, stream = cuda.to_device(numbers()), cuda.stream()
        alias, view, bound = cuda.as_cuda_array(outer), nat.ArrayView.of(outer), twice[3, 32].bind(outer)
        twice[3, 32](outer)
        with nat.simulate("sm_90a"):
            for use in (outer.copy_to_host, bound, stream.synchronize, lambda: twice[3, 32](alias)):
                with pytest.raises(nat.SimulationError, match="H100 that is not the current one"):
                    use()
            with pytest.raises(nat.SimulationError, match="belongs to the GPU that it was made on"):
                twice[3, 32](view)
        bound()
        np.testing.assert_array_equal(outer.copy_to_host(), 4 * numbers())
    for use in (outer.copy_to_host, lambda: outer[0], lambda: twice[3, 32](outer), lambda: np.array(alias)):
        with pytest.raises(nat.SimulationError, match="H100 that has ended"):
            use()


def test_a_tensor_map_works_in_its_own_simulation_only():
    with nat.simulate("sm_90a"):
        tensor_map = nat.TensorMap(cuda.device_array((8, 32), np.float32), (8, 32))
        assert bytes(tensor_map)[:8] == tensor_map.address.to_bytes(8, "little")
    with pytest.raises(nat.SimulationError, match="belongs to a simulation that is not the current one"):
        bytes(tensor_map)


def test_arrays_with_the_array_interface_and_records(simulated):
    @cuda.jit
    def copy(record, values):
        record.count = values[5]

    values, record = cuda.to_device(numbers()), np.zeros(1, np.dtype([("count", np.int64)], align=True))[0]
    copy[1, 1](record, SimpleNamespace(__cuda_array_interface__=values.__cuda_array_interface__))
    assert record["count"] == 5


def test_reductions_and_ufuncs_of_numba_cuda(simulated):
    @vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    np.testing.assert_array_equal(add(numbers(), numbers()), 2 * numbers())
    assert cuda.reduce(lambda a, b: a + b)(numbers()) == numbers().sum()


def test_the_variable_simulates_a_whole_program(tmp_path):
    source = """
        from numba import cuda
        import numba_archtarget
        print(cuda.get_current_device().name, cuda.to_device([1, 2]).copy_to_host())
    """
    assert run_python(source, tmp_path, NUMBA_ARCHTARGET_SIMULATE="sm_120a ") == "Simulated RTX 5090 [1 2]\n"


def test_all_is_as_before_after_the_block():
    def state():
        return cuda.is_available(), cu.cuMemAlloc, type(cuda.jit(_twice)), type(plain_twice).call

    before = state()
    with pytest.raises(KeyError), nat.simulate("sm_80"):
        nat.install()
        nat.uninstall()
        assert type(cuda.jit(_twice)) is type(twice)
        raise KeyError
    assert state() == before


def test_a_driver_function_that_is_not_simulated_is_refused_by_name(simulated):
    with pytest.raises(nat.SimulationError, match="H100 has no cuStreamBeginCapture"):
        cu.cuStreamBeginCapture(0, 0)


@pytest.mark.gpu(simulated=False)
def test_the_gpu_outside_goes_on_after_a_simulation():
    outside, values, dropped = nat.current_device(), cuda.to_device(numbers()), cuda.to_device(numbers())
    bound = twice[3, 32].bind(values)
    for launch in (twice[3, 32], twice[3, 32], plain_twice[3, 32]):
        launch(values)
    with nat.simulate("sm_90a"):
        del dropped
        inside = cuda.to_device(numbers())
        for launch in (twice[3, 32], twice[3, 32], plain_twice[3, 32]):
            launch(inside)
            with pytest.raises(nat.SimulationError, match="belongs to"):
                launch(values)
        for use in (bound, values.copy_to_host):
            with pytest.raises(nat.SimulationError, match="belongs to"):
                use()
        np.testing.assert_array_equal(inside.copy_to_host(), 8 * numbers())
    assert nat.current_device() is outside
    for launch in (twice[3, 32], plain_twice[3, 32]):
        with pytest.raises(nat.SimulationError, match="has ended"):
            launch(inside)
        launch(values)
    bound()
    cuda.current_context().memory_manager.deallocations.clear()
    np.testing.assert_array_equal(values.copy_to_host(), 64 * numbers())
