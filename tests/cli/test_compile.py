from pathlib import Path

import pytest
from support import ptx_targets

import numba_archtarget as nat

KERNELS = """\ufeff# é\r
from numba import cuda\r
\r
@cuda.jit("void(float32[::1])")\r
def declared(out):\r
    out[0] = 1\r
\r
@cuda.jit\r
def lazy(out):\r
    out[0] = 2\r
\r
@cuda.jit\r
def wrong(out):\r
    out[0] = out.nothing\r
\r
if __name__ == "__main__":\r
    raise SystemExit("the file was run")\r
"""
SOURCE = (
    '#include <n.h>\nextern "C" __global__ void fill(int* out) { __shared__ int s[N * M]; s[*out] = 1; *out = s[2]; }'
)


@pytest.fixture(autouse=True)
def files(command):
    Path("my kernels.py").write_text(KERNELS, encoding="utf-8", newline="")
    Path("include").mkdir()
    Path("include/n.h").write_text("#define N 8")
    Path("Fill.CU").write_text(SOURCE)
    Path("library.cu").write_text('extern "C" __device__ int one() { return 1; }')


def test_a_kernel_with_its_own_signature_for_several_targets(command):
    rows = command("compile", "my kernels.py:declared", "-t", "SM_90A, 80", "--target", "10.0f", "--json").json
    assert [row["target"] for row in rows] == ["sm_90a", "sm_80", "sm_100f"]
    assert all(row["registers"] > 0 and row["parameters"] == ["array(float32, 1d, C)"] for row in rows)


def test_the_target_in_force_serves_by_default(command, monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.6")
    assert ptx_targets(command("compile", "my kernels.py:lazy", "-s", "void(int8[:])", "--show", "PTX").out) == {
        "sm_86"
    }
    assert "sm_86" in command("compile", "library.cu").out


def test_a_signature_may_use_our_types_and_the_files_names(command):
    Path("my kernels.py").write_text("TILE = 64\ndef kernel(tiles, stages): pass")
    signature = " void(tensor_map_type(bfloat16, (TILE, TILE)), Constant(4))"
    (row,) = command("compile", "my kernels.py:kernel", "-s", signature, "-t", "90", "--json").json
    assert row["parameters"] == ["tensor_map(bfloat16, box (64, 64), swizzle 128)", "constant 4"]


def test_it_warms_the_cache(command):
    words = "compile", "my kernels.py:lazy", "-s", "void(int8[:])", "-t", "90a", "--cache", "--json"
    assert [command(*words).json[0]["from_cache"] for _ in range(2)] == [False, True]
    assert command("cache", "list", "--json").json[0]["holds"] == "lazy(array(int8, 1d, A)) for sm_90a"


def test_it_writes_a_bundle(command):
    command("compile", "my kernels.py:lazy", "-s", "(int8[:],)", "-s", "(int16[:],)", "-t", "80,90a", "-o", "k.zip")
    assert len(nat.load("k.zip").kernels) == 4


def test_cuda_c_with_headers_and_macros(command):
    (row,) = command("compile", "Fill.CU", "-t", "90a", "-I", "include", "-DM=4", "-o", "fill.sass", "--json").json
    assert (row["kernel"], row["shared_bytes"]) == ("fill", 8 * 4 * 4)
    assert "STS" in Path("fill.sass").read_text()


@pytest.mark.parametrize("kind", ["ptx", "ltoir", "cubin"])
def test_device_functions_are_written_so_that_they_link(command, kind):
    assert command("compile", "library.cu", "-t", "90a", "-o", f"library.{kind}").status == 0
    facts = command("inspect", f"library.{kind}", "--json").json
    assert (facts["kind"], facts["targets"]) == (kind, ["sm_90a"])
    Path("call.cu").write_text('extern "C" __device__ int one(); __global__ void k(int* out) { *out = one(); }')
    assert command("compile", "call.cu", "-t", "90a", "--link", f"library.{kind}").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gone.py:k"], "There is no file 'gone.py'"),
        (["my kernels.py"], "Its kernels: declared, lazy and wrong"),
        (["my kernels.py:lazzy"], "has no kernel 'lazzy'"),
        (["my kernels.py:lazy"], "declares no signature"),
        (["my kernels.py:lazy", "-s", "void(flaot32[:])"], "flaot32"),
        (["my kernels.py:lazy", "-s", "void(int8[:], int8)"], "takes 1 arguments"),
        (["my kernels.py:wrong", "-s", "void(int8[:])"], "nothing"),
        (["my kernels.py:declared", "-t", "8.0a"], "There is no target sm_80a"),
        (["my kernels.py:declared", "-t", "80", "-o", "k.cubin"], "write a bundle"),
        (["my kernels.py:declared", "-o", "k.exe"], "must end in .ptx, .cubin, .sass or .zip"),
        (["my kernels.py:declared", "-o", "no/k.ptx"], "folder does not exist"),
        (["Fill.CU"], '"n.h"'),
        (["library.cu", "--cache"], "are for FILE.py:KERNEL"),
    ],
)
def test_a_mistake_gets_words_and_no_traceback(command, words, message):
    status, out, err = command("compile", "-t", "90a", *words)
    assert (status, out) == (1, "")
    assert err.startswith("error: ")
    assert message in err
    assert "Traceback" not in err


def test_an_error_in_the_file_names_its_line(command):
    Path("my kernels.py").write_text("x = 1\nimport no_such_module\n")
    assert command("compile", "my kernels.py:k").err == (
        "error: ModuleNotFoundError: No module named 'no_such_module'\n"
        '  File "my kernels.py", line 2: import no_such_module\n'
    )
