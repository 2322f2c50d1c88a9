import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from tile_support import assert_in_sass, assert_refused, launch

import numba_archtarget as nat
from numba_archtarget.device import cluster, fence, mbarrier, tiles, tma, warpgroup

INTEGERS = types.int32[::1]
hopper = pytest.mark.gpu(target="sm_90a")


def passing_round(out):
    values, barrier, me = tiles.allocate((2, 128), types.int32), mbarrier.allocate(128), cuda.threadIdx.x
    value = me
    for phase in range(5):
        values[phase % 2, me] = value
        mbarrier.arrive(barrier)
        mbarrier.wait(barrier, phase)
        value = values[phase % 2, (me + 33) % 128]
    out[me] = value


@pytest.mark.parametrize("target, found", [("sm_80", "ATOMS.ARRIVE"), ("sm_90", "SYNCS.PHASECHK.TRANS64.TRYWAIT")])
def test_barriers_assemble_from_sm_80(target, found):
    assert_in_sass(passing_round, (INTEGERS,), found, target=target)


@hopper
def test_phases_order_the_threads():
    np.testing.assert_array_equal(launch(passing_round, np.zeros(128, np.int32))[0], (np.arange(128) + 5 * 33) % 128)


def counting(source, seen):
    tile, barrier = tiles.allocate(4, types.int32), mbarrier.allocate(3)
    if warpgroup.elect():
        mbarrier.arrive(barrier, 2)
        seen[0] = mbarrier.test_wait(barrier, 0)
        mbarrier.expect_tx(barrier, 16)
        mbarrier.arrive(barrier)
        seen[1] = mbarrier.try_wait(barrier, 0)
        tma.load_bulk(tile, source, barrier)
        mbarrier.wait(barrier, 0)
        seen[2], seen[3], seen[4] = tile[3], mbarrier.test_wait(barrier, 0), mbarrier.test_wait(barrier, 1)
        mbarrier.inval(barrier)
        mbarrier.init(barrier, 1)
        mbarrier.arrive(barrier)
        seen[5] = mbarrier.try_wait(barrier, 0)


def test_counts_and_bytes_assemble():
    found = "SYNCS.EXCH.64", "SYNCS.ARRIVE.TRANS64", "SYNCS.PHASECHK.TRANS64 ", "SYNCS.CCTL.IV", "UBLKCP.S.G"
    assert_in_sass(counting, (INTEGERS, INTEGERS), *found, target="sm_90")


@hopper
def test_a_phase_needs_all_arrivals_and_all_bytes():
    seen = launch(counting, np.arange(4, dtype=np.int32) + 10, np.full(6, -1, np.int32))[1]
    np.testing.assert_array_equal(seen, [0, 0, 13, 1, 0, 1])


def remote(out):
    inbox, barrier, rank = tiles.allocate(1, types.int32), mbarrier.allocate(2, cluster=True), cluster.rank()
    if warpgroup.elect():
        mbarrier.arrive_expect_tx(barrier, 4, rank=1 - rank)
        cluster.store_async(inbox, 0, rank + 5, barrier.address, 1 - rank)
        fence.acq_rel("cluster")
        mbarrier.arrive(barrier, rank=1 - rank)
        mbarrier.wait(barrier, 0, cluster=True)
        out[rank] = inbox[0]
    cluster.sync()


def test_remote_arrivals_assemble():
    assert_in_sass(remote, (INTEGERS,), "SYNCS.ARRIVE.TRANS64.RED", "UCGABAR_WAIT", cluster=2)


@hopper
def test_blocks_signal_each_other():
    out = cuda.to_device(np.zeros(2, np.int32))
    nat.jit(target="sm_90a", cluster=2)(remote)[2, 128](out)
    np.testing.assert_array_equal(out.copy_to_host(), [6, 5])


@pytest.mark.parametrize(
    "words, kernel",
    [
        ("1 to 1048575 arrivals, not 0", lambda: mbarrier.arrive(mbarrier.allocate(0))),
        ("bytes, not 1048576", lambda: mbarrier.expect_tx(mbarrier.allocate(), 1 << 20)),
        ("out of range for 2 barriers", lambda: mbarrier.arrive(mbarrier.allocate(count=2)[2])),
        ("as the barrier", lambda: mbarrier.wait(mbarrier.allocate(count=2), 0)),
        ("takes integers", lambda: mbarrier.wait(mbarrier.allocate(), 0.5)),
    ],
)
def test_wrong_barriers_are_refused_at_the_users_line(words, kernel):
    assert_refused(words, kernel)
