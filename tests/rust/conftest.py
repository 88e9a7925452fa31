import shutil

import pytest
from crates import NO_CARGO, Cargo


@pytest.fixture(scope="session")
def cargo():
    if not shutil.which("cargo"):
        pytest.skip(NO_CARGO)
    return Cargo()
