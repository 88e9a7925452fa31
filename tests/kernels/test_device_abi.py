"""LTO-IR that was made against an earlier covey_device.h links with today's library."""

import re

import pytest
from kernel_tools import ROOT, compiler_folders

import covey

STORED = ROOT / "tests/kernels/abi"
HEADER = (ROOT / "bindings/ir/covey_device.h").read_text()


def test_a_stored_kernel_calls_every_function():
    declared = set(re.findall(r"^COVEY_DEVICE_API [^;(]*?(\w+)\(", HEADER, flags=re.M))
    called = set(re.findall(r"\b(covey_device_\w+)\(", "".join(path.read_text() for path in STORED.glob("*.cu"))))
    assert len(declared) > 70
    assert called == declared
    for source in STORED.glob("*.cu"):
        assert len(list(STORED.glob(f"{source.stem}.cuda*.ltoir"))) >= 2


@pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")
@pytest.mark.parametrize("path", sorted(STORED.glob("*.ltoir")), ids=lambda path: path.stem)
def test_stored_ir_links(cache, path):
    name, cuda, _ = path.name.split(".")
    covey.Kernel("__global__ void k() {}", "k").compile(90)
    linker = re.search(r"cuda\d+", next(cache.glob("user_k-*")).name)[0]
    if linker < cuda:
        pytest.skip(f"the linker is of {linker}")
    # Between them, the two files also cover the checked library and the oldest GPU.
    checked, arch = (False, 90) if linker == cuda else (True, 75)
    assert covey.Kernel(path, name, checked=checked).cubin(arch)[:4] == b"\x7fELF"
