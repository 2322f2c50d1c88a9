import json
import sys
from typing import NamedTuple

import pytest

import numba_archtarget as nat
from numba_archtarget.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in a folder of its own, and undoes what commands leave behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "")

    def run(*words):
        return Outcome(main(list(map(str, words))), *capsys.readouterr())

    yield run
    nat.uninstall()
    sys.modules.pop("my kernels", None)
