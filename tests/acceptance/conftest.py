import functools

import pytest
from harness.pool import Pool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("pool"))
    yield pool
    pool.close()


@pytest.fixture
def run(pool, placement):
    """run(size, work, settings) calls work(me) on each rank of the test's placement; see Pool.run."""
    return functools.partial(pool.run, placement)
