import importlib.util
import re
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def wheel():
    """The folder of NVIDIA's NCCL."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not spec:
        pytest.skip("needs the wheel nvidia-nccl-cu13")
    folder = Path(next(iter(spec.submodule_search_locations)))
    code = int(re.search(r"define NCCL_VERSION_CODE (\d+)", (folder / "include/nccl.h").read_text())[1])
    if code // 100 != 232:
        pytest.skip(f"the layer has the interface of NCCL 2.32, and the wheel's version is {code}")
    return folder
