"""The rules of docs/architecture.md, whose table of layers this reads."""

import ast
import re

import pytest
from support import ROOT

PACKAGE = ROOT / "numba_archtarget"
ROWS = re.findall(r"^\| \d[^|]*\|([^|]*)\|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
LAYER = {name: number for number, row in enumerate(ROWS) for name in re.findall(r"`(\w+)/?`", row)}
UNITS = sorted(
    path.stem
    for path in PACKAGE.iterdir()
    if not path.name.startswith("__") and list(path.glob("*.py")) + [path] * (path.suffix == ".py")
)


def imports(unit):
    """The full name of everything that a module or a folder imports."""
    for path in [*PACKAGE.glob(f"{unit}.py"), *PACKAGE.glob(f"{unit}/**/*.py")]:
        folders = path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*(folders[: -node.level] if node.level else ()), *filter(None, (node.module or "").split("."))]
                yield from ([*base, alias.name] for alias in node.names)


def test_the_table_lists_every_module():
    assert sorted(LAYER) == UNITS


@pytest.mark.parametrize("unit", UNITS)
def test_imports_point_one_way(unit):
    ours = {name[1] for name in imports(unit) if name[0] == PACKAGE.name and name[1:]}
    assert [name for name in ours if LAYER.get(name, 0) > LAYER[unit]] == []
    if LAYER[unit] <= LAYER["compiled"]:
        assert "numba" not in {name[0] for name in imports(unit)}


def test_only_the_runtime_calls_the_driver():
    assert [unit for unit in UNITS if ["cuda", "bindings", "driver"] in imports(unit)] == ["runtime"]


def test_the_kernels_use_public_names_alone():
    ours = [name for name in imports("kernels") if name[0] == PACKAGE.name and name[1:2] != ["kernels"]]
    assert {name[1] for name in ours if name[1:]} <= {"device", "static_range"}
    assert [name for name in ours if any(part.startswith("_") for part in name)] == []
