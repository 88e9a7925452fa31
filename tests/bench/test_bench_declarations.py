"""The harness's own declarations of CUDA and NCCL agree with the real headers."""

import os
import subprocess
from pathlib import Path

import pytest

from covey.bench import machine

BENCH = Path(__file__).parents[2] / "bench"
CHECK = """
#include <{header}>
#include "{name}_api.h"
#define FUNCTION(result, name, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name);
#define CONSTANT(name, value) _Static_assert(name == value, #name);
BENCH_{table}_FUNCTIONS(FUNCTION)
BENCH_{table}_CONSTANTS(CONSTANT)
"""


@pytest.mark.parametrize(
    ("name", "headers"),
    [("cuda", ["cuda.h"]), ("nccl", ["nccl.h", "cuda_runtime.h", "crt/host_config.h"])],
)
def test_declarations_match_the_real_header(name, headers):
    homes = [os.environ.get("NCCL_HOME", "/usr"), os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    directories = [*machine.wheel_directories("include"), *(Path(home, "include") for home in homes)]
    for header in headers:
        if not any((directory / header).exists() for directory in directories):
            pytest.skip(f"{header} is not installed")
    source = CHECK.format(header=headers[0], name=name, table=name.upper())
    command = ["cc", "-fsyntax-only", "-xc", f"-I{BENCH}", *(f"-I{directory}" for directory in directories), "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True, timeout=60)
    assert compiled.returncode == 0, compiled.stderr
