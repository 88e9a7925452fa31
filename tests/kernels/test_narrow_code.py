"""Narrow transport's kernels compile with the real compiler, to code that is right between separate GPUs."""

import re

import pytest
from kernel_tools import compiler_folders, run
from test_kernel_code import check_arithmetic, check_scopes

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

FUSED = ["bfloat16_as_float8", "bfloat16_as_int8", "float32_as_bfloat16", "float32_as_float8", "float32_as_int8"]
SAMPLE = (FUSED[0], 90)
OTHERS = [(name, arch) for name in [*FUSED, "narrow_steps"] for arch in (75, 90, 100) if (name, arch) != SAMPLE]


@pytest.mark.parametrize(("name", "arch"), [SAMPLE, *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)])
def test_each_kernel_rounds_as_the_host_does_and_has_system_scope(name, arch, tmp_path):
    run(("covey_kernel_write_ptx", name, arch, str(tmp_path / "kernel.ptx")))
    ptx = re.sub(r"//.*", "", (tmp_path / "kernel.ptx").read_text())
    check_arithmetic(ptx)
    if name in FUSED:
        check_scopes(ptx)
    assert ("e4m3x2" in ptx) == (arch >= 90 and name.endswith(("float8", "steps")))
