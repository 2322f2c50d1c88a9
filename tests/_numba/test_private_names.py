"""The table of private names is complete, is enforced, and only `_numba/` uses what it lists."""

import ast
import functools
import importlib.metadata
import pkgutil
import re
import sys
from pathlib import Path

import pytest
from numba import cuda
from numba.cuda.dispatcher import CUDADispatcher
from support import ROOT, run_python

import numba_archtarget as nat
from numba_archtarget import _numba
from numba_archtarget._numba import settings, verification
from numba_archtarget._numba.dispatch.patching import rebound
from numba_archtarget._numba.private_names import PRIVATE_NAMES, SLOW_MODULES, PrivateName
from numba_archtarget._numba.replacing import replaced

PACKAGE = ROOT / "numba_archtarget"
HOSTS = ("numba.", "llvmlite.", "cuda.core.")
PUBLIC_MODULES = {
    *("numba", "numba.cuda", "numba.cuda.types", "numba.cuda.config", "numba.cuda.extending", "numba.cuda.cgutils"),
    *("numba.cuda.typing.templates", "llvmlite", "llvmlite.ir", "llvmlite.binding", "cuda.core", "cuda.core.utils"),
    "numba.cuda.extending.core_models",
}
# Numba's guide to extensions uses `_getvalue`, and a value states its own type in `_numba_type_`.
PROTOCOLS = {"_getvalue", "_numba_type_"}
NOT_NUMBAS = {"_make", "_replace", "_field_defaults", "_cdefsources", "_data"}  # of named tuples, cffi and os.environ
UNDERSCORED = re.compile(r"_[A-Za-z]\w*")


@functools.cache
def sources(inside):
    paths = [path for path in PACKAGE.rglob("*.py") if path.is_relative_to(PACKAGE / "_numba") == inside]
    return {str(path.relative_to(PACKAGE)): list(ast.walk(ast.parse(path.read_bytes()))) for path in paths}


def imported_privates(nodes):
    """The full name of all that a file takes from internal modules, by an import or as a module's attribute."""
    bound, used = {}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            bound.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, ast.Import):
            bound.update({alias.asname or alias.name: alias.name for alias in node.names})
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := bound.get(ast.unparse(node.value), "")).startswith(HOSTS):
            used.update([f"{owner}.{node.attr}"] if is_module(owner) else [])
    return {name for name in {*bound.values(), *used} if name.startswith(HOSTS) and not is_public(name)}


@functools.cache
def is_module(name):
    settings.import_array_support()
    return isinstance(pkgutil.resolve_name(name), type(sys))


def is_public(name):
    module, _, last = name.rpartition(".")
    if name in PUBLIC_MODULES:
        return True
    is_submodule = is_module(name) and pkgutil.resolve_name(name).__name__.endswith(last)
    return (
        module in PUBLIC_MODULES and not UNDERSCORED.match(last) and not (is_submodule and module.startswith("numba"))
    )


def underscore_attributes(nodes):
    for node in nodes:
        if isinstance(node, ast.Attribute) and UNDERSCORED.match(node.attr):
            yield node.attr
        elif isinstance(node, ast.ClassDef):  # a method may override one of theirs
            yield from filter(UNDERSCORED.match, (each.name for each in node.body if isinstance(each, ast.FunctionDef)))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", ".get", "replaced", "replace")):
            texts = (each.value for each in node.args if isinstance(each, ast.Constant))
            yield from (text for text in texts if isinstance(text, str) and UNDERSCORED.fullmatch(text))


def defined_by_us():
    """The functions, variables and attributes of `self` that the package defines."""
    for nodes in (*sources(True).values(), *sources(False).values()):
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] if ast.unparse(node.value) == "self" else []


@functools.cache
def defined_by_numba_cuda():
    paths = [
        path for path in Path(cuda.__file__).parent.rglob("*.py") if not {"tests", "_internal"} & {*path.parts[-5:]}
    ]
    definition = re.compile(rb"(?:def |class |self\.|\n)(_[A-Za-z]\w*)")
    return {name.decode() for path in paths for name in definition.findall(path.read_bytes())}


def test_all_that_is_taken_from_internal_modules_is_in_the_table():
    listed = [f"{private}." for private in PRIVATE_NAMES]
    used = {name for nodes in sources(True).values() for name in imported_privates(nodes)}
    assert "numba.cuda.core.config.FORCE_CUDA_CC" in used
    assert {name for name in used if not any(each.startswith(f"{name}.") for each in listed)} == set()


