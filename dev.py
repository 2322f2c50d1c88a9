"""Set up a virtual environment in the checkout, and run something in it. It needs nothing but Python 3.11 or later.

python3 dev.py demo                  the demo
python3 dev.py test [PYTEST ARGS]    the tests
python3 dev.py lint                  ruff, mypy and import-linter
python3 dev.py docs                  the manual and the API reference as a site, in build/site
python3 dev.py lowest [PYTEST ARGS]  some of the tests, on CUDA 12.9 and the lowest version of each dependency
python3 dev.py compilers             Triton's and CUTLASS's kernels in the simulator; CUTLASS needs nvcc
python3 dev.py installs              the demo from a wheel and from a git URL, each installed outside the checkout
python3 dev.py matrix                the tests on each supported Python, CUDA and NumPy
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# Between them, these use every dependency: they jit, compile, link CUDA C, cache and export.
LOWEST_TESTS = [
    "tests/_api/test_aot.py",
    "tests/_api/test_dispatcher.py",
    "tests/_cache/test_kernel_cache.py",
    "tests/_linking/test_early_reads.py",
    "tests/binaries",
    "tests/cli/test_demo.py",
    "tests/runtime/test_arguments.py",
    *(f"tests/test_{module}.py" for module in ("linker", "nvrtc", "nvvm", "pytest_plugin")),
]
LOWEST_EXTRAS = ("cu12", "ml-dtypes", "pytest")
FATBIN_12 = "nvidia-nvfatbin-cu12"  # the tests build fatbins, and the `test` extra has CUDA 13's library
OTHER_COMPILERS = ["triton==3.6.0", "nvidia-cutlass==4.2.0.0"]
# The Python, the extra and the pins of each set. NumPy 2.5 needs Python 3.12.
MATRIX = [
    ("3.11", "cu12", ["numpy==2.4.*", "numba-cuda==0.30.4", FATBIN_12]),
    ("3.12", "cu13", ["numpy==2.5.*", "cuda-toolkit==13.0.*", "nvidia-nvjitlink==13.0.*"]),
    ("3.13", "cu13", ["numpy==2.5.*"]),
]


def run(*command: object, folder: Path = ROOT) -> None:
    if status := subprocess.run([*map(str, command)], cwd=folder, check=False).returncode:
        sys.exit(status)


def environment(folder: Path, *requirements: str, python: str = sys.executable) -> Path:
    """The Python of a virtual environment with these requirements, installed anew when the project's change."""
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = folder / "installed.txt", f"{requirements}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing into {folder}", flush=True)
        run(python, "-m", "venv", folder)
        run(interpreter, "-m", "pip", "install", "--quiet", *requirements)
        stamp.write_text(wanted)
    return interpreter


def default_environment() -> Path:
    return environment(ROOT / ".venv", "--editable", ".[cu13,test,lint,docs]")


def pytest(python: Path, *arguments: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each process that a test starts would compile its imports again
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already fill the cores
    run(python, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", *arguments)


def demo() -> None:
    run(default_environment(), "-m", "numba_archtarget", "demo")


def test(*arguments: str) -> None:
    pytest(default_environment(), *arguments)


def lint() -> None:
    for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        run(default_environment(), "-m", *tool)
    run(default_environment().with_name("lint-imports"))


def docs() -> None:
    run(default_environment(), "docs/_site/build.py")


def lowest_pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in LOWEST_EXTRAS)]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", requirement) for group in groups for requirement in group)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound]


def lowest(*arguments: str) -> None:
    project = f".[{','.join(LOWEST_EXTRAS)}]"
    test_tools = ["hypothesis", "pytest-timeout", "pytest-xdist", FATBIN_12]
    # Python compiles the few modules that the tests import much sooner than pip compiles them all.
    python = environment(ROOT / ".venv-lowest", "--no-compile", "--editable", project, *lowest_pins(), *test_tools)
    pytest(python, *(arguments or LOWEST_TESTS))


def compilers(*arguments: str) -> None:
    python = environment(ROOT / ".venv-compilers", "--editable", ".[cu13,test]", *OTHER_COMPILERS)
    pytest(python, "tests/simulator/other_compilers", *arguments)


def installs() -> None:
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name)
        run(default_environment(), "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", outside, ".")
        git_url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pip wants a host
        sources = {"wheel": next(outside.glob("*.whl")).as_uri(), "git": git_url}
        for kind, url in sources.items():
            python = environment(outside / kind, f"numba-archtarget[cu13] @ {url}")
            run(python.with_name("numba-archtarget"), "demo", folder=outside)


def matrix(*arguments: str) -> None:
    for version, extra, pins in MATRIX:
        python = shutil.which(f"python{version}") or sys.exit(f"The matrix needs python{version} on PATH.")
        folder = ROOT / f".venv-{version}-{extra}"
        pytest(environment(folder, "--editable", f".[{extra},test]", *pins, python=python), *arguments)


if __name__ == "__main__":
    commands = {each.__name__: each for each in (demo, test, lint, docs, lowest, compilers, installs, matrix)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
