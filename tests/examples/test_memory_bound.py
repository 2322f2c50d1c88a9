import runpy

import pytest
from support import ROOT

EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "07" <= path.name < "12"]


@pytest.mark.gpu(target="sm_90a")
@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_checks_its_result(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "is right" in capsys.readouterr().out
