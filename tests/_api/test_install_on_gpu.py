"""Unchanged `@cuda.jit` programs on a GPU, under `install()`."""

import os
import shutil

import numpy as np
import pytest
from numba import cuda
from support import ptx_targets, real_gpu, run_python

import numba_archtarget as nat

pytestmark = [pytest.mark.gpu(target="sm_90a"), pytest.mark.usefixtures("installed")]

MACROS = """
extern "C" __device__ int macros(int* result, int which) {
    int seen[3] = {__CUDA_ARCH__, 0, 0};
#ifdef __CUDA_ARCH_SPECIFIC__
    seen[1] = __CUDA_ARCH_SPECIFIC__;
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    seen[2] = 1;
#endif
    *result = seen[which];
    return 0;
}
"""
macros = cuda.declare_device("macros", "int32(int32)", link=cuda.CUSource(MACROS))
SEEN = {"8.0": [800, 0, 0], "9.0": [900, 0, 0], "9.0a": [900, 900, 1]}


def report(out):
    out[cuda.threadIdx.x] = macros(cuda.threadIdx.x)


def launched(kernel):
    out = cuda.to_device(np.full(3, -1, np.int32))
    kernel[1, 3](out)
    return out.copy_to_host().tolist()


@pytest.mark.parametrize("lto", [True, False])
@pytest.mark.parametrize("variable", ["NUMBA_CUDA_FORCE_CC", "NUMBA_FORCE_CUDA_CC"])
def test_linked_c_sees_the_forced_target(monkeypatch, variable, lto):
    kernel = cuda.jit(lto=lto)(report)
    for forced in [*SEEN, *SEEN]:
        monkeypatch.setenv(variable, forced)
        assert launched(kernel) == SEEN[forced]


def test_the_device_gets_its_arch_specific_target_and_shows_it():
    kernel = cuda.jit(report)
    assert launched(kernel) == SEEN["9.0a"]
    assert [ptx_targets(ptx) for ptx in kernel.inspect_asm().values()] == [{"sm_90a"}]
    assert cuda.get_current_device().compute_capability == (9, 0)


@pytest.mark.gpu(simulated=False)
@pytest.mark.parametrize("lto", [True, False])
def test_the_driver_jit_compiles_ptx_for_a_device_that_the_linker_does_not_know(monkeypatch, lto):
    monkeypatch.setattr(nat.linker, "knows", lambda target: False)
    assert launched(cuda.jit(target="sm_80", lto=lto)(report)) == SEEN["8.0"]


@pytest.mark.parametrize("target", ["sm_100f", "sm_120"])
def test_a_kernel_for_another_gpu_is_refused_in_words(target):
    with pytest.raises(nat.LaunchError, match=f"{target}.*sm_90"):
        launched(cuda.jit(target=target)(report))
    assert launched(cuda.jit(report)) == SEEN["9.0a"]


def test_a_kernel_decorated_by_numba_cuda_calls_our_device_function():
    callee = cuda.jit(device=True)(lambda i: 10 * i)
    nat.uninstall()

    @cuda.jit
    def kernel(out):
        out[cuda.threadIdx.x] = callee(cuda.threadIdx.x)

    assert launched(kernel) == [0, 10, 20]


def test_callbacks_of_linked_code_run_once():
    calls = []
    declared = cuda.declare_device("macros", "int32(int32)", link=cuda.CUSource(MACROS, setup_callback=calls.append))

    @cuda.jit
    def kernel(out):
        out[cuda.threadIdx.x] = declared(cuda.threadIdx.x)

    assert launched(kernel) == launched(kernel) == SEEN["9.0a"]
    assert len(calls) == 1


def test_a_debug_kernel_raises_its_own_exception():
    class Local(Exception):
        pass

    @cuda.jit(debug=True, opt=False)
    def kernel(out):
        if cuda.threadIdx.x == 2:
            raise Local("third thread")

    with pytest.raises(Local, match=r"tid=\[0, 0, 2\].*third thread"):
        launched(kernel)


@pytest.mark.parametrize(
    ("forced", "lto"),
    [("9.0a", True), *(pytest.param(*case, marks=real_gpu) for case in [("9.0a", False), ("8.0", True)])],
)
def test_nrt_allocations_balance_beside_linked_c(tmp_path, forced, lto):
    printed = run_python(
        f"""
        import numpy as np
        from numba import cuda
        from numba.cuda.memory_management import rtsys
        import numba_archtarget as nat

        nat.install()
        macros = cuda.declare_device("macros", "int32(int32)", link=cuda.CUSource({MACROS!r}))

        @cuda.jit(lto={lto})
        def kernel(out):
            scratch = np.empty(3, np.int32)
            scratch[1] = macros(cuda.threadIdx.x)
            out[cuda.threadIdx.x] = scratch[1]

        out = np.zeros(3, np.int32)
        kernel[1, 3](out)
        print(out.tolist(), *map(int, rtsys.get_allocation_stats()))
        """,
        tmp_path,
        gpu=True,
        NUMBA_CUDA_FORCE_CC=forced,
        NUMBA_CUDA_ENABLE_NRT="1",
        NUMBA_CUDA_NRT_STATS="1",
    )
    seen, counts = printed.split("] ")
    allocated, freed, records_made, records_freed = map(int, counts.split())
    assert seen + "]" == str(SEEN[forced])
    assert allocated == freed > 0
    assert records_made == records_freed == 3


def test_a_kernel_prints(tmp_path):
    script = """
        from numba import cuda
        import numba_archtarget as nat

        nat.install()
        cuda.jit(lambda pair: print("thread", cuda.threadIdx.x, pair, True))[1, 1]((1, 2.5))
        cuda.synchronize()
    """
    assert run_python(script, tmp_path, gpu=True) == "thread 0 (1, 2.500000) True\n"


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="the profiler needs the GPU to itself: pass -n0")
def test_nsight_compute_shows_the_kernels_name_and_its_python(tmp_path):
    script = """
        import numpy as np
        import numba_archtarget as nat

        @nat.jit(lineinfo=True)
        def triple(values):
            values[0] *= 3

        triple[1, 1](np.ones(1, np.float32))
    """
    ncu = ["ncu", "--clock-control=none", "--section=SourceCounters", "--page=source", "--print-source=cuda,sass"]
    printed = run_python(script, tmp_path, gpu=True, under=[*ncu, "--csv"])
    assert "triple(Array<float" in printed
    assert "values[0] *= 3" in printed
