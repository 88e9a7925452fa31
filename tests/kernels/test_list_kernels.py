"""The kernels for lists compile with the real compiler, to code that is right between separate GPUs."""

import re

import pytest
from kernel_tools import compiler_folders, run
from test_kernel_code import check_arithmetic, check_scopes

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

FUSED = ["all_gather_list", "reduce_scatter_list"]
CASES = [
    pytest.param(name, arch, marks=[pytest.mark.slow] * ((name, arch) != ("reduce_scatter_list", 90)))
    for name in [*FUSED, "list_copy"]
    for arch in (75, 90, 100)
]


@pytest.mark.parametrize(("name", "arch"), CASES)
def test_each_kernel_rounds_as_the_host_does_and_has_system_scope(name, arch, tmp_path):
    run(("covey_kernel_write_ptx", name, arch, str(tmp_path / "kernel.ptx")))
    ptx = re.sub(r"//.*", "", (tmp_path / "kernel.ptx").read_text())
    assert ".entry" in ptx
    check_arithmetic(ptx)
    if name in FUSED:
        check_scopes(ptx)
