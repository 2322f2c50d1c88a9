import re
from pathlib import Path

import pytest

from numba_archtarget import Target, TargetError, features, linker, nvrtc, nvvm
from numba_archtarget._toolchain import nvjitlink
from numba_archtarget.binaries import Binary

TARGETS = [target for target in nvrtc.supported_targets() if target.capability >= (7, 5)]
REGISTERS = (
    ".reg .pred p; .reg .b8 b<1>; .reg .b16 h<1>; .reg .b32 r<8>; .reg .f32 f<4>; .reg .b64 d<2>; .reg .f64 e<2>;"
)


def module(target, instructions):
    header = nvvm.compile(nvvm.wrap(""), target).text
    return Binary("ptx", f"{header}\n.visible .entry probe() {{\n{REGISTERS}\n{instructions}\nret;\n}}\n".encode())


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_ptxas_agrees_with_the_table(target):
    """All that the target has must assemble together, and each thing that it lacks must be refused for that reason."""
    rows = features.FEATURES.values()
    had = "\n".join(row.probe for row in rows if target.provides(row.name))
    assert nvjitlink.refusal(module(target, had), target) is None

    lacked = [row for row in rows if not target.provides(row.name)]
    code = module(target, "\n".join(row.probe for row in lacked))
    log = nvjitlink.refusal(code, target)
    lines = code.text.split("\n")
    refused = {lines[int(number) - 1] for number in re.findall(r"line (\d+); error[^\n]*\.target", log)}
    assert [row.name for row in lacked if row.probe not in refused] == []


@pytest.mark.parametrize("row", features.FEATURES.values(), ids=lambda row: row.name)
def test_a_probe_uses_its_feature_and_none_that_fewer_targets_have(row):
    used = features.used_by(row.probe)
    assert row.name in used
    assert all(target.provides(name) for target in features.targets_with(row.name, TARGETS) for name in used)


def test_used_by_reads_only_instructions():
    text = '// wgmma.fence;\n.file 1 "elect.cu"\n/* mapa.u32 */ @!%p1 setmaxnreg.inc.sync.aligned.u32 232; call mapa;'
    assert features.used_by(text) == ("setmaxnreg",)


def test_a_target_of_the_future_gets_the_open_ended_rules():
    assert [Target(14, 0, "f").provides(name) for name in ("elect", "setmaxnreg", "wgmma")] == [True, True, False]
    assert not Target(14, 0).provides("setmaxnreg")
    assert Target(10, 9, "a").provides("tcgen05")


def test_wording():
    assert [features.needs(name) for name in (" WGMMA", "elect", "tcgen05")] == [
        "sm_90a",
        "sm_90 or later",
        "sm_100f or sm_110f",
    ]
    with pytest.raises(TargetError, match="Did you mean 'wgmma'"):
        Target(9, 0).provides("wgma")


def test_the_assembler_can_be_asked_directly():
    code = module("90a", features.FEATURES["setmaxnreg"].probe)
    assert linker.assembles_for(code, ["80", "90", "90a", "100", "100f"]) == ((9, 0, "a"), (10, 0, "f"))


def test_the_manual_shows_the_table():
    names = {}
    for row in features.FEATURES.values():
        names.setdefault(row.needs, []).append(f"`{row.name}`")
    table = "".join(f"| {needs} | {', '.join(row)} |\n" for needs, row in names.items())
    page = Path(__file__).parents[1].joinpath("docs", "targets.md").read_text()
    assert f"| --- | --- |\n{table}\n" in page, f"Put these rows into docs/targets.md:\n{table}"