def test_every_underscore_attribute_that_is_not_ours_is_in_the_table():
    used = {name for nodes in sources(True).values() for name in underscore_attributes(nodes)}
    listed = {part for private in PRIVATE_NAMES for part in str(private).split(".")}
    inherited = {*dir(CUDADispatcher), *vars(CUDADispatcher(lambda: None, {}))}
    ours = set(defined_by_us()) - inherited
    assert "_cuda_call" in used
    assert used - ours - listed - NOT_NUMBAS == set()


def test_no_other_folder_imports_an_internal_module():
    found = {(file, name) for file, nodes in sources(False).items() for name in imported_privates(nodes)}
    assert found == set()


def test_no_other_folder_uses_a_private_attribute():
    inherited = {*dir(CUDADispatcher), *vars(CUDADispatcher(lambda: None, {}))}
    theirs = (defined_by_numba_cuda() - set(defined_by_us()) | inherited) - PROTOCOLS - NOT_NUMBAS
    assert {"_can_compile", "_linking_files"} <= theirs
    used = {(file, name) for file, nodes in sources(False).items() for name in underscore_attributes(nodes)}
    assert {(file, name) for file, name in used if name in theirs} == set()


def remove(private, monkeypatch):
    """Make the library as it would be had it dropped this name."""
    owner = pkgutil.resolve_name(private.owner)
    holders = owner.__mro__ if isinstance(owner, type) else ()
    for holder in (*holders, *(() if holders else (owner,)), *type(owner).__mro__):
        members = getattr(holder, "__dict__", {})
        if private.method in members and hasattr(getattr(holder, private.method), "__code__"):
            monkeypatch.setattr(holder, private.method, lambda self: None)
        elif not private.method and private.name in members:
            monkeypatch.delattr(holder, private.name)


def test_each_missing_name_is_refused_with_the_name_and_the_fix(monkeypatch):
    settings.import_array_support()
    for private in PRIVATE_NAMES:
        print(private)  # names the row if this fails
        with monkeypatch.context() as patch:
            patch.setattr(verification, "PRIVATE_NAMES", [private])
            try:
                remove(private, patch)
            except TypeError:  # a class written in C cannot lose a member, so ask it for one that it never had
                private = private._replace(name=f"{private.name}_renamed")
                patch.setattr(verification, "PRIVATE_NAMES", [private])
            with pytest.raises(nat.Error, match=f"has no {re.escape(str(private))}, .* pip install"):
                _numba.verify()
    _numba.verify()


@pytest.mark.parametrize("module", sorted(SLOW_MODULES))
def test_a_slow_module_is_checked_without_importing_it(module, monkeypatch):
    monkeypatch.delitem(sys.modules, module, raising=False)
    _numba.verify()
    with pytest.raises(nat.Error, match=f"has no {module}.no_such_name"):
        verification.require(PrivateName(module, "no_such_name", False, None))
    assert module not in sys.modules


def test_the_refusal_comes_before_any_import_of_ours_fails(tmp_path):
    program = """
    import operator
    import numba.cuda.core.errors
    import numba_archtarget as nat

    del numba.cuda.core.errors.NumbaInvalidConfigWarning
    for name in ("jit", "compile", "install", "device.tma", "TensorMap"):
        try:
            operator.attrgetter(name)(nat)
        except nat.Error as error:
            assert "NumbaInvalidConfigWarning" in str(error)
        else:
            raise AssertionError(name)
    """
    run_python(program, tmp_path)


@pytest.mark.parametrize("version", ["0.30.3", "0.31.0"])
def test_another_release_is_refused(version, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(nat.Error, match=f"does not support numba-cuda {version}. Install"):
        _numba.verify()


@pytest.mark.parametrize("name", ["no_such_method", "add_overload", "cast"])
def test_only_a_name_listed_as_patched_for_that_owner_is_patched(name):
    before = dict(vars(CUDADispatcher))
    with pytest.raises(nat.Error, match=f"{name} of .* cannot be patched"), replaced(CUDADispatcher, name, None):
        pass
    with pytest.raises(nat.Error, match="cannot be patched"):
        rebound(CUDADispatcher.specialize, **{name: None})
    assert dict(vars(CUDADispatcher)) == before


def test_patching_a_missing_name_does_not_create_it(monkeypatch):
    for private in [each for each in PRIVATE_NAMES if each.patched]:
        owner = pkgutil.resolve_name(private.owner)
        if hasattr(object, private.name):  # no class can lack it
            continue
        with monkeypatch.context() as patch:
            remove(private, patch)
            with pytest.raises(nat.Error, match=re.escape(str(private))), replaced(owner, private.name, None):
                pass
            assert private.name not in vars(owner)
