import runpy

import pytest
from support import ROOT


@pytest.mark.gpu(target="sm_90a", simulated=False)
def test_the_loss_curve_is_that_of_pytorch(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples/12_training.py"), run_name="__main__")
    assert "is right" in capsys.readouterr().out
