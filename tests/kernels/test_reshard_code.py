"""The reshard kernels compile with NVIDIA's compilers, and move sixteen bytes at a time."""

import re

import pytest
from kernel_tools import compiler_folders, run

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")


@pytest.mark.parametrize("arch", [90, *(pytest.param(arch, marks=pytest.mark.slow) for arch in (75, 100))])
@pytest.mark.parametrize("name", ["reshard", "reshard_copy"])
def test_it_compiles_to_wide_accesses(name, arch, tmp_path):
    path = tmp_path / "kernel.ptx"
    run(("covey_kernel_write_ptx", name, arch, str(path)))
    for opcode in ("ld", "st"):
        assert len(re.findall(rf"\b{opcode}\.global\.c[gs]\.v4\.[ub]32", path.read_text())) >= 4
