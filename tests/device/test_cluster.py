"""Clusters, fences and dependent launch."""

import numpy as np
import pytest
from language_support import DIALECTS, INTS, refused_line
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import cluster, fence, griddepcontrol, mbarrier, memory, tiles, tma

peek = nat.asm("ld.shared::cluster.s32 %0, [%1];", "int32(uint32)")


@nat.jit(cluster=(2, 2))
def identify(out):
    row = out[cuda.blockIdx.y, cuda.blockIdx.x]
    values = (cluster.rank(), cluster.size(), *cluster.block(), *cluster.shape(), *cluster.index(), *cluster.count())
    for i in range(len(values)):
        row[i] = values[i]


@nat.jit(cluster=4)
def exchange(out):
    mine = cuda.shared.array(33, np.int32)
    rank, thread = cluster.rank(), cuda.threadIdx.x
    mine[thread], mine[32] = 100 * rank + thread, 0
    cluster.sync()
    out[rank, 0, thread] = cluster.map(mine, (rank + 1) % 4)[thread]
    out[rank, 1, thread] = peek(cluster.map(memory.shared_address(mine, thread), 3))
    cuda.atomic.add(cluster.map(mine, 0), 32, 1)
    cluster.arrive()
    cluster.wait()
    out[rank, 2, thread] = mine[32]
    cluster.arrive(relaxed=True)
    cluster.wait()


@nat.jit(cluster=2)
def send(out):
    inbox = tiles.allocate((32, 4), np.int32)
    arrived = mbarrier.allocate(cluster=True)
    rank, thread = cluster.rank(), cuda.threadIdx.x
    if thread == 0:
        mbarrier.arrive_expect_tx(arrived, inbox.nbytes)
    cluster.store_async(inbox, (thread, 0), (rank, thread, 7, 8), arrived.address, 1 - rank)
    mbarrier.wait(arrived, 0)
    memory.store(out, (rank, thread, 0), memory.load(inbox, (thread, 0)))
    cluster.sync()


@nat.jit
def publish(out):
    staged = tiles.allocate(32, np.int32)
    staged[cuda.threadIdx.x] = cuda.threadIdx.x + 1
    fence.proxy_async()
    fence.acq_rel("block")
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        tma.store_bulk(out, staged)
        tma.commit()
        tma.wait()


@nat.jit
def increment_late(out):
    griddepcontrol.launch_dependents()
    griddepcontrol.wait()
    before = out[0]
    cuda.nanosleep(100_000)
    out[0] = before + 1


CUBE = types.int32[:, :, ::1]


@pytest.mark.parametrize("target", DIALECTS)
@pytest.mark.parametrize(
    ("kernel", "argtype", "instructions"),
    [
        (identify, CUBE, ["SR_CgaCtaId"]),
        (exchange, CUBE, ["UCGABAR_ARV", "UCGABAR_WAIT", "PRMT"]),
        (send, CUBE, ["STAS.128"]),
        (publish, INTS, ["FENCE.VIEW.ASYNC", "MEMBAR.ALL.CTA"]),
        (increment_late, INTS, ["PREEXIT", "ACQBULK"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_instructions_are_in_the_sass(kernel, argtype, instructions, target):
    sass = nat.compile(kernel, (argtype,), target).sass
    assert [name for name in instructions if name not in sass] == []


def test_every_fence_assembles():
    def kernel():
        fence.proxy_async("cluster"), fence.proxy_async("global"), fence.proxy_async("all")
        fence.acq_rel("cluster"), fence.acq_rel(), fence.acq_rel("system")

    assert "MEMBAR.ALL.SYS" in nat.compile(kernel, (), "sm_90").sass


@pytest.mark.gpu(target="sm_90")
def test_blocks_know_their_cluster():
    out = np.zeros((4, 6, 14), np.int32)
    identify[(6, 4), 1](out)
    for y, x in np.ndindex(4, 6):
        assert out[y, x].tolist() == [y % 2 * 2 + x % 2, 4, x % 2, y % 2, 0, 2, 2, 1, x // 2, y // 2, 0, 3, 2, 1]


@pytest.mark.gpu(target="sm_90")
def test_blocks_read_and_update_each_others_shared_memory():
    out, thread = np.zeros((4, 3, 32), np.int32), np.arange(32)
    exchange[4, 32](out)
    for rank in range(4):
        np.testing.assert_array_equal(out[rank, :2], [100 * ((rank + 1) % 4) + thread, 300 + thread])
    assert out[:, 2, 0].tolist() == [128, 0, 0, 0]


@pytest.mark.gpu(target="sm_90")
def test_asynchronous_stores_complete_the_other_blocks_barrier():
    out = np.zeros((2, 32, 4), np.int32)
    send[2, 32](out)
    assert out.tolist() == [[[1 - rank, thread, 7, 8] for thread in range(32)] for rank in range(2)]


@pytest.mark.gpu(target="sm_90")
def test_the_copy_engine_sees_fenced_writes():
    out = np.zeros(32, np.int32)
    publish[1, 32](out)
    np.testing.assert_array_equal(out, np.arange(1, 33))


@pytest.mark.gpu(target="sm_90")
def test_dependent_kernels_see_what_the_one_ahead_wrote():
    out, stream = cuda.to_device(np.zeros(1, np.int32)), cuda.stream()
    for _ in range(20):
        increment_late.configure(1, 1, stream, dependent=True)(out)
    stream.synchronize()
    assert out.copy_to_host()[0] == 20


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("cluster.map(a, 16)", "at most 16 blocks"),
        ("cluster.map(a[0], 0)", "takes a tile, a shared array"),
        ("cluster.store_async(a, 0, (1, 2, 3), uint32(0), 0)", "not 3 of int32"),
        ("cluster.store_async(a, 0, 1, a, 0)", "barrier's uint32 address"),
        ("cluster.arrive(1)", "True or False"),
        ("fence.proxy_async('local')", "one of 'shared'"),
    ],
)
def test_wrong_arguments_are_refused(statement, words):
    assert words in refused_line(statement, INTS)
