"""The norm's kernels compile with the real compiler, to code that is right between separate GPUs."""

import re

import pytest
from kernel_tools import compiler_folders, run
from test_kernel_code import check_arithmetic, check_scopes

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

METHODS = [kind + method for kind in ("", "regular_") for method in ("one_hop", "two_hops", "pair", "large")]
SAMPLE = ("norm_regular_two_hops_bfloat16", 90)
OTHERS = [
    (f"norm_{method}_{name}", arch)
    for method in [*METHODS, "quick", "quick_pair", "local"]
    for name, arch in (("bfloat16", 75), ("bfloat16", 90), ("float16", 100), ("float32", 80))
]


@pytest.mark.parametrize(
    ("name", "arch"), [SAMPLE, *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS if each != SAMPLE)]
)
def test_each_kernel_rounds_as_the_host_does_and_has_system_scope(name, arch, tmp_path):
    run(("covey_kernel_write_ptx", name, arch, str(tmp_path / "kernel.ptx")))
    ptx = re.sub(r"//.*", "", (tmp_path / "kernel.ptx").read_text())
    check_arithmetic(ptx)
    assert "sqrt.rn.f32" in ptx and "approx" not in ptx
    if "local" not in name:
        check_scopes(ptx)
