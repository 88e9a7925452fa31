import os
import shutil
from pathlib import Path

import pytest
from crates import EVERYTHING, EXAMPLES, NO_CARGO, Cargo, run
from harness.pool import simulator_environment
from kernel_tools import compiler_folders


@pytest.fixture(scope="session")
def cargo():
    if not shutil.which("cargo"):
        pytest.skip(NO_CARGO)
    return Cargo()


@pytest.fixture(scope="session")
def program(request):
    """Gives a program that the GPU tests run, by its name: from RUST_PROGRAMS, or else as cargo builds it now."""

    def find(name):
        if folder := os.environ.get("RUST_PROGRAMS"):
            path = Path(folder, name).resolve()
            assert path.exists(), f"{path} is missing: make rust-gpu-programs builds it"
            return path
        if not shutil.which("cargo"):
            pytest.skip(f"{NO_CARGO}, or set RUST_PROGRAMS to what make rust-gpu-programs built elsewhere")
        cargo = request.getfixturevalue("cargo")
        if (EXAMPLES / name).exists():
            (path,) = cargo.build("--locked", cwd=EXAMPLES / name).values()
            return path
        return cargo.build(*EVERYTHING, "--bins", "--tests")[name]

    return find


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu_environment(request):
    """Only Python finds NVIDIA's compiler wheels by itself."""
    if request.param == "simulator":
        return os.environ | simulator_environment()
    return {"COVEY_CUDA_LIBRARY_PATH": os.pathsep.join(compiler_folders())} | os.environ


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("flock", "Makefile", "make", "install", f"PREFIX={folder}")
    return folder


@pytest.fixture(scope="session")
def libraries(prefix):
    return next(prefix.rglob("libcovey.so")).parent
