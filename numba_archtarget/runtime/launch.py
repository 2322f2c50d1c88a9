"""`kernel[grid, block](...)`: the interface that jitted kernels and loaded bundles share."""

import functools
import inspect
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from cuda.core import Stream

from .._numba.dispatch.launching import LaunchConfiguration, dimensions
from ..errors import LaunchError
from . import arguments, fast_launch, keywords, launch_stub, shapes, streams
from .loading import Function
from .program import Program, launch_failure

_LAUNCHES_KEPT = 256
_BOUND_STREAMS_KEPT = 64


class Launcher:
    """A mixin that makes its class launchable. The class only has to say which program takes which arguments."""

    _constant_positions: frozenset[int] = frozenset()
    _watched_variables: tuple[str, ...] = ()  # when one changes, `_program_for` is asked again
    _warns_of_small_grids = False
    _orders_as_numba_cuda = False  # see `streams.Sources`
    __name__: str

    def _program_for(self, args: Sequence[Any], launch: Any) -> Program:
        raise NotImplementedError

    @functools.cached_property
    def _parameters(self) -> Sequence[inspect.Parameter]:
        """Their names and defaults, where those are known."""
        return keywords.parameters_of(self.py_func) if hasattr(self, "py_func") else ()

    @functools.cached_property
    def _arity(self) -> int:
        return len(self._parameters)

    @functools.cached_property
    def _arrange(self) -> keywords.Arrange:
        return keywords.arranger(self.__name__, self._parameters)

    @functools.cached_property
    def _fast_paths(self) -> list[fast_launch.FastPath]:
        return []

    @functools.cached_property
    def _launches(self) -> dict[tuple[Any, ...], "Launch"]:
        return {}

    def __getitem__(self, configuration: tuple[Any, ...]) -> "Launch":
        try:
            return self._launches[configuration]
        except (KeyError, TypeError):
            pass
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError(
                "must specify at least the griddim and blockdim, and at most also a stream and shared bytes"
            )
        return self._keep(configuration, self.configure(*configuration))

    def configure(
        self,
        griddim: Any,
        blockdim: Any,
        stream: Any = 0,
        sharedmem: int = 0,
        *,
        cluster: Any = None,
        dependent: bool = False,
        cooperative: bool = False,
    ) -> "Launch":
        """Return a `Launch` of this kernel. `kernel[griddim, blockdim, stream, sharedmem]` is the short form.

        Args:
            griddim: The number of blocks (CTAs) in the grid, as an integer or up to three. It counts blocks also when
                `cluster` groups them.
            blockdim: The number of threads in a block, as an integer or up to three.
            stream: A stream of any library, or its handle. With 0 or None, the launch uses the current stream of the
                first argument whose library has one, and otherwise the default stream.
            sharedmem: Dynamic shared memory in bytes, in addition to what the kernel's tiles take.
            cluster: The number of blocks in a thread block cluster, as an integer or up to three.
            dependent: Use programmatic dependent launch (PDL), which lets the kernel start before the one ahead of it
                in the stream has ended.
            cooperative: Run all blocks at once, so that the grid can synchronize.
        """
        key = griddim, blockdim, stream, sharedmem, cluster, dependent, cooperative
        try:
            return self._launches[key]
        except (KeyError, TypeError):
            pass
        cluster = None if cluster is None else dimensions(cluster, 1)[0]
        shape = shapes.Shape(*dimensions(griddim, blockdim), operator.index(sharedmem), cluster, dependent, cooperative)
        launch = Launch(self, shape, stream)
        if self._warns_of_small_grids:
            launch._warn_of_small_grid()
        return self._keep(key, launch)

    def _keep(self, key: tuple[Any, ...], launch: "Launch") -> "Launch":
        if len(self._launches) >= _LAUNCHES_KEPT:
            self._launches.clear()
        if not any(isinstance(part, list) for part in key):
            self._launches[key] = launch
        return launch

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Callable[..., None]:
        """Return a function that launches at least `ntasks` threads in one dimension, or nothing if `ntasks` is 0.

        A block has `tpb` threads, or as many as the kernel allows. `stream` and `sharedmem` are as in `configure`.
        """
        if ntasks < 0:
            raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")

        def launch(*args: Any, **named: Any) -> None:
            if ntasks:
                args = self._arrange(args, named)
                threads = tpb or Launch(self, shapes.Shape((1, 1, 1), (1, 1, 1)), stream)._most_threads(args)
                self[-(-ntasks // threads), threads, stream, sharedmem](*args)

        return launch

    def call(self, args: tuple[Any, ...], launch_config: "Launch") -> None:
        """Launch by the general path, which takes every kind of argument and compiles the kernel if it must."""
        with launch_config._launching(args):
            program, resolved = launch_config._prepare(args)
            for callback in launch_config.pre_launch_callbacks:
                callback(program, launch_config)
            function = program.bind()
            packed = program.run(function, launch_config._config_for(function), resolved)
        fast_launch.learn(self._fast_paths, program, function, args, resolved.sources, packed, self._watched_variables)

    def _typed(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments in a form that Numba can type."""
        return arguments.resolve(self._arrange(tuple(args), {}), streams.DEFAULT, self._constant_positions).args

    def _forget_launches(self) -> None:
        self._fast_paths.clear()


class Launch(LaunchConfiguration):
    """A kernel with its launch configuration, as `kernel[grid, block]` and `kernel.configure` return it.

    Call it as you would the kernel's function, with keywords and defaults. It can be kept and called again.

    Attributes:
        dispatcher: The kernel.
        griddim: The number of blocks along each of the grid's three axes.
        blockdim: The number of threads along each of a block's three axes.
        sharedmem: The dynamic shared memory that was asked for, in bytes.
        pre_launch_callbacks: Functions of `(kernel, launch)` that run before each launch, as in numba-cuda.
    """

    def __init__(self, launcher: Launcher, shape: shapes.Shape, stream: Any) -> None:
        super().__init__(launcher, shape.grid, shape.block, shape.shared_bytes)
        self._shape, self._stream, self._stream_object = shape, streams.stream_handle(stream), stream
        self._fast_paths, self._arity = launcher._fast_paths, launcher._arity
        self._configs: dict[Function, tuple[bytes, bytes]] = {}

    def __call__(self, /, *args: Any, **named: Any) -> None:
        """Queue the kernel on its stream. This waits only for host arrays, `debug=True` and `checks=True`."""
        if named or len(args) != self._arity:
            args = self.dispatcher._arrange(args, named)
        if not self.pre_launch_callbacks:
            for fast_path in self._fast_paths:
                if fast_path(self, args):
                    return
        self.dispatcher.call(args, self)

    def bind(self, /, *args: Any, **named: Any) -> Callable[[], None]:
        """Pack these arguments once, and return a function without arguments that launches with them.

        The function keeps the arguments alive. A host array cannot be bound, and raises `LaunchError`.
        """
        args = self.dispatcher._arrange(args, named)
        program, (resolved, route, sources, _) = self._prepare(args)
        function = program.bind()
        config = self._config_for(function)
        if any(map(arguments.is_on_host, resolved)):
            raise LaunchError(
                f"A host array is copied at every launch of {program.compiled.name}, so it cannot be bound. "
                "Move it to the GPU first."
            )
        general, packed = functools.partial(self, *args), program.pack(resolved, route.stream, function.device.index)
        if program.compiled._reports or packed.afterwards:
            return general
        send, context = launch_stub.sender(function, packed.offsets), function.context

        @functools.lru_cache(maxsize=_BOUND_STREAMS_KEPT)
        def data_for(stream: int, keep_alive: object = resolved) -> bytes:
            return launch_stub.HEAD.pack(config[0], stream, config[1], context) + packed.data

        def launch_on(current_stream: Callable[[], int]) -> None:
            status = launch_stub.ELSEWHERE if function.context != context else send(data_for(current_stream()))
            if status == launch_stub.ELSEWHERE:
                general()
            elif status:
                raise launch_failure(function, status)

        def launch_in_order() -> None:
            route = sources.route(self._stream)
            for each in packed.foreign:
                each._hand_over(route.stream)
            with route:
                launch_on(route.stream.__index__)

        if packed.foreign or (not sources.is_single if self._stream is None else sources.binds_named_stream):
            return launch_in_order
        follows_library = self._stream is None and sources.libraries
        return functools.partial(launch_on, sources.libraries[0] if follows_library else route.stream.__index__)

    def occupancy(self, /, *args: Any, **named: Any) -> shapes.Occupancy:
        """Return how many blocks and clusters of this launch the GPU holds at once, whatever the size of the grid.

        The arguments select the compiled kernel. Nothing is launched.
        """
        return shapes.occupancy(self._shape, self._prepare(self.dispatcher._arrange(args, named))[0].bind())

    @property
    def stream(self) -> Stream:
        """The stream that was named, or else the default one, as numba-cuda's configurations show it."""
        if isinstance(self._stream_object, Stream):
            return self._stream_object
        return Stream.from_handle(self._stream or 0)

    def _prepare(self, args: tuple[Any, ...]) -> tuple[Program, arguments.Resolved]:
        launcher = self.dispatcher
        resolved = arguments.resolve(args, self._stream, launcher._constant_positions, launcher._orders_as_numba_cuda)
        with self._launching(args):
            return launcher._program_for(resolved.args, self), resolved

    def _resolve(self, args: tuple[Any, ...]) -> tuple[Program, tuple[Any, ...], int]:
        """Compile for these arguments, and give the program, what it is passed, and its stream."""
        program, resolved = self._prepare(self.dispatcher._arrange(args, {}))
        return program, resolved.args, resolved.route.stream

    def _most_threads(self, args: tuple[Any, ...]) -> int:
        program = self._prepare(args)[0]
        return program.compiled.needs.threads or program.max_threads_per_block

    def _config_for(self, function: Function) -> tuple[bytes, bytes]:
        if function not in self._configs:
            live = {other: config for other, config in list(self._configs.items()) if other.context is not None}
            self._configs = {**live, function: shapes.config_for(self._shape, function)}
        return self._configs[function]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.pre_launch_callbacks:
            raise pickle.PicklingError("Cannot pickle configured launches with pre-launch callbacks")
        return Launch, (self.dispatcher, self._shape, self._stream)
