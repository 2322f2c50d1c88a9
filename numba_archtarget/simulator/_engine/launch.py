"""One grid, run a wave of clusters at a time so that memory does not grow with it."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...errors import SimulationError
from .._memory.history import History
from .._memory.memory import DeviceMemory, Memory
from .._memory.ordering import WARP
from .._memory.shadow import Shadow
from .._memory.stamps import MAX_THREADS
from . import reports
from .models import MAX_BLOCK_THREADS, TENSOR_COLUMNS, TENSOR_LANES, GpuModel
from .program import Kernel
from .spaces import Region, SharedLayout
from .wave import Wave

Dimensions = tuple[int, int, int]
__all__ = ["Launch", "Region", "Settings", "Shape"]

# A wave is as wide as pays in NumPy, but small enough for its registers and its shared memory.
_WAVE_THREADS, _WAVE_VALUES, _WAVE_SHARED_BYTES = 16384, 1 << 25, 8 << 20
_MAX_CLUSTER_BLOCKS = 16
_GRID_WORKSPACE_BYTES = 8
_IDLE_ROUNDS = 64  # in which no thread signals another, before the launch is examined for a deadlock


class Settings(NamedTuple):
    seed: int
    checks: bool
    max_instructions: int


class Shape(NamedTuple):
    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0
    cluster: Dimensions | None = None
    cooperative: bool = False


class Launch:
    def __init__(
        self,
        model: GpuModel,
        memory: DeviceMemory,
        settings: Settings,
        kernel: Kernel,
        shape: Shape,
        regions: Iterable[Region],
        number: int,
    ) -> None:
        self.model, self.memory, self.settings, self.kernel, self.number = model, memory, settings, kernel, number
        required = _padded(kernel.directives.get("reqnctapercluster"))
        self.grid, self.block, self.cluster = shape.grid, shape.block, shape.cluster or required or (1, 1, 1)
        self.has_clusters, self._cooperative = bool(shape.cluster or required), shape.cooperative
        self.threads, self.cluster_blocks = math.prod(self.block), math.prod(self.cluster)
        self.block_threads = -(-self.threads // WARP) * WARP  # a block is numbered as whole warps
        if faults := list(self._faults(shape, required)):
            raise SimulationError(f"Cannot launch {kernel.name}: {'; '.join(faults)}.")
        self.clusters = tuple(length // part for length, part in zip(self.grid, self.cluster, strict=True))
        self.thread_indices = np.array(np.unravel_index(np.arange(self.threads), self.block, order="F"))
        self.shared = SharedLayout(kernel, shape.shared_bytes, regions)
        self.history = History(self.block_threads * self.cluster_blocks)
        self.shadows: dict[Memory, Shadow] = {}
        self.random = random.Random(settings.seed)
        self.progress = 0  # it rises with whatever may let a waiting thread go on
        self.parameters = self.grid_workspace = 0
        self._started, self._count, self._ticks = 0, math.prod(self.clusters), 0
        resident = model.resident_blocks(self.threads, kernel.static_bytes + shape.shared_bytes) * model.sm_count
        self._resident = max(1, resident // self.cluster_blocks)  # a GPU with a lowered `sm_count` may hold less
        self._waves: list[Wave] = []
        if shape.cooperative and self._count > self._resident:
            raise SimulationError(
                f"Cannot launch {kernel.name}: the GPU holds {resident} blocks of a cooperative grid."
            )

    def run(self, parameters: Sequence[bytes]) -> None:
        with contextlib.ExitStack() as memories:
            self.parameters = self._hold(memories, self._packed(parameters), "the kernel's parameters", readonly=True)
            if self._cooperative:
                self.grid_workspace = self._hold(memories, bytes(_GRID_WORKSPACE_BYTES), "the grid's barrier")
            self._schedule()

    def tick(self) -> int:
        """A time that rises with the instructions run, for the clock registers."""
        self._ticks += 1
        return self._ticks + sum(wave.instructions for wave in self._waves)

    def cancel_cluster(self) -> Dimensions | None:
        """Take a cluster that has not started out of the grid, and give the index of its first block."""
        if self._started == self._count:
            return None
        self._started += 1
        x, y, z = self.block_indices((self._started - 1) * self.cluster_blocks, 1)[:, 0].tolist()
        return x, y, z

    def block_indices(self, first: int, count: int) -> np.ndarray:
        """By axis, `blockIdx` of some blocks. Blocks are numbered cluster by cluster."""
        clusters, ranks = np.divmod(np.arange(first, first + count), self.cluster_blocks)
        corners = np.array(np.unravel_index(clusters, self.clusters, order="F")) * np.array(self.cluster)[:, None]
        return corners + np.array(np.unravel_index(ranks, self.cluster, order="F"))

    def _schedule(self) -> None:
        waves, idle, state = self._waves, 0, None
        while waves or self._started < self._count:
            room = min(self._resident - sum(wave.cluster_count for wave in waves), self._count - self._started)
            if room > 0 and (idle or not waves):  # those that run may be waiting for blocks that have not started
                waves.append(Wave(self, self._started, min(room, self._wave_clusters())))
                self._started += waves[-1].cluster_count
            before = self.progress
            for wave in waves:
                wave.advance()
            for wave in [wave for wave in waves if wave.has_ended]:
                self._ticks += wave.instructions
                waves.remove(wave)
                wave.close()
            idle = 0 if self.progress != before else idle + 1
            if idle >= _IDLE_ROUNDS and room <= 0:
                # A loop that polls may yet end by itself, unless a round of it changes nothing at all.
                is_sampled = 1 in (idle.bit_count(), (idle - 1).bit_count())
                earlier, state = state, [wave.checksum() for wave in waves] if is_sampled else None
                if not any(wave.is_polling for wave in waves) or (state and state == earlier):
                    raise reports.deadlock(waves)
            if idle:
                for wave in waves:
                    wave.time_out()

    def _wave_clusters(self) -> int:
        clusters = self._widest_wave
        if self._cancels_clusters:  # as on a busy GPU, so that a small grid has some to cancel
            clusters = min(clusters, self.random.randint(1, max(self._count // 2, 1)))
        return max(clusters, 1)

    @cached_property
    def _cancels_clusters(self) -> bool:
        return self._has("clusterlaunchcontrol.try_cancel")

    @cached_property
    def _widest_wave(self) -> int:
        """In clusters."""
        values = sum(len(function.mentions) for function in self.kernel.functions)
        threads = min(_WAVE_THREADS, _WAVE_VALUES // (values + 1))
        nbytes = self.shared.nbytes + self._has("tcgen05.alloc") * TENSOR_LANES * TENSOR_COLUMNS * 4
        return min(threads // self.block_threads, _WAVE_SHARED_BYTES // nbytes) // self.cluster_blocks

    def _has(self, blackwell_opcode: str) -> bool:
        return self.model.capability >= (10, 0) and any(
            statement.opcode.startswith(blackwell_opcode)
            for function in self.kernel.functions
            for statement in function.body.statements
        )

    def _hold(self, memories: contextlib.ExitStack, data: bytes, name: str, **options: Any) -> int:
        memory = self.memory.allocate(len(data), name, written=True, **options)
        memories.callback(self.memory.free, memory.address)
        memory.data[: len(data)] = np.frombuffer(data, np.uint8)
        return memory.address

    def _packed(self, values: Sequence[bytes]) -> bytes:
        kernel, data = self.kernel, bytearray(self.kernel.parameter_bytes)
        if len(values) != len(kernel.parameters):
            raise SimulationError(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(values)}.")
        for position, ((parameter, offset), value) in enumerate(zip(kernel.parameters.items(), values, strict=True), 1):
            if len(value) != parameter.nbytes:
                raise SimulationError(
                    f"Argument {position} of {kernel.name} has {len(value)} B, but it takes {parameter.nbytes}."
                )
            data[offset : offset + len(value)] = value
        return bytes(data)

    def _faults(self, shape: Shape, required_cluster: Dimensions | None) -> Iterator[str]:
        directives, model = self.kernel.directives, self.model
        if min(*self.grid, *self.block, *self.cluster) < 1:
            yield "a grid, a block and a cluster have at least 1 along each axis"
            return
        if self.threads > (most := min(math.prod(directives.get("maxntid", [MAX_BLOCK_THREADS])), MAX_BLOCK_THREADS)):
            yield f"a block has {self.threads} threads, but at most {most} are allowed"
        if (block := _padded(directives.get("reqntid"))) not in (None, self.block):
            yield f"it needs blocks of {block}, not {self.block}"
        if required_cluster not in (None, self.cluster):
            yield f"it needs clusters of {required_cluster}, not {self.cluster}"
        if self.cluster_blocks > (most := _MAX_CLUSTER_BLOCKS if model.capability >= (9, 0) else 1):
            yield f"a cluster has {self.cluster_blocks} blocks, but the {model.name} allows {most}"
        if any(length % part for length, part in zip(self.grid, self.cluster, strict=True)):
            yield f"the grid {self.grid} counts blocks, and is not a multiple of the cluster {self.cluster}"
        if not 0 <= shape.shared_bytes <= (room := model.max_shared_bytes - self.kernel.static_bytes):
            yield f"it asks for {shape.shared_bytes} B of dynamic shared memory, and the {model.name} has {room} B left"
        if math.prod(self.grid) * self.block_threads > MAX_THREADS:
            yield f"the simulator runs at most {MAX_THREADS:,} threads in a grid"


def _padded(lengths: tuple[int, ...] | None) -> Dimensions | None:
    if lengths is None:
        return None
    x, y, z, *_ = (*lengths, 1, 1)
    return x, y, z
