"""The caller's code, with the real compiler: what is cached, what errors say, and what linking leaves."""

import re
import subprocess
import sys

import pytest
from kernel_tools import ROOT, TIMEOUT, compiler_folders, environment_with, package_files

import covey

pytestmark = [
    pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink"),
    pytest.mark.usefixtures("cache"),
]

STORE = "__global__ void store(int *out) { *out = VALUE; }"
ARITHMETIC = """
#include <covey_device.h>
__global__ void mix(float *x, void *const *outputs, const void *const *inputs)
{
    x[0] = x[1] * x[2] + x[3] / x[4];
    covey_device_reduce_copy(outputs, 1, inputs, 2, 9, COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM, COVEY_DEVICE_WARP, 0, 0);
}"""


def error_of(source, name, **options):
    with pytest.raises(covey.CompileError) as caught:
        covey.Kernel(source, name, **options).compile(90)
    return str(caught.value)


def entries(cache):
    return list(cache.glob("user_*"))


def test_ranks_compile_once_and_a_hit_loads_no_compiler(cache):
    script = f"import covey; covey.Kernel({STORE!r}, 'store', options=['-DVALUE=1']).compile(90)"
    settings = {"env": environment_with(COVEY_CACHE_DIR=cache), "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script], **settings) for _ in range(3)]
    logs = [rank.communicate(timeout=TIMEOUT)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0, 0], logs
    assert sum("compiled user_store" in log and "for too long" not in log for log in logs) == 1
    assert subprocess.run([sys.executable, "-c", script], **settings, timeout=TIMEOUT, check=True).stderr == ""


@pytest.mark.parametrize(
    ("include", "options"),
    [
        ('#include "outer.h"', ["-I{}"]),
        ("  #  include <outer.h>", ["-I", "{}"]),
        ("", ["--include-path={}", "--pre-include=outer.h"]),
        ('#include "{}/outer.h"', []),
    ],
)
def test_a_changed_header_is_compiled_again(cache, tmp_path, include, options):
    (tmp_path / "inner").mkdir()
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner/packet.cuh"\n')
    cubins = []
    for value in (1, 2, 1):
        (tmp_path / "inner/packet.cuh").write_text(f'#if 0\n#include "../outer.h"\n#endif\n#define VALUE {value}\n')
        source = f"{include.format(tmp_path)}\n{STORE}"
        cubins.append(covey.Kernel(source, "store", options=[word.format(tmp_path) for word in options]).cubin(90))
    assert cubins[0] == cubins[2] != cubins[1]
    assert len(entries(cache)) == 2


def test_a_header_that_a_macro_names_is_not_cached_and_covey_hides_none(cache, tmp_path):
    source = f'#define NAME "packet.cuh"\n#include NAME\n{STORE}'
    cubins = set()
    for value in (1, 2):
        (tmp_path / "packet.cuh").write_text(f"#define VALUE {value}\n")
        cubins.add(covey.Kernel(source, "store", options=[f"-I{tmp_path}"]).cubin(90))
    assert len(cubins) == 2
    assert entries(cache) == []


def test_names_stay_out_of_file_names(cache, tmp_path):
    path = tmp_path / 'a "b" $(c) %s.cu'
    path.write_text("namespace space { template <int N> __global__ void fill(int *out) { *out = N; } }")
    covey.Kernel(path, "space::fill<8 / 2>").compile(90)
    (entry,) = entries(cache)
    assert re.fullmatch(r"user_fill-sm90-cuda\d+-[0-9a-f]+\.v1", entry.name)


def test_an_error_shows_its_line_after_any_number_of_warnings(tmp_path):
    path = tmp_path / "mine.cu"
    noise = "".join(f"__device__ void noisy_{i}() {{ int unused; }}\n" for i in range(60))
    faults = "".join(f"    out[{i}] = missing_{i};\n" for i in range(60))
    path.write_text(f"{noise}__global__ void broken(int *out) {{\n{faults}}}\n")
    message = error_of(path, "broken")
    assert f"{path}(62): error" in message
    assert "out[0] = missing_0;" in message
    assert re.search(r"\(and \d+ more\)$", message)
    assert "warning" not in message


def test_an_error_in_a_long_line_shows_that_part():
    message = error_of(
        f"__global__ void k(int *p) {{ {'p[0] = 1; ' * 400} p[1] = missing; {'p[2] = 3; ' * 400} }}", "k"
    )
    assert "missing" in message.splitlines()[1]
    assert len(message) < 600


@pytest.mark.parametrize("form", ["source", "ir", "ptx"])
def test_a_missing_entry_lists_the_kernels(form):
    source = 'extern "C" __global__ void first() {}\n__global__ void second(int) {}\n__device__ void third() {}'
    kernel = covey.Kernel(source, "first")
    message = error_of({"source": source, "ir": kernel.ir(90), "ptx": kernel.ptx(90)}[form], "third")
    assert re.search(r'named "third".* kernels are .*first', message)
    assert ("_Z6secondi" in message) == (form != "ptx")


def test_code_that_cannot_link_says_why():
    ir = covey.Kernel("__global__ void k() {}", "k").ir(90)
    undefined = error_of('extern "C" __device__ int absent(); __global__ void k(int *p) { *p = absent(); }', "k")
    assert "absent" in undefined
    assert "nothing defines" in undefined
    assert "not valid LTO-IR" in error_of(b"\0\1 garbage" * 20, "k")
    assert "could not link" in error_of(ir[:200], "k")
    assert "newer CUDA" in error_of(ir[:4] + b"\x01\xff\x02\xff" + ir[8:], "k")  # the versions in its header
    assert "newer CUDA" in error_of(".version 99.0\n.target sm_90\n.address_size 64\n.visible .entry k() { ret; }", "k")
    assert "--no-such" in error_of("__global__ void k() {}", "k", options=["--no-such"])


def test_sources_and_ir_link_together_in_any_order():
    helper = covey.Kernel("__device__ int seven() { return 7007; }\n__global__ void other() {}", "other").ir(90)
    add = "// for the kernel\n__device__ int add(int a) { return a + 1; }"
    main = "__device__ int seven(), add(int);\n__global__ void kernel(int *out) { *out = add(seven()); }"
    for pieces in ([helper, add, main], [main, add, helper]):
        assert "7008" in covey.Kernel(pieces, "kernel").ptx(90)
    assert "7008" in covey.Kernel([helper, add, covey.Kernel(main, "kernel").ir(90)], "kernel").ptx(90)
    with pytest.raises(covey.CompileError, match='"misspelt" is undefined'):
        covey.Kernel(main, "misspelt").ir(90)
    assert b"_Z5otherv" in covey.Kernel(helper, "other").cubin(90)


def test_floating_point_options_are_the_callers_and_leave_the_library_alone():
    def arithmetic(*options):
        ptx = covey.Kernel(ARITHMETIC, "mix", options=options).ptx(90)
        return set(re.findall(r"\b((?:fma|div|add)\.[\w.]+)\.f32", ptx))

    assert arithmetic() == {"div.rn", "fma.rn", "add.rn"}
    assert arithmetic("--fmad=false") == {"div.rn", "add.rn"}
    assert arithmetic("--use_fast_math") == {"div.approx.ftz", "fma.rn.ftz", "add.rn"}


def test_options_may_choose_a_variant_of_the_architecture():
    kernel = covey.Kernel('__global__ void k() { asm("wgmma.fence.sync.aligned;"); }', "k", options=["-arch=sm_90a"])
    kernel.compile(90)
    with pytest.raises(ValueError, match="ask for sm_90"):
        kernel.compile(80)


@pytest.mark.skipif(not package_files("nvidia", "*/include/cuda_fp16.h"), reason="it needs nvidia-cuda-runtime")
def test_nvidias_headers_are_found():
    includes = "".join(f"#include <cuda_{name}.h>\n" for name in ("fp16", "bf16", "fp8"))
    body = "__global__ void k(__half *a, __nv_bfloat16 *b, __nv_fp8_e4m3 *c) { *a = float(*b) + float(*c); }"
    covey.Kernel(includes + body, "k").compile(90)


@pytest.mark.parametrize("inline", [False, True], ids=["linked", "inline"])
def test_a_kernel_keeps_only_the_slow_paths_as_calls(inline):
    ptx = covey.Kernel(ROOT / "examples/kernels/one_shot.cu", "one_shot", inline=inline).ptx(90)
    functions = set(re.findall(r"\.func\s+(?:\([^)]*\)\s*)?([\w$]+)", ptx))
    assert "covey_library_wait_for_peers" in functions
    assert [name for name in functions if name.startswith("covey_device_") or "wait_in_call" in name] == []
