"""The kernels of the all-to-all with counts in GPU memory compile with the real compiler, and have system scope."""

import re

import pytest
from kernel_tools import compiler_folders, run
from test_kernel_code import check_scopes

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

CASES = [(name, arch) for name in ("all_to_all_dynamic", "all_to_all_dynamic_step") for arch in (90, 75, 100)]


@pytest.mark.parametrize(
    ("name", "arch"), [CASES[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in CASES[1:])]
)
def test_each_kernel_synchronises_with_system_scope(name, arch, tmp_path):
    run(("covey_kernel_write_ptx", name, arch, str(tmp_path / "kernel.ptx")))
    check_scopes(re.sub(r"//.*", "", (tmp_path / "kernel.ptx").read_text()))
