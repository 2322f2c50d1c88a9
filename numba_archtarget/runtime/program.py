"""A compiled kernel that can run: it loads itself into each context, and launches with any arguments."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .._model.compiled_kernel import CompiledKernel
from .._model.listings import SourceMap
from .._numba.dispatch.launching import dimensions
from ..errors import LaunchError
from . import arguments, driver, images, kernel_errors, map_stores, nrt, ordering, shapes, streams, timeline
from .gpu import current_device
from .images import Image
from .loading import Callback, Function, unload_abandoned
from .packing import ArgumentError, Packing

_loading = threading.RLock()  # a setup callback may launch a kernel of its own


class Program:
    """A `CompiledKernel`, and what loading it takes. Methods that numba-cuda's kernels have keep their names.

    `finish` JIT-compiles for a device on which the kernel's cubin does not run. `memsys` makes NRT's memory system.
    `setup` and `teardown` are the callbacks of linked code. `argtypes` is needed only with `extensions`.
    """

    def __init__(
        self,
        compiled: CompiledKernel,
        *,
        finish: Callable[[tuple[int, int]], Image] | None = None,
        setup: Sequence[Callback] = (),
        teardown: Sequence[Callback] = (),
        memsys: Callable[[], Image] | None = None,
        argtypes: Sequence[Any] = (),
        extensions: Sequence[Any] = (),
        launch_config_sensitive: bool = False,
    ) -> None:
        self.compiled, self.extensions, self.launch_config_sensitive = compiled, extensions, launch_config_sensitive
        self._finish, self._memsys, self._argtypes = finish, memsys, argtypes
        self._setup, self._teardown = setup, teardown
        self._functions: dict[int, Function] = {}
        self._cubins: dict[tuple[int, int], bytes] = {}

    def bind(self) -> Function:
        """The kernel in the current context, loaded if need be."""
        try:
            context = driver.current_context()
        except driver.DriverError:
            kernel_errors.raise_earlier_failure(self.compiled.name)
            raise
        function = self._functions.get(context)
        if function is None or function.context is None:
            with _loading, ordering.outside_capture():
                self._functions = {key: each for key, each in self._functions.items() if each.context is not None}
                function = self._functions[context] = self._functions.get(context) or self._load()
        return function

    def _load(self) -> Function:
        needs = self.compiled.needs
        function = Function(self.compiled, self._cubin(), self._teardown)
        if function.simulation:
            function.code.find_lines_in(self._source_map)
        for callback in self._setup:
            callback(function.code)
        if needs.nrt:
            nrt.attach(function.code, self._memsys)
        if needs.checks:
            kernel_errors.connect(function)
        return function

    def _source_map(self) -> SourceMap:
        """Where the simulator's reports find source lines. Only a kernel that has its Python function can tell."""
        return SourceMap()

    def _cubin(self) -> bytes:
        compiled, device = self.compiled, current_device()
        if compiled.target.runs_on(device.capability):
            return compiled.cubin
        if not compiled.target.reaches(device.capability):
            major, minor = device.capability
            raise LaunchError(
                f"{compiled.name} is compiled for {compiled.target}, which does not run on this device "
                f"({device.name}, sm_{major}{minor}, compute capability {major}.{minor}). "
                "Name a target that does, or name none."
            )
        if device.capability not in self._cubins:
            image = self._finish(device.capability) if self._finish else compiled.modules
            self._cubins[device.capability] = images.cubin_of(image, compiled.needs.max_registers)
        return self._cubins[device.capability]

    def pack(self, args: Sequence[Any], stream: int, device: int) -> Packing:
        """Lay out arguments that `arguments.resolve` has prepared, for a launch on this stream and GPU."""
        name, parameters = self.compiled.name, self.compiled.parameters
        if len(args) != len(parameters):
            raise ArgumentError(f"{name} takes {len(parameters)} arguments, but {len(args)} were given.")
        packing = Packing(stream, device, self.extensions)
        maps: dict[int, tuple[int, Any]] = {}
        for position, value in enumerate(args):
            try:
                if self.extensions:
                    packing.add_extended(self._argtypes[position], value)
                else:
                    packing.add(parameters[position], value)
            except TypeError as error:
                raise ArgumentError(f"Argument {position + 1} of {name}: {error}.") from error
            if len(packing.maps) > len(maps):
                maps = {at: (position + 1, each) for at, each in packing.maps.items()} | maps
        if maps:
            packing.never_stored = map_stores.check(self.compiled, maps)
        return packing

    def run(self, function: Function, config: tuple[bytes, bytes], resolved: arguments.Resolved) -> Packing:
        """Launch with these arguments, in order with the streams that they belong to."""
        stream = resolved.route.stream
        unload_abandoned(stream)
        with resolved.route:
            packing = self.pack(resolved.args, stream, function.device.index)
            for each in packing.foreign:
                if each not in resolved.exported:
                    each._hand_over(stream)
            self._send(function, config, packing, stream)
        return packing

    def _send(self, function: Function, config: tuple[bytes, bytes], packing: Packing, stream: int) -> None:
        data = ctypes.create_string_buffer(bytes(packing.data))
        start = ctypes.addressof(data)
        pointers = (ctypes.c_void_p * len(packing.offsets))(*[start + offset for offset in packing.offsets])
        configuration, kernel = shapes.CONFIG.pack(config[0], stream, config[1]), ctypes.c_void_p(int(function.handle))
        kernel_errors.before_launch(function, stream)
        timeline.before_launch(function, stream)
        if status := driver.entry_point("cuLaunchKernelEx")(configuration, kernel, pointers, None):
            raise launch_failure(function, status)
        kernel_errors.after_launch(function, stream)
        for step in packing.afterwards:
            step()
        timeline.after_launch(function, stream)

    def launch(self, args: Sequence[Any], griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0) -> None:
        """Launch this compiled kernel. The arguments must already have the types of its signature."""
        function = self.bind()
        config = shapes.config_for(shapes.Shape(*dimensions(griddim, blockdim), sharedmem), function)
        parameters = self.compiled.parameters
        constants = frozenset(position for position, each in enumerate(parameters) if each.kind == "constant")
        self.run(
            function, config, arguments.resolve(args, streams.stream_handle(stream), constants, as_numba_cuda=True)
        )

    @property
    def cooperative(self) -> bool:
        """Whether the kernel synchronizes its grid, and so needs a cooperative launch."""
        return self.compiled.needs.cooperative

    @property
    def regs_per_thread(self) -> int:
        """The registers that each thread uses on the current GPU."""
        return self.bind().attribute("NUM_REGS")

    @property
    def const_mem_size(self) -> int:
        """The constant memory that the kernel uses, in bytes."""
        return self.bind().attribute("CONST_SIZE_BYTES")

    @property
    def shared_mem_per_block(self) -> int:
        """The shared memory that a block's static arrays and tiles take, in bytes."""
        return self.bind().attribute("SHARED_SIZE_BYTES") + self.compiled.needs.tile_bytes

    @property
    def local_mem_per_thread(self) -> int:
        """The local memory that each thread uses, in bytes."""
        return self.bind().attribute("LOCAL_SIZE_BYTES")

    @property
    def max_threads_per_block(self) -> int:
        """The largest block that the kernel's registers and launch bounds allow on the current GPU."""
        return self.bind().max_threads

    def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
        """The most blocks of this size that the GPU holds at once."""
        function, threads = self.bind(), math.prod(dimensions(1, blockdim)[1])
        return function.blocks_per_sm(threads, dynsmemsize + self.compiled.needs.tile_bytes) * function.device.sm_count


def launch_failure(function: Function, status: int) -> LaunchError:
    kernel_errors.raise_earlier_failure(function.compiled.name)
    return driver.DriverError(f"The launch of {function.compiled.name} failed with {driver.explain(status)}.")
