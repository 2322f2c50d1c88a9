"""The `jit` decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack, overload

from numba import cuda

from .._build import target_selection
from .._build.keywords import KernelOptions
from .._numba import CUDASIM
from ..target import Spelling

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

__all__ = ["jit"]

_CUDA_JIT_SIGNATURE = inspect.signature(cuda.jit)
_CUDA_JIT_OPTIONS = [name for name in _CUDA_JIT_SIGNATURE.parameters if name not in ("func_or_sig", "kws")]


@overload
def jit(
    func_or_sig: Callable[..., Any], *positional: Any, target: Spelling | None = None, **options: Unpack[KernelOptions]
) -> "Dispatcher": ...


@overload
def jit(
    func_or_sig: object = None, *positional: Any, target: Spelling | None = None, **options: Unpack[KernelOptions]
) -> Callable[[Callable[..., Any]], "Dispatcher"]: ...


def jit(
    func_or_sig: Any = None, *positional: Any, target: Spelling | None = None, **options: Unpack[KernelOptions]
) -> Any:
    """Compile a Python function as a CUDA kernel or device function, as `cuda.jit` does, for a target of your choice.

    Use it as `@nat.jit`, `@nat.jit(target="sm_90a")` or `@nat.jit(signature, ...)`. It gives a `Dispatcher`, which is
    launched as `kernel[grid, block](...)`. Without a signature, the kernel is compiled at its first launch.

    Args:
        func_or_sig: The function, a signature, or a list of signatures to compile at once.
        *positional: The positional options of `cuda.jit`, in its order.
        target: The target to compile for, in any spelling that `Target.parse` takes. Without it, `NUMBA_CUDA_FORCE_CC`
            or the current device decides. "portable" takes the least specific target that runs on the device and has
            every instruction that the kernel uses.
        **options: The options below, and every other option of `cuda.jit`.

    Keyword Args:
        threads: The number of threads in a block. Launches must match it, and the compiler budgets registers by it.
        cluster: The shape of a thread block cluster, in blocks.
        checks: Whether to report endless waits, misaligned tiles and stages out of range instead of hanging the GPU.
        default_bits: With 32, literals take the type of what they meet, and operators on 32-bit numbers give 32 bits.
            With 64, the function computes as in numba-cuda, which it does by default, and float64 gets no advisory.
        profile: Whether each launch prints where its time went and writes a timeline, or the path of that timeline.
        link: The files or in-memory code to link, such as CUDA C++, PTX or LTO-IR.
        lto: Whether to use link-time optimisation. It is on by default, except with `debug`.
        cache: Whether to keep the compiled kernel in the disk cache.
        debug: Whether to include debug information and report exceptions that the kernel raises.
        lineinfo: Whether to record source lines for profilers.
        opt: Whether to optimise the code.
        fastmath: Whether to allow faster, less exact floating-point arithmetic.
        max_registers: The most registers that a thread may use. As in CUDA C++, `threads` and `launch_bounds` override
            it, so limit such a kernel with `launch_bounds=(threads, blocks)`.
        launch_bounds: The most threads per block, optionally followed by the fewest blocks per SM and the most blocks
            per cluster.
        shared_memory_carveout: The preferred share of L1 for shared memory: a percentage, "default", "MaxL1" or
            "MaxShared".
        device: Whether this is a device function rather than a kernel.
    """
    given: dict[str, Any] = {**dict(zip(_CUDA_JIT_OPTIONS, positional, strict=False)), **options}
    if target is not None:
        given["target"] = target_selection.parse(target)
    if CUDASIM:  # CUDASIM compiles nothing, and refuses options that it does not know
        return cuda.jit(func_or_sig, **{name: given[name] for name in given.keys() & _CUDA_JIT_OPTIONS})
    made = _cuda_jit()(func_or_sig, **given)
    # With no function yet, numba-cuda has checked the options, but its own way of waiting for one loses `lto`.
    return functools.partial(jit, **given) if func_or_sig is None else made


@functools.cache
def _cuda_jit() -> Callable:
    from .._numba.dispatch.patching import jit_for  # CUDASIM has no dispatcher to build on
    from .dispatcher import Dispatcher

    return jit_for(Dispatcher)
