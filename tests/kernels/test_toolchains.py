"""The device library serves other compilers: as files that Covey writes, and as the source that it installs."""

import concurrent.futures
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from kernel_tools import ROOT, TIMEOUT, compiler_folders, environment_with, package_files, run

import covey

SOURCE, LTO_IR, PTX, CUBIN, BITCODE = range(5)
INCLUDE = Path(covey.include_dir())
CLANG = next(filter(None, map(shutil.which, ["clang", *(f"clang-{number}" for number in range(40, 16, -1))])), None)
NVCC = next(
    filter(
        None, [shutil.which("nvcc"), shutil.which("/usr/local/cuda/bin/nvcc"), *package_files("nvidia", "*/bin/nvcc")]
    ),
    None,
)

pytestmark = pytest.mark.timeout(300)
needs_nvrtc = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="it needs nvcc, from a toolkit or from the wheel nvidia-cuda-nvcc")


def write(kind, path, arch=90, flags=0, **settings):
    return run(("covey_device_library_write", arch, kind, flags, str(path)), **settings)


def call(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@needs_nvrtc
@pytest.mark.usefixtures("cache")
def test_the_written_ir_and_source_define_the_library(tmp_path):
    write(LTO_IR, tmp_path / "library.ltoir")
    write(SOURCE, tmp_path / "library.cu")
    write(SOURCE, tmp_path / "checked.cu", flags=1)
    assert "#include" not in (tmp_path / "library.cu").read_text()
    assert "#define COVEY_DEVICE_CHECKED" in (tmp_path / "checked.cu").read_text()
    # Covey adds its own library to every link, so one more that is whole and valid collides with it.
    for name in ("library.ltoir", "library.cu"):
        with pytest.raises(covey.CompileError, match=r"(?s)could not link.*covey_.*multiply defined"):
            covey.Kernel(["__global__ void k() {}", tmp_path / name], "k").compile(90)


def test_a_bad_request_is_refused_and_keeps_the_file(tmp_path):
    path = tmp_path / "kept"
    path.write_text("as it was")
    assert "not as kind 3" in write(CUBIN, path, succeeds=False)
    assert "sm_75" in write(SOURCE, path, arch=9, succeeds=False)
    assert "PATH has no clang" in write(BITCODE, path, succeeds=False, PATH=tmp_path)
    assert "No such file" in write(SOURCE, tmp_path / "absent/file", succeeds=False)
    assert path.read_text() == "as it was"


@needs_nvrtc
@pytest.mark.skipif(not CLANG, reason="it needs clang 17 or later")
@pytest.mark.usefixtures("cache")
def test_bitcode_links_into_a_kernel_that_clang_compiles(tmp_path):
    write(BITCODE, tmp_path / "library.bc")
    assert (tmp_path / "library.bc").read_bytes()[:4] == b"BC\xc0\xde"
    options = ["--cuda-device-only", "--cuda-gpu-arch=sm_90", "--cuda-feature=+ptx81", "-nocudainc", "-nocudalib"]
    options += ["-include", ROOT / "kernels/covey_clang.cuh", "-D__global__=__attribute__((global))", "-I", INCLUDE]
    options += ["-D__grid_constant__="]
    options += [
        "-Xclang",
        "-mlink-builtin-bitcode",
        "-Xclang",
        tmp_path / "library.bc",
        "-std=c++17",
        "-O2",
        "-w",
        "-S",
    ]
    ptx = call(CLANG, "-xcuda", *options, ROOT / "tests/kernels/abi/version_1.cu", "-o", "-")
    assert "ld.acquire.sys" in ptx
    assert ".extern .func" not in ptx
    covey.Kernel(ptx, "version_1").compile(90)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The example, built in both ways at once. NVIDIA's wheel of nvcc cannot find the libnvvm that -dlto needs."""
    folder = tmp_path_factory.mktemp("nvcc")
    library = Path(covey.library_path())
    toolkit = Path(NVCC).resolve().parents[1]
    modes = {"separate": [], "lto": ["-dlto"]}
    if (toolkit / "lib/libnvvm.so.4").exists() and not (toolkit / "nvvm/lib64").exists():
        del modes["lto"]
    arch = "native" if os.path.exists("/dev/nvidiactl") else "sm_90"
    words = [f"-arch={arch}", "-std=c++17", "-rdc=true", f"-I{INCLUDE}", ROOT / "examples/nvcc/neighbours.cu"]
    words += [INCLUDE / "covey_device_library/covey_device.cu", f"-L{toolkit}/lib", f"-L{library.parent}"]
    words += [f"-l:{library.name}", "-Xlinker", f"-rpath={library.parent}"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda mode: call(NVCC, *modes[mode], *words, "-o", folder / mode), modes))
    return {mode: folder / mode for mode in modes}


def program_for(programs, mode):
    return programs.get(mode) or pytest.skip("this nvcc has no nvvm/lib64/libnvvm.so for -dlto")


@needs_nvcc
@pytest.mark.parametrize("mode", ["separate", "lto"])
def test_nvcc_builds_a_program(programs, mode):
    assert b"greet_next" in program_for(programs, mode).read_bytes()


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["separate", "lto"])
def test_a_program_from_nvcc_runs(programs, mode):
    output = call(program_for(programs, mode), env=environment_with(COVEY_TIMEOUT="30s"))
    assert sorted(output.splitlines()) == ["rank 0 received 101", "rank 1 received 100"]
