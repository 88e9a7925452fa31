import importlib.util

import pytest
from torch_ranks import Ranks


@pytest.fixture(scope="session")
def lasting_ranks(tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    made = Ranks(tmp_path_factory.mktemp("ranks"))
    yield made
    made.close()


@pytest.fixture(scope="module")
def ranks(lasting_ranks):
    """Those on a GPU end with their file, since other files need the card's memory."""
    yield lasting_ranks
    lasting_ranks.leave_gpu()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
