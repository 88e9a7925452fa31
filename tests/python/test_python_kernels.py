"""covey.Kernel and the commands for other toolchains, as far as they need no GPU."""

import os
import pickle

import pytest

import covey
from covey._command import main

HELPER = 'extern "C" __device__ int twice(int x) { return 2 * x; }'
SOURCE = """#include "covey_device.h"
#include "step.h"
extern "C" __device__ int twice(int);
extern "C" __global__ void mark(covey_device_comm *comm, int *out) {
    *out = twice(covey_device_rank(comm)) + STEP + MORE;
}
"""


@pytest.fixture
def compilers():
    try:
        covey.Kernel('extern "C" __global__ void empty() {}', "empty").compile(90)
    except covey.UnavailableError as error:
        pytest.skip(str(error))


def test_each_kind_of_source_links_and_pickles(compilers, tmp_path):
    (tmp_path / "step.h").write_text("#define STEP 4000\n")
    (tmp_path / "mark.cu").write_text(SOURCE, "utf-8-sig")
    kernel = covey.Kernel([tmp_path / "mark.cu", HELPER], "mark", options=["-DMORE=321"])
    assert kernel.cubin("sm_90").startswith(b"\x7fELF")
    ptx = pickle.loads(pickle.dumps(kernel)).ptx((9, 0))
    assert "4321" in ptx and "\0" not in ptx
    (tmp_path / "whole.cu").write_text(SOURCE + HELPER)
    ir = covey.Kernel(str(tmp_path / "whole.cu"), "mark", options=["-DMORE=5"]).ir(90)
    assert "4005" in covey.Kernel(ir, "mark").ptx(90)
    for code in (ptx, ptx.encode()):
        assert covey.Kernel(code, "mark").cubin(90).startswith(b"\x7fELF")
    with pytest.raises(ValueError, match="cubin"):
        covey.Kernel(kernel.cubin(90), "mark")


def test_a_compile_error_names_the_file_and_line_and_pickles(compilers, tmp_path):
    (tmp_path / "bad.cu").write_text('extern "C" __global__ void bad() {\n    unheard_of(); // é\n}\n', "utf-8")
    with pytest.raises(covey.CompileError, match=r"(?s)bad\.cu\(2\).*unheard_of") as caught:
        covey.Kernel(tmp_path / "bad.cu", "bad").compile(90)
    assert type(pickle.loads(pickle.dumps(caught.value))) is covey.CompileError


def test_bad_arguments_are_refused_before_a_gpu_is_needed(alone):
    kernel, window = covey.Kernel(HELPER, "twice"), alone.window(1)
    window.free()
    for kind, message, call in [
        (TypeError, "text, a path", lambda: covey.Kernel(5, "name")),
        (TypeError, "name must be a str", lambda: covey.Kernel(HELPER, None)),
        (TypeError, "list of strings", lambda: covey.Kernel(HELPER, "twice", options="-DX")),
        (FileNotFoundError, "absent", lambda: covey.Kernel("absent.cu", "name")),
        (ValueError, "NUL", lambda: covey.Kernel("a\0b", "name")),
        (ValueError, "code", lambda: covey.Kernel([], "name")),
        (ValueError, "such as 90", lambda: kernel.compile("hopper")),
        (ValueError, "grid is 0", lambda: kernel.launch(grid=0)),
        (ValueError, "4 dimensions", lambda: kernel.launch(block=(1, 1, 1, 1))),
        (ValueError, "must be a GPU", lambda: kernel.launch(device="cpu")),
        (TypeError, "argument 2 must be an array", lambda: kernel.launch(alone, "text")),
        (covey.StateError, "freed", lambda: kernel.launch(alone, window)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    alone.barrier()


def test_the_command_says_where_the_headers_are(capsys):
    assert main(["path", "include"]) == 0
    assert {"covey.h", "covey_device.h"} <= set(os.listdir(capsys.readouterr().out.strip()))


def test_the_command_writes_the_device_library(compilers, tmp_path, capsys):
    written = {}
    for options in ([], ["--checked"], ["--format", "source"]):
        assert main(["device-library", "--arch", "90", *options, str(tmp_path / "library")]) == 0
        written[tuple(options)] = (tmp_path / "library").read_bytes()
    assert len(set(written.values())) == 3 and b"covey_device_barrier" in written["--format", "source"]
    assert main(["device-library", "--arch", "90", str(tmp_path / "absent" / "library")]) != 0
    assert "absent" in capsys.readouterr().err
