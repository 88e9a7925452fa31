"""The multicast kernels compile everywhere, and have multimem instructions where the GPU has them."""

import re

import pytest
from kernel_tools import compiler_folders, run

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_multimem_is_used_from_sm_90_on(arch, tmp_path):
    path = tmp_path / "kernel.ptx"
    run(
        ("covey_kernel_precompile", "multicast", arch, str(tmp_path)),
        ("covey_kernel_write_ptx", "multicast", arch, str(path)),
    )
    text = path.read_text()
    found = set(re.findall(r"\bmultimem\.[\w.:]+", text))
    assert ".entry covey_multicast(" in text
    assert ("fence.proxy.alias" in text) == (arch >= 90)
    # A load and a reduce for each of 4 float sums and 16 forms for integers, and a store.
    assert len(found) == (2 * 20 + 1 if arch >= 90 else 0)
    assert all(".relaxed.sys.global." in instruction for instruction in found)
