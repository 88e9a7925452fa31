"""The check of layers refuses each kind of include that points upward."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[2] / ".ci/check_layers.py"


@pytest.mark.parametrize(
    ("path", "line", "fault"),
    [
        ("libcore/comm/a.c", '#include "transport/tcp.h"', None),
        ("libcore/comm/a.c", "#include <sys/mman.h>", None),
        ("libcore/comm/a.c", '#include "collective/engine.h"', "collective/ is not below comm/"),
        ("libcore/comm/a.c", '#include "libcore/api/group.h"', "api/ is not below comm/"),
        ("libcore/cpu/a.h", '#include "cuda/driver.h"', "cuda/ is not below cpu/"),
        ("libcore/base/a.c", '#include "../api/group.h"', "write the path from libcore/"),
        ("libcore/extra/a.c", "", "extra/ is not a layer"),
        ("libcore/model/a.c", '#include "kernels/norm_arguments.h"', None),
        ("libcore/model/a.c", '#include "kernels/large.cuh"', "only its *_arguments.h"),
        ("libcore/api/a.c", '#include "bindings/nccl/comm.h"', "includes no binding"),
        ("bindings/nccl/a.c", '#include "comm.h"', None),
        ("bindings/nccl/a.c", '#include "../../libcore/comm/comm.h"', "only the core's public headers"),
        ("bindings/python/extension/a.pxd", 'cdef extern from "base/error.h":', "only the core's public headers"),
        ("bindings/ir/a.cuh", '#include "packet.cuh"', None),
        ("bindings/ir/a.cuh", '#include "large.cuh"', "kernels/ is not below the device library"),
    ],
)
def test_an_include_may_only_point_downward(tmp_path, path, line, fault):
    for name, text in (path, line), ("kernels/large.cuh", ""):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, CHECK, tmp_path], capture_output=True, text=True)
    assert done.returncode == (fault is not None), done.stderr
    assert fault is None or (done.stderr.startswith(f"{path}:") and fault in done.stderr)
