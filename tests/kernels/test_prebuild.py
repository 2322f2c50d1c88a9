import random

import numpy as np
import pytest
from support import run_python

from numba_archtarget import cli
from numba_archtarget.kernels import OperandError, gemm_plan, prebuild, prebuild_matmul


@pytest.mark.parametrize(
    ("dtype", "layout"), [("bfloat16", "nt"), ("int8", "nn"), ("float32", "tn"), ("complex128", "nn")]
)
def test_no_shape_needs_another_kernel(dtype, layout):
    draw, recording, is_wide = random.Random(0), prebuild.Recording(), dtype in ("float32", "complex128")
    for _ in range(300):
        m, n, k = (draw.choice([1, 16]) * (1 + int(2 ** draw.uniform(0, bits))) for bits in (10, 10, 14))
        sizes = draw.choice([1, m, m]), n if layout == "nn" and not is_wide else draw.choice([1, n, n]), k
        is_padded = not is_wide and draw.random() < 0.5
        arrays = recording.arrays((draw.choice([1, 1, 5]), *sizes), dtype, layout, None, is_padded)
        recording.record(*arrays, gemm_plan.Options(is_padded=is_padded))
    assert len(recording.builds) > 5
    assert set(recording.builds) <= set(prebuild.builds([dtype], [layout], None, None))


def test_the_command_builds_what_a_launch_asks_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NUMBA_ARCHTARGET_CACHE_DIR", str(tmp_path / "a cache"))
    first = prebuild.builds(["float64"], ["nn"], None, None)[:2]
    monkeypatch.setattr(prebuild, "builds", lambda *request: first)  # all of them take half a minute
    assert cli.main(["prebuild", "Float64 ", "--layout", "NN", "--workers", "2"]) == 0
    built = sorted((tmp_path / "a cache").rglob("*"))
    assert capsys.readouterr().out.startswith("2 kernels are in")
    script = """
        import numpy as np
        from numba import cuda
        import numba_archtarget as nat

        with nat.simulate("sm_90a"):
            a, b = cuda.to_device(np.ones((6, 8))), cuda.to_device(np.ones((8, 4)))
            print(nat.kernels.matmul(a, b, config=nat.kernels.dmma_tilings.LARGEST[1]).copy_to_host().sum())
    """
    assert run_python(script, tmp_path) == "192.0\n"
    assert sorted((tmp_path / "a cache").rglob("*")) == built


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dtypes": np.int32}, "not int32"),
        ({"dtypes": "float32", "layouts": "row"}, "A layout is nn"),
        ({"dtypes": ["float16"], "precision": "tf32"}, "is for float32"),
        ({"dtypes": ["float16"], "workers": 0}, "cannot be 0"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(OperandError, match=words):
        prebuild_matmul(**arguments)
