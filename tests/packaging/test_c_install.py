"""C programs build against `make install`, wherever the tree is put afterwards."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/c/one_thread.c"
EXPECTED = "rank 3 has 0 1 4 9"

pytestmark = pytest.mark.timeout(900)


def run(*command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def loads_covey(program):
    return "[libcovey.so." in run("readelf", "--dynamic", program)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    stage = tmp_path_factory.mktemp("staged tree")
    run("flock", ROOT / "Makefile", "make", "-C", ROOT, "install", "PREFIX=/opt/covey", f"DESTDIR={stage}")
    return (stage / "opt/covey").rename(tmp_path_factory.mktemp("moved") / "covey")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libcovey.so")).parent


def test_the_tree_holds_the_library_and_nothing_else(prefix):
    sources = set((prefix / "include/covey_device_library").iterdir())
    assert {path.name for path in sources} == {path.name for path in ROOT.glob("bindings/ir/*")} | {"type_table.h"}
    paths = set(prefix.rglob("*.*")) - sources
    names = {re.sub(r"(?<=\.so\.).*|(?<=config-)(?!version).*", "*", path.name) for path in paths}
    assert names == {
        "covey.h",
        "covey_device.h",
        "covey_models.h",
        "covey_plugin.h",
        "covey_profiler.h",
        "libcovey.a",
        "libcovey.so",
        "libcovey.so.*",
        "libcovey_redirect.so",
        "libnccl.so",
        "libnccl.so.*",
        "covey.pc",
        "covey-config.cmake",
        "covey-config-*",
        "covey-config-version.cmake",
    }


def test_the_nccl_layer_shadows_nothing_and_finds_its_core(prefix, libraries):
    folder = libraries / "covey-nccl"
    assert {path.parent for path in prefix.rglob("libnccl*")} == {folder}
    maps = run("cat", "/proc/self/maps", LD_PRELOAD=f"{folder}/libnccl.so.2:{folder}/libcovey_redirect.so")
    assert set(re.findall(r"/\S*/libcovey\.so\S*", maps)) == {str((libraries / "libcovey.so").resolve())}


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(prefix, tmp_path, language, standard):
    compiler = {"c": "cc", "c++": "c++"}[language]
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    source = tmp_path / "use.c"
    source.write_text(
        "#include <covey.h>\n#include <covey_device.h>\n#include <covey_plugin.h>\n"
        "covey_config a = COVEY_CONFIG_INIT;\ncovey_options b = COVEY_OPTIONS_INIT;\n"
    )
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run(compiler, *flags, "-I", prefix / "include", "-x", language, source)


def test_the_static_library_keeps_to_its_prefix(libraries):
    rows = [line.split() for line in run("nm", "-g", "--defined-only", libraries / "libcovey.a").splitlines()]
    names = [row[2] for row in rows if len(row) == 3]
    assert "covey_all_reduce" in names
    assert [name for name in names if not name.startswith("covey_")] == []


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_program_builds_through_pkg_config(libraries, tmp_path, static):
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "covey"]
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=str(libraries / "pkgconfig")))
    if static:
        flags[flags.index("-lcovey")] = "-l:libcovey.a"
    program = tmp_path / "program"
    run("cc", EXAMPLE, *flags, "-o", program)
    assert loads_covey(program) != static
    assert EXPECTED in run(program, LD_LIBRARY_PATH=str(libraries))


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_program_builds_through_find_package(prefix, tmp_path, static):
    source = shutil.copytree(EXAMPLE.parent, tmp_path / "source")
    if static:
        lists = source / "CMakeLists.txt"
        lists.write_text(lists.read_text().replace("PRIVATE covey::covey", "PRIVATE covey::static"))
    run("cmake", "-S", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    program = tmp_path / "build/example_one_thread"
    assert loads_covey(program) != static
    assert EXPECTED in run(program)
