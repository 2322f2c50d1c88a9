import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numba_archtarget.kernels.cost_model import Problem, choose

SM_COUNT, SHARED_BYTES = 132, 227 * 1024
lengths = st.integers(0, 24).flatmap(lambda bits: st.integers(1, 2**bits))


def chosen(m, n, k, **facts):
    return choose(Problem(1, m, n, k, **facts), SM_COUNT, SHARED_BYTES)[0]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.builds(
        Problem,
        *(
            st.integers(1, 100),
            lengths,
            lengths,
            lengths | st.just(0),
            st.sampled_from([1, 2]),
            st.sampled_from([2, 4]),
        ),
        *[st.booleans()] * 4,
    ),
    st.sampled_from([7, 78, 114, 132]),
)
def test_every_product_gets_a_tiling_that_fits(problem, sm_count):
    config, parts = choose(problem, sm_count, SHARED_BYTES)
    assert parts == 1 or parts * problem.batch * math.prod(config.tiles(problem.m, problem.n)) <= sm_count
    assert config.faults() == []
    assert config.stages >= 4 and config.slots >= 1
    assert problem.b_k_major or config.columns % 64 == 0


def test_large_products_get_large_tiles_whose_stores_are_hidden():
    config = chosen(16384, 16384, 2048)
    assert (config.rows, config.columns, config.sharers, config.defers) == (128, 256, 2, True)


@pytest.mark.parametrize(("m", "n"), [(1536, 1536), (2560, 2560), (384, 6144), (1100, 4096), (256, 4096)])
def test_the_last_wave_is_nearly_full(m, n):
    config = chosen(m, n, 8192)
    waves = math.prod(config.tiles(m, n)) / config.clusters_at_once(SM_COUNT)
    assert waves / math.ceil(waves) > 0.9


def test_few_tiles_share_a_long_k():
    assert chosen(256, 256, 4096).splits > 2
    assert choose(Problem(1, 64, 64, 2**20), SM_COUNT, SHARED_BYTES)[1] == SM_COUNT


def test_an_epilogue_hides_behind_the_other_consumers_products():
    assert chosen(16384, 4096, 512, has_epilogue=True).turns
