import json
import re
import runpy

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from support import ROOT

import numba_archtarget as nat
from numba_archtarget.device import timeline

hopper = pytest.mark.gpu(target="sm_90a")


@nat.jit(device=True)
def inner(out):
    timeline.begin('the "inner" one')
    out[cuda.grid(1)] += 1
    timeline.end('the "inner" one')


def ranges(out, turns):
    timeline.begin("never ended")
    for _ in range(turns):
        inner(out)


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


@hopper
def test_each_warpgroup_of_a_gemm_has_its_waits(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/04_warp_specialised_gemm.py"))["main"]
    path = tmp_path / "with spaces.json"
    example.__globals__["gemm"] = nat.jit(example.__globals__["gemm"].py_func, threads=384, profile=path)
    example(128, 256, 320)
    printed = capsys.readouterr().out
    assert len(re.findall(r"warpgroup \d: [\d.]+ us", printed)) == 3
    counts = [
        len(re.findall(rf"%\s+5 x {name}  04_\w+.py:\d+", printed))
        for name in ("Ring.acquire", "Ring.wait", "wgmma.wait")
    ]
    assert counts == [1, 2, 2]
    assert "is right" in printed
    whole = {event["tid"]: event for event in spans(path) if event["name"] == "kernel"}
    for event in spans(path):
        kernel = whole[event["tid"]]
        assert kernel["ts"] <= event["ts"] <= event["ts"] + event["dur"] <= kernel["ts"] + kernel["dur"] + 1e-6


@hopper
def test_named_ranges_in_each_launch_and_from_a_bundle(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    nat.export(ranges, "void(int64[::1], int64)", "sm_90a", "ranges.zip", profile=True, progress=False)
    out = cuda.to_device(np.zeros(6 * 64, np.int64))
    for kernel, blocks, turns in [(nat.load("ranges.zip"), 6, 3), (nat.jit(ranges, profile=True), 1, 1)]:
        for _ in range(2):  # the second would take the fast path
            kernel[blocks, 64](out, turns)
            names = [event["name"] for event in spans(tmp_path / "ranges.trace.json")]
            assert names == ["kernel", "never ended", *['the "inner" one'] * turns] * min(blocks, 4)
            (tmp_path / "ranges.trace.json").unlink()
    assert out.copy_to_host().tolist() == [8] * 64 + [6] * 320


@hopper
def test_a_long_timeline_is_cut_off_and_a_wrong_path_is_named(tmp_path, capsys):
    out = cuda.to_device(np.zeros(1, np.int64))
    with pytest.raises(nat.LaunchError, match="has run, but its timeline cannot be written"):
        nat.jit(ranges, profile=tmp_path / "missing" / "a.json")[1, 1](out, 8200)
    assert "cut off after 16,384 records" in capsys.readouterr().out
    assert out[0] == 8200


def test_it_is_no_code_when_off():
    signature = types.int64[::1], types.int64
    assert "%clock" not in nat.compile(ranges, signature, "sm_90a").ptx
    assert "%clock" in nat.compile(ranges, signature, "sm_100f", profile=True).ptx
    with pytest.raises(ValueError, match="optimised code"):
        nat.compile(ranges, signature, "sm_90a", profile=True, debug=True)
