"""The layer's declarations and exports are those of the NCCL in NVIDIA's wheel."""

import re
import shutil
from pathlib import Path

import pytest
from nccl_tools import run

from covey import _nccl

OURS = Path(__file__).parents[2] / "bindings/nccl/interface.h"
# All that nccl.h takes from CUDA's headers.
CUDA = """
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
"""
# They guard the header, or only size an enum.
NOT_INTERFACE = {"NCCL_H_", "ncclNumOps_dummy", "ncclRedOp_dummy_t"}

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("nm")), reason="needs cc and nm")


class Header:
    """What nccl.h declares, found in its text, so that nothing depends on a list of ours."""

    def __init__(self, path, folder):
        self.path, self.folder = path, folder
        for name in ("cuda_runtime.h", "cuda_fp16.h"):
            (folder / name).write_text("#pragma once" + CUDA if name == "cuda_runtime.h" else "")
        self.flags = ("-DNCCL_OS_LINUX", f"-I{folder}", "-w")
        text = run("cc", "-E", "-dD", *self.flags, "-x", "c", str(path))
        pieces = re.split(r'^# \d+ "(.*)".*$', text, flags=re.M)
        text = "".join(piece for name, piece in zip(pieces[1::2], pieces[2::2], strict=True) if name == str(path))
        self.macros = [name for name in re.findall(r"^#define (\w+) ", text, re.M) if name not in NOT_INTERFACE]
        code = re.sub(r"^#.*|__attribute__ \(\(deprecated.*", "", text, flags=re.M)
        self.types = sorted(set(re.findall(r"\b(nccl\w+);", re.sub(r"\([^()]*\)", "()", code))) - NOT_INTERFACE)
        self.values = [
            name
            for body in re.findall(r"enum \{(.*?)\}", code, re.S)
            for name in re.findall(r"(\w+)\s*=", body)
            if name not in NOT_INTERFACE
        ]
        self.functions = re.findall(r"(ncclResult_t|const char\*|void)\s+(nccl\w+)\((.*?)\);", code, re.S)
        self.members = {}
        for body, name in re.findall(r"typedef struct \w* ?\{((?:[^{}]|\{[^{}]*\})*)\} (\w+);", code):
            flat = re.sub(r"\{([^{}]*)\} (\w+);", lambda inner: re.sub(r"(\w+);", rf"{inner[2]}.\1;", inner[1]), body)
            self.members[name] = re.findall(r"([\w.]+)(?:\[\d+\])?;", flat)

    def output(self, header, body):
        program = self.folder / "program"
        source = f'#include <stdio.h>\n#include "{header}"\nint main(void) {{\n{body}\n}}\n'
        run("cc", *self.flags, "-x", "c", "-o", str(program), "-", text=source)
        return run(str(program)).splitlines()


@pytest.fixture(scope="module")
def theirs(wheel, tmp_path_factory):
    return Header(wheel / "include/nccl.h", tmp_path_factory.mktemp("interface"))


def show(expression):
    return f'printf("%s = %.17g\\n", "{expression}", (double)({expression}));'


def compare(theirs, lines):
    expected = theirs.output(theirs.path, "\n".join(lines))
    assert len(expected) == len(lines)
    assert theirs.output(OURS, "\n".join(lines)) == expected


def test_enum_values_and_macros_are_equal(theirs):
    assert {"ncclTimeout", "ncclMaxRedOp", "NCCL_ENCRYPTION_MODE_PSK"} <= set(theirs.values)
    assert {"NCCL_API_MAGIC", "NCCL_UNDEF_FLOAT", "NCCL_COMM_NULL"} <= set(theirs.macros)
    special = {
        "NCCL_COMM_NULL": "(size_t)NCCL_COMM_NULL",
        "NCCL_CONFIG_UNDEF_PTR": "(size_t)NCCL_CONFIG_UNDEF_PTR",
        "NCCL_SUFFIX": "sizeof NCCL_SUFFIX",
        "NCCL_PATCH": "NCCL_VERSION_CODE - NCCL_PATCH",  # any 2.32 will do
        "NCCL_VERSION_CODE": "NCCL_VERSION_CODE / 100",
    }
    macros = [special.get(name, name) for name in theirs.macros if not name.endswith("_INITIALIZER")]
    versions = ["NCCL_VERSION(2, 8, 4)", "NCCL_VERSION(2, 9, 6)", "NCCL_VERSION(3, 0, 1)"]
    compare(theirs, [show(each) for each in (*theirs.values, *macros, *versions)])


def test_types_have_the_same_layout(theirs):
    assert {"ncclComm_t", "ncclUniqueId", "ncclRedOp_t", "ncclParamHandle_t"} <= set(theirs.types)
    assert "val.raw" in theirs.members["ncclConfigExt_t"] and "nvlsHostMode" in theirs.members["ncclConfig_t"]
    lines = [show(f"{measure}({name})") for name in theirs.types for measure in ("sizeof", "_Alignof")]
    for name, members in theirs.members.items():
        for member in members:
            field = f"(({name} *)0)->{member}"
            kind = f"_Generic({field}, int: 1, unsigned: 2, unsigned long: 3, float: 4, const char *: 5, default: 0)"
            lines += [show(f"offsetof({name}, {member})"), show(f"sizeof({field})"), show(kind)]
    compare(theirs, lines)


def test_initializers_give_the_same_values(theirs):
    structs = {
        "NCCL_CONFIG_INITIALIZER": "ncclConfig_t",
        "NCCL_COLLCONFIG_INITIALIZER": "ncclCollConfig_t",
        "NCCL_SIM_INFO_INITIALIZER": "ncclSimInfo_t",
        "NCCL_ENCRYPTION_CONFIG_INITIALIZER": "ncclEncryptionConfig_t",
    }
    assert set(structs) == {name for name in theirs.macros if name.endswith("_INITIALIZER")}
    lines = [
        show(f"(long)(({name}){macro}).{member}" + " / 100" * (member == "version"))
        for macro, name in structs.items()
        for member in theirs.members[name]
    ]
    compare(theirs, lines)


def test_prototypes_are_compatible(theirs):
    assert {"ncclAllReduce", "ncclGetLastError", "ncclResetDebugInit"} <= {name for _, name, _ in theirs.functions}
    lines = []
    for result, name, parameters in theirs.functions:
        pointer = f"{result} (*)({' '.join(parameters.split()) or 'void'})"
        lines.append(show(f"_Generic(&{name}, {pointer}: 1, default: 0)"))
    assert [line for line in theirs.output(OURS, "\n".join(lines)) if not line.endswith("= 1")] == []


def exports(library):
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", str(library)).splitlines()}


def test_exports_are_equal(wheel):
    assert exports(_nccl.path()) == exports(wheel / "lib/libnccl.so.2")
