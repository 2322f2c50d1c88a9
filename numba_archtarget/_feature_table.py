"""The one table of which target has which instruction. It spells targets as text, so that `target` can import it."""

import difflib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .errors import TargetError, listing


@dataclass(frozen=True)
class Feature:
    """A group of PTX instructions that the same targets have.

    Attributes:
        name: The name of the feature, such as "wgmma".
        homes: The least specific targets that have it. "90a+" stands for sm_90a and every later target with a suffix.
        probe: One line of PTX that uses it, which the tests assemble for every target.
        pattern: A regular expression for its opcodes, where they do not simply start with the name.
    """

    name: str
    homes: str
    probe: str
    pattern: str = ""

    def provided_by(self, target: Any) -> bool:
        """Return whether a `Target` has this feature."""
        return any(
            target.includes(home) or (onward and bool(target.suffix) and target.capability >= _capability(home))
            for home, onward in self._homes
        )

    @property
    def needs(self) -> str:
        """The targets that have this feature, in words such as "sm_90 or later"."""
        return listing(_in_words(home, onward) for home, onward in self._homes)

    @cached_property
    def _homes(self) -> tuple[tuple[str, bool], ...]:
        return tuple((home.rstrip("+"), home.endswith("+")) for home in self.homes.split())

    @cached_property
    def _opcode(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.pattern or re.escape(self.name)})\b")


def _capability(home: str) -> tuple[int, int]:
    return divmod(int(home.rstrip("af")), 10)


def _in_words(home: str, onward: bool) -> str:
    if onward:
        return f"sm_{home} or a later a or f target"
    return f"sm_{home} or later" if home.isdigit() else f"sm_{home}"


_BULK = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_TENSOR = "cp.async.bulk.tensor.2d.shared::{}.global{}.mbarrier::complete_tx::bytes{} [r0], [d0, {{{}}}], [r1];"
_CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
_MMA = "{f0,f1,f2,f3}, {r0,r1,r2,r3}, {r4,r5}, {f0,f1,f2,f3}"
_FP8 = r"\.(?:e4m3|e5m2)"

