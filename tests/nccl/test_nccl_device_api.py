"""The host entry points of the device API are declared, and compute, as in the NCCL in NVIDIA's wheel."""

import re
import shutil
from pathlib import Path

import pytest
from nccl_tools import run

from covey import _nccl

OURS = Path(__file__).parents[2] / "bindings/nccl/device_api.h"
# All that NCCL's headers take from CUDA's, in C.
CUDA = """
#pragma once
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
typedef int CUmemLocationType;
"""
STRUCTS = (
    "ncclCommProperties",
    "ncclTeam",
    "ncclMultimemHandle",
    "ncclDevResourceRequirements",
    "ncclLsaBarrierHandle",
    "ncclGinBarrierHandle",
    "ncclLLA2AHandle",
)
# NCCL's library exports these, but its headers declare them only for Windows.
UNDECLARED = {"ncclGinOutboxCreateRequirement", "ncclGinInboxA2ACreateRequirement"}

REQUIREMENTS = """
for (int a = 0; a < 40; a += 13) for (int b = 1; b < 30; b += 7) for (int which = 0; which < 3; which++) {
    const ncclTeam_t team = {b, 0, 1};
    unsigned handle[2] = {77, 77};
    ncclDevResourceRequirements_t needs;
    __builtin_memset(&needs, 1, sizeof needs);
    printf("%d ", which == 0 ? ncclLsaBarrierCreateRequirement(team, a, (void *)handle, &needs)
                : which == 1 ? ncclGinBarrierCreateRequirement(NULL, team, a, (void *)handle, &needs)
                             : ncclLLA2ACreateRequirement(a, b, (void *)handle, &needs));
    printf("%u %u %zu %zu %d %d %d %d %d %d %d\\n", handle[0], handle[1], needs.bufferSize, needs.bufferAlign,
           needs.ginSignalCount, needs.ginCounterCount, needs.outBufferHandle == handle,
           needs.outGinSignalStart == handle, !needs.outGinCounterStart, !needs.next, ncclLLA2ACalcSlots(a, b));
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")


@pytest.fixture
def output(wheel, tmp_path):
    for name, text in {"cuda_runtime.h": CUDA, "cuda_fp16.h": "", "cuda.h": ""}.items():
        (tmp_path / name).write_text(text)

    def compile_and_run(header, body, *linking):
        source = f'#include <stdio.h>\n#include <stdbool.h>\n#include "{header}"\nint main(void) {{\n{body}\n}}\n'
        program = str(tmp_path / "program")
        flags = ("-w", "-DNCCL_OS_LINUX", f"-I{tmp_path}", f"-I{wheel}/include")
        run("cc", *flags, "-o", program, "-x", "c", "-", "-x", "none", *linking, text=source)
        return run(program).splitlines()

    return compile_and_run


def show(expression):
    return f'printf("%s = %ld\\n", "{expression}", (long)({expression}));'


def without_comments(path):
    return re.sub(r"//.*|/\*(?s:.*?)\*/", "", path.read_text())


def test_structs_and_enums_are_equal(wheel, output):
    folder = wheel / "include/nccl_device"
    headers = [folder / "host.h", folder / "core.h", *(folder / "impl").glob("*__types.h")]
    text = "".join(map(without_comments, headers))
    lines = []
    for name in STRUCTS:
        members = re.findall(r"(\w+)(?:\[\d+\])?[;,]", re.search(rf"struct {name} \{{(.*?)\}}", text, re.S)[1])
        assert members
        lines += [show(f"sizeof({name}_t)"), show(f"_Alignof({name}_t)")]
        for member in members:
            lines += [show(f"offsetof({name}_t, {member})"), show(f"sizeof((({name}_t *)0)->{member})")]
    lines += [show(value) for value in re.findall(r"(NCCL_\w+) = \d", OURS.read_text())]
    initial = "((ncclCommProperties_t)NCCL_COMM_PROPERTIES_INITIALIZER)"
    lines += [show(f"{initial}.{member}") for member in ("size", "magic", "version / 100")]
    theirs = output("nccl_device.h", "\n".join(lines))
    assert len(theirs) == len(lines) and output(OURS, "\n".join(lines)) == theirs


def test_prototypes_are_compatible(wheel, output):
    text = without_comments(wheel / "include/nccl_device/host.h")
    declared = {
        name: (result, " ".join(parameters.split()))
        for result, name, parameters in re.findall(r"NCCL_EXTERN_C (\w+) (\w+)\(([^=]*?)\);", text)
    }
    del declared["ncclCftBarrierCreateRequirement"]  # NCCL's library does not export it
    assert set(declared) == set(re.findall(r"^\w+ (nccl\w+)\(", OURS.read_text(), re.M))
    lines = [
        show(f"_Generic(&{name}, {result} (*)({parameters}): 1, default: 0)")
        for name, (result, parameters) in declared.items()
        if name not in UNDECLARED
    ]
    answers = output(OURS, "\n".join(["typedef uint32_t ncclCftLeId;", *lines]))
    assert len(answers) == len(lines) and [line for line in answers if not line.endswith("= 1")] == []


def test_requirements_are_those_that_nccl_computes(wheel, output):
    ours, theirs = (
        output(OURS, REQUIREMENTS, str(library), f"-Wl,--disable-new-dtags,-rpath,{library.parent}")
        for library in (Path(_nccl.path()), wheel / "lib/libnccl.so.2")
    )
    assert len(theirs) == 60 and ours == theirs
