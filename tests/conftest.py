import gc

import pytest
from support import is_simulated

import numba_archtarget as nat
from numba_archtarget._build.target_selection import VARIABLES
from numba_archtarget.runtime import gpu

SIMULATED = [nat.Target.parse(each) for each in ("sm_90a", "sm_100a", "sm_103a", "sm_120a")]


def pytest_collection_finish():
    """Otherwise a tenth of the run goes to collections that walk all the imported modules and tests."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


def marked(item, keyword):
    return [marker.kwargs[keyword] for marker in item.iter_markers("gpu") if keyword in marker.kwargs]


@pytest.fixture(autouse=True)
def some_gpu(request, monkeypatch, clean_environment):
    """A `gpu` test gets the real GPU if that runs its target, and otherwise a simulated one."""
    item = request.node
    targets = [nat.Target.parse(each) for each in marked(item, "target")]

    def suits(capability):
        return capability is not None and all(target.reaches(capability) for target in targets)

    needs_hardware = not all(marked(item, "simulated"))
    if not item.get_closest_marker("gpu") or (suits(gpu.current_capability()) and not is_simulated()):
        yield
    elif needs_hardware:
        pytest.skip("needs a real NVIDIA GPU" + "".join(f" that runs {target}" for target in targets))
    else:
        target = next(each for each in SIMULATED if suits(each.capability))
        monkeypatch.setenv("NUMBA_ARCHTARGET_SIMULATE", str(target))  # for the processes that the test starts
        with nat.simulate(target, sm_count=next(iter(marked(item, "simulated_sms")), None)):
            yield


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """No test sees the developer's forced target or touches the developer's cache."""
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("NUMBA_ARCHTARGET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def installed():
    nat.install()
    yield
    nat.uninstall()


@pytest.fixture
def nrt(monkeypatch):
    from numba.cuda.core import config

    monkeypatch.setattr(config, "CUDA_ENABLE_NRT", True)
