"""A kernel's file works when it is copied out of the package."""

import ast
import importlib
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from kernel_support import hopper
from numba import cuda

from numba_archtarget import kernels

KERNEL_FILES = [path for path in sorted(Path(kernels.__file__).parent.glob("*.py")) if "@nat.jit" in path.read_text()]


def test_the_package_names_its_kernel_files():
    assert [path.name for path in KERNEL_FILES if f"`{path.name}`" not in kernels.__doc__] == []
    assert len(KERNEL_FILES) == 22


@pytest.mark.parametrize("path", KERNEL_FILES, ids=lambda path: path.name)
def test_a_copy_imports_and_needs_only_public_names(path, tmp_path):
    runpy.run_path(shutil.copy(path, tmp_path / "my_kernel.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("numba_archtarget"):
            assert "._" not in node.module
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


@hopper
def test_a_changed_copy_of_the_folder_runs(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "my_kernels") / "wgmma_matmul.py"
    copy.write_text(copy.read_text().replace("accumulate=step > 0", "accumulate=step > 0, negate=True"))
    monkeypatch.syspath_prepend(tmp_path)
    a = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float16)
    result = importlib.import_module("my_kernels").matmul(cuda.to_device(a), cuda.to_device(a))
    np.testing.assert_array_equal(result.copy_to_host(), -a @ a)
