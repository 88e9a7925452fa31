import collections

import pytest
from harness.pool import Pool


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    """Processes that import JAX once. There is a pool for each key, since they cannot change their devices."""
    made = collections.defaultdict(lambda: Pool(tmp_path_factory.mktemp("pool")))
    yield made
    for pool in made.values():
        pool.close()
