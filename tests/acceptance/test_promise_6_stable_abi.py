"""Exports are versioned, and structs carry their size. `make lint` compares the ABI with its record."""

import subprocess

import numpy as np
import pytest
from harness.placements import placed

import covey
from covey.ffi import FUNCTIONS, check, ffi, handle, lib


def test_the_package_exports_exactly_the_header_and_all_with_a_version():
    lines = subprocess.check_output(["nm", "-D", "--defined-only", covey.library_path()], text=True).splitlines()
    exports = [name.partition("@@") for _, kind, name in map(str.split, lines) if kind != "A"]
    assert {name for name, _, _ in exports} == set(FUNCTIONS)
    assert all(version.startswith("COVEY_") for _, _, version in exports)


def call_with_other_sizes(me):
    x = me.put(np.ones(4, np.int32))
    pointer = ffi.cast("void *", x.address if me.device is not None else x.ctypes.data)
    known = ffi.sizeof("covey_options")

    def call(size, beyond):
        memory = np.zeros(known + 64, np.uint8)
        memory[min(size, known) :] = beyond
        options = ffi.cast("covey_options *", memory.ctypes.data)
        options.size, options.stream = size, ffi.cast("void *", me.stream or 0)
        check(lib.covey_all_reduce(handle(me.comm), pointer, pointer, 4, lib.COVEY_INT32, lib.COVEY_SUM, options))

    call(ffi.offsetof("covey_options", "request"), 0xFF)
    call(known + 64, 0)
    with pytest.raises(ValueError):
        call(known + 64, 1)  # it asks for something that this release cannot do
    assert me.get(x).tolist() == [4] * 4


@placed(host="processes", simulator="own", gpu="mps")
def test_options_of_an_earlier_or_a_later_release_are_understood(run):
    run(2, call_with_other_sizes)
