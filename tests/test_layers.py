"""The rules on imports that import-linter cannot state. The layers themselves are in pyproject.toml."""

import ast
import sys
import tomllib

from packaging.requirements import Requirement
from support import ROOT

PACKAGE = ROOT / "numba_archtarget"
OPTIONAL = ("ml-dtypes", "pytest", "torch", "jax")
OURS_AND_PYTHONS = {PACKAGE.name, *sys.stdlib_module_names}


def imports(folder):
    """Each file below a folder, with the full name of each thing that it imports."""
    for path in folder.rglob("*.py"):
        folders = path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*(folders[: -node.level] if node.level else ()), *filter(None, (node.module or "").split("."))]
                yield from ((path, [*base, alias.name]) for alias in node.names)


def distribution(name):
    """The distribution that provides an imported name. Several share the namespaces `cuda` and `numba`."""
    shared = name[0] == "cuda" or name[:2] == ["numba", "cuda"]
    return "-".join(name[: 2 if shared else 1]).replace("_", "-")


def test_the_top_of_the_package_stays_small():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 14


def test_only_the_runtime_imports_the_driver_api():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path, name in imports(PACKAGE)
        if name[:3] == ["cuda", "bindings", "driver"]
    }
    assert users == {"runtime"}


def test_the_kernels_import_only_public_names():
    ours = [name for _, name in imports(PACKAGE / "kernels") if name[0] == PACKAGE.name and name[1:2] != ["kernels"]]
    assert {name[1] for name in ours if name[1:]} <= {"device", "static_range"}
    assert [name for name in ours if any(part.startswith("_") for part in name)] == []


def test_all_that_is_imported_is_declared_with_both_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    declared = map(Requirement, [*project["dependencies"], *(each for name in OPTIONAL for each in extras[name])])
    bounded = {each.name for each in declared if {">=", "<"} <= {bound.operator for bound in each.specifier}}
    assert {distribution(name) for _, name in imports(PACKAGE) if name[0] not in OURS_AND_PYTHONS} == bounded