# fmt: off
_TABLE = (
    Feature("ldmatrix", "75", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [r1];"),
    Feature("mma.sync", "80", f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {_MMA};",
            r"mma\.sync\.aligned\.(?:m16n8k(?:16|32|64|128|256)|.*\.(?:bf16|tf32|f64))"),
    Feature("cvt.bf16", "80", "cvt.rn.bf16x2.f32 r0, f0, f1;", r"cvt\..*\bbf16(?:x2)?\.f32"),
    Feature("cp.async", "80", "cp.async.ca.shared.global [r0], [d0], 16;", r"cp\.async(?!\.bulk)"),
    Feature("mbarrier", "80", "mbarrier.init.shared.b64 [r0], 1; mbarrier.test_wait.shared.b64 p, [r0], d1;"),
    Feature("redux.sync", "80", "redux.sync.add.s32 r0, r1, -1;"),
    Feature("cvt.fp8", "89", "cvt.rn.satfinite.e4m3x2.f32 h0, f0, f1;", rf"cvt.*{_FP8}x2"),
    Feature("mma.sync.fp8", "89", f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {_MMA};", rf"mma\..*{_FP8}"),
    Feature("mma.sync.f64", "90",
            "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {e0,e1,e0,e1}, {e0,e1}, {e0}, {e0,e1,e0,e1};",
            r"mma\.sync\.aligned\.m16n8k.*\.f64"),
    Feature("cp.async.bulk", "90", f"{_BULK} [r0], [d0], 16, [r1];", r"cp(?:\.reduce)?\.async\.bulk"),
    Feature("cp.async.bulk.tensor", "90", _TENSOR.format("cta", "", "", "r2,r3"),
            r"cp(?:\.reduce)?\.async\.bulk(?:\.prefetch)?\.tensor"),
    Feature("cp.async.bulk.multicast", "90", f"{_BULK}.multicast::cluster [r0], [d0], 16, [r1], h0;",
            r"cp\.async\.bulk.*\.multicast::cluster"),
    Feature("mbarrier.try_wait", "90", "mbarrier.try_wait.parity.shared.b64 p, [r0], 0;"),
    Feature("mbarrier.expect_tx", "90", "mbarrier.arrive.expect_tx.shared.b64 _, [r0], 16;",
            r"mbarrier.*\.(?:expect|complete)_tx"),
    Feature("stmatrix", "90", "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r1], {r0};"),
    Feature("elect", "90", "elect.sync _|p, -1;"),
    Feature("barrier.cluster", "90", "barrier.cluster.arrive;"),
    Feature("mapa", "90", "mapa.shared::cluster.u32 r0, r1, 0;"),
    Feature("st.async", "90", "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [r0], r1, [r2];"),
    Feature("griddepcontrol", "90", "griddepcontrol.wait;"),
    Feature("multimem", "90", "multimem.ld_reduce.add.u32 r0, [d0];"),
    Feature("fence.proxy.async", "90", "fence.proxy.async;"),
    Feature("fence.proxy.tensormap", "90", "fence.proxy.tensormap::generic.release.gpu;"),
    Feature("tensormap.cp_fenceproxy", "90",
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [d0], [r0], 128;"),
    Feature("clusterlaunchcontrol", "100", f"{_CANCEL}.b128 [r0], [r1];"),
    Feature("cp.async.bulk.tensor.gather4", "100", _TENSOR.format("cta", ".tile::gather4", "", "r2,r3,r4,r5,r6"),
            r"cp\.async\.bulk.*\.tile::gather4"),
    Feature("wgmma", "90a", "wgmma.fence.sync.aligned;"),
    Feature("setmaxnreg", "90a+", "setmaxnreg.dec.sync.aligned.u32 40;"),
    Feature("tensormap.replace", "90a+", "tensormap.replace.tile.global_address.global.b1024.b64 [d0], d1;"),
    Feature("cvt.fp4", "100f+", "cvt.rn.satfinite.e2m1x2.f32 b0, f0, f1;", r"cvt.*\.e2m1x2"),
    Feature("cvt.fp6", "100f+", "cvt.rn.satfinite.e2m3x2.f32 h0, f0, f1;", r"cvt.*\.(?:e2m3|e3m2)x2"),
    Feature("cvt.ue8m0", "100f+", "cvt.rz.satfinite.ue8m0x2.f32 h0, f0, f1;", r"cvt.*\.ue8m0x2"),
    Feature("stmatrix.b8", "100f+", "stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [r1], {r0};", r"stmatrix.*\.b8"),
    Feature("clusterlaunchcontrol.multicast", "100f+", f"{_CANCEL}.multicast::cluster::all.b128 [r0], [r1];",
            r"clusterlaunchcontrol.*\.multicast"),
    Feature("tcgen05", "100f 110f", "tcgen05.mma.cta_group::1.kind::f16 [r0], d0, d1, r1, p;"),
    Feature("cp.async.bulk.tensor.cta_group", "100f 110f", _TENSOR.format("cluster", "", ".cta_group::1", "r2,r3"),
            r"cp\.async\.bulk.*\.cta_group"),
    Feature("cp.async.bulk.tensor.scatter4", "100f 110f",
            "cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [d0, {r2,r3,r4,r5,r6}], [r0];",
            r"cp\.async\.bulk.*\.tile::scatter4"),
    Feature("multimem.fp8", "100f 110f 120a 121a", "multimem.ld_reduce.add.e4m3x4 r0, [d0];",
            rf"multimem.*{_FP8}(?:x[24])?"),
    Feature("tcgen05.ld.red", "103f 110f", "tcgen05.ld.red.sync.aligned.32x32b.x2.min.u32 {r0,r1}, r2, [r3];"),
    Feature("tcgen05.mma.i8", "100a 110a", "tcgen05.mma.cta_group::1.kind::i8 [r0], d0, d1, r1, p;",
            r"tcgen05\.mma.*\.kind::i8"),
    Feature("redux.sync.f32", "100f", "redux.sync.min.f32 f0, f1, -1;", r"redux\.sync.*\.f32"),
    Feature("cvt.rs", "100a 103a 107a", "cvt.rs.f16x2.f32 r0, f0, f1, r1;"),
    Feature("mma.sync.f8f6f4", "120f", f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e2m1.f32 {_MMA};",
            r"mma\..*\.kind::f8f6f4"),
    Feature("mma.sync.block_scale", "120f",
            "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0 "
            f"{_MMA}, r6, {{0,0}}, r7, {{0,0}};", r"mma\..*\.block_scale"),
)
# fmt: on

FEATURES = {feature.name: feature for feature in _TABLE}
"""The instruction table, which maps the name of each feature to its `Feature`."""


def lookup(name: str) -> Feature:
    """Return the `Feature` of that name.

    Raises:
        TargetError: There is no such feature. The message suggests similar names.
    """
    key = str(name).strip().lower()
    if key not in FEATURES:
        close = difflib.get_close_matches(key, FEATURES)
        hint = f"Did you mean {listing(map(repr, close))}?" if close else f"They are {listing(FEATURES, 'and')}."
        raise TargetError(f"There is no feature {name!r}. {hint}")
    return FEATURES[key]
