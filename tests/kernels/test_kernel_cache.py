"""The kernel cache and the search for CUDA's libraries, with the real compiler and a stand-in for the driver."""

import fcntl
import os
import shutil
import subprocess

import pytest
from harness.pool import simulator_environment
from kernel_tools import TIMEOUT, compiler_folders, finish, function_table, run, start

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

NAME = "messages"
BUILD = ("covey_kernel_precompile", NAME, 90, None)
COMPILED = f"compiled {NAME} for"
LOADED = "loaded NVRTC"


@pytest.fixture(scope="module")
def precompiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image") / "kernels"
    assert COMPILED in run(("covey_kernel_precompile", NAME, 90, str(folder)))
    return folder


def fake_driver(folder, version, start_result=0):
    bodies = {symbol: "(void) { return 0; }" for _, symbol, _ in function_table("COVEY_CUDA_FUNCTIONS")}
    bodies["cuDriverGetVersion"] = f"(int *version) {{ *version = {version}; return 0; }}"
    bodies["cuInit"] = f"(void) {{ return {start_result}; }}"
    (folder / "driver.c").write_text("".join(f"int {symbol}{body}\n" for symbol, body in bodies.items()))
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=folder, check=True, timeout=TIMEOUT)
    return ":".join([str(folder), *compiler_folders()])


def test_one_process_compiles_and_a_hit_loads_no_compiler(tmp_path):
    logs = [finish(process) for process in [start(BUILD, COVEY_CACHE_DIR=tmp_path) for _ in range(3)]]
    # On a starved machine a process may run out of patience, and then says so.
    assert sum(COMPILED in log and "for too long" not in log for log in logs) == 1
    assert LOADED in "".join(logs)
    assert sorted(path.name.split("-")[0] for path in tmp_path.iterdir()) == ["covey_device", NAME]
    assert LOADED not in run(BUILD, COVEY_CACHE_DIR=tmp_path)


def test_the_writable_cache_lies_over_a_precompiled_one(precompiled, tmp_path):
    caches = {"COVEY_CACHE_DIR": tmp_path, "COVEY_CACHE_PATH": precompiled}
    before = sorted(precompiled.iterdir())
    assert LOADED not in run(BUILD, **caches)
    log = run(("covey_kernel_precompile", "xor_uint32", 90, None), **caches)
    assert "compiled xor_uint32" in log
    assert "compiling the device library" not in log
    assert sorted(path.name.split("-")[0] for path in tmp_path.iterdir()) == ["xor_uint32_large", "xor_uint32_small"]
    assert sorted(precompiled.iterdir()) == before


def test_a_damaged_file_is_replaced_though_a_stalled_process_holds_its_lock(precompiled, tmp_path):
    cache = shutil.copytree(precompiled, tmp_path / "cache")
    (image,) = cache.glob(f"{NAME}-*")
    image.write_bytes(image.read_bytes()[:-100])
    with open(f"{image}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "for too long" in run(BUILD, COVEY_CACHE_DIR=cache)
    assert LOADED not in run(BUILD, COVEY_CACHE_DIR=cache)


def test_an_unwritable_cache_warns_once_unless_it_was_asked_for(tmp_path):
    (tmp_path / "file").touch()
    folder = tmp_path / "file/cache"
    assert run(BUILD, COVEY_CACHE_DIR=folder).count("cannot use the kernel cache") == 1
    assert str(folder) in run(("covey_kernel_precompile", NAME, 90, str(folder)), succeeds=False)


@pytest.mark.parametrize("driver_major", [12, 13])
def test_a_driver_gets_no_image_newer_than_itself(precompiled, tmp_path, driver_major):
    (image,) = precompiled.glob(f"{NAME}-*")
    process = start(
        ("covey_gpu_count",),
        BUILD,
        COVEY_CUDA_LIBRARY_PATH=fake_driver(tmp_path, driver_major * 1000),
        COVEY_CACHE_DIR=tmp_path / "cache",
        COVEY_CACHE_PATH=precompiled,
    )
    log = process.communicate(timeout=TIMEOUT)[1]
    if driver_major == 12 and "-cuda13-" in image.name:
        assert f"{LOADED} 12" in log or "covey[cuda12]" in log
    else:
        assert (process.returncode, log) == (0, "")


@pytest.mark.parametrize(
    ("version", "start_result", "advice"),
    [(11080, 0, "only CUDA 11.8"), (12040, 100, "CUDA_VISIBLE_DEVICES"), (13000, 34, "stub")],
)
def test_an_unusable_driver_says_what_to_do(tmp_path, version, start_result, advice):
    path = fake_driver(tmp_path, version, start_result)
    assert advice in run(("covey_gpu_count",), succeeds=False, COVEY_CUDA_LIBRARY_PATH=path)


@pytest.mark.parametrize(("arch", "advice"), [(70, "sm_75"), (999, "does not know this architecture")])
def test_an_impossible_architecture_is_refused(tmp_path, arch, advice):
    assert advice in run(("covey_kernel_precompile", NAME, arch, str(tmp_path)), succeeds=False)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_link_that_fails_by_chance_is_tried_once_more(failures, tmp_path):
    settings = simulator_environment() | {"COVEY_CACHE_DIR": tmp_path, "SIMULATOR_FAULTS": f"failing_links={failures}"}
    log = finish(start(("covey_kernel_precompile", "domain_check", 90, None), **settings), succeeds=failures == 1)
    assert ("compiled domain_check for" if failures == 1 else "Internal compiler error") in log
