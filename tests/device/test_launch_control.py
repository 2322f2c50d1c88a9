import pytest
from numba.cuda import types
from ptx_trace import assert_refused, assert_same

import numba_archtarget as nat
from numba_archtarget.device import launch_control, mbarrier, tiles

OUT = types.CPointer(types.int32)


def asking(multicast):
    def kernel(out):
        answer = tiles.like(launch_control.response())
        launch_control.try_cancel(answer, mbarrier.allocate(sync=False), multicast=multicast)
        found, x, y, z = launch_control.query(answer)
        if found:
            out[0], out[2], out[4] = x, y, z

    return kernel


@pytest.mark.parametrize(("multicast", "target"), [(False, "sm_100"), (True, "sm_120a")])
def test_asking_and_reading_the_answer(multicast, target):
    source = f"""
    extern "C" __global__ void kernel(u32* out) {{
        clusterlaunchcontrol_try_cancel{"_multicast" * multicast}(at(0), at<u64>(16));
        uint4 answer;
        u32 first[4];
        asm volatile("{{ .reg .b128 whole; ld.shared.b128 whole, [%2]; mov.b128 {{%0, %1}}, whole; }}"
                     : "=l"(((u64*)&answer)[0]), "=l"(((u64*)&answer)[1]) : "r"(shared(0)));
        bool found = clusterlaunchcontrol_query_cancel_is_canceled(answer);
        if (found) clusterlaunchcontrol_query_cancel_get_first_ctaid(first, answer);
        fence_proxy_async(space_shared);
        if (found) {{
            out[0] = first[0] + get_sreg_cluster_ctaid_x();
            out[2] = first[1] + get_sreg_cluster_ctaid_y();
            out[4] = first[2] + get_sreg_cluster_ctaid_z();
        }}
    }}
    """
    compiled = nat.compile(asking(multicast), (OUT,), target=target)
    assert_same(compiled, source, "clusterlaunchcontrol proxy st", "UGETNEXTWORKID")


def test_wrong_targets_and_tiles_are_refused():
    assert_refused("needs sm_100 or later", asking(False), OUT, target="sm_90a", error=nat.TargetError)
    assert_refused("needs sm_100f or a later", asking(True), OUT, target="sm_100", error=nat.TargetError)
    assert_refused(r"like launch_control.response\(\)", lambda: launch_control.query(tiles.allocate(8, types.uint8)))
