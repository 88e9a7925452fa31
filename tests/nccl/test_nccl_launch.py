"""How a program comes to load the layer: `covey run --nccl`, `covey path nccl`, and the redirection of dlopen."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey import _nccl

COVEY = [sys.executable, "-m", "covey"]
LAYER = _nccl.path()
FOLDER = os.path.dirname(LAYER)
REDIRECT = f"{FOLDER}/libcovey_redirect.so"


def run(*command, code=0, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100)
    assert result.returncode == code, result.stdout + result.stderr
    return result


def under_the_layer(*command, **variables):
    return run(*command, **_nccl.environment(os.environ | variables))


def mapped(name, maps):
    return set(re.findall(rf"/.*/{re.escape(name)}.*", maps))


def test_path_names_the_library():
    path = run(*COVEY, "path", "nccl").stdout.strip()
    assert "Library soname: [libnccl.so.2]" in run("readelf", "--dynamic", path).stdout


def test_the_environment_keeps_what_was_there_but_another_nccl():
    before = {"LD_PRELOAD": "/a/libasan.so /b/libnccl.so.2.28:libnccl-net.so", "LD_LIBRARY_PATH": "/c::/d", "E": "f"}
    after = _nccl.environment(before | {"VLLM_NCCL_SO_PATH": "/b/libnccl.so.2"})
    assert after == {
        "LD_PRELOAD": f"/a/libasan.so:libnccl-net.so:{LAYER}:{REDIRECT}",
        "LD_LIBRARY_PATH": f"{FOLDER}:/c::/d",
        "VLLM_NCCL_SO_PATH": LAYER,
        "SGLANG_NCCL_SO_PATH": LAYER,
        "E": "f",
    }
    assert _nccl.environment(after) == after
    assert _nccl.environment({})["LD_LIBRARY_PATH"] == FOLDER  # an empty entry would mean the current folder


def test_without_ranks_the_program_takes_the_place_of_the_command():
    script = "echo $PPID $RANK ${COVEY_RANK-none}; cat /proc/$$/maps; kill -s PIPE $$"
    output = run(*COVEY, "run", "--nccl", "sh", "-c", script, code=-signal.SIGPIPE, RANK="5").stdout
    assert output.startswith(f"{os.getpid()} 5 none\n")
    assert mapped("libnccl.so", output) == {os.path.realpath(LAYER)}


def test_ranks_get_the_variables_of_torchrun():
    script = "echo $RANK $LOCAL_RANK $COVEY_RANK $WORLD_SIZE $MASTER_ADDR ${TORCHELASTIC_USE_AGENT_STORE-} $MASTER_PORT"
    command = [*COVEY, "run", "--nccl", "-n", "2", "sh", "-c", script]
    lines = sorted(run(*command, RANK="5", TORCHELASTIC_USE_AGENT_STORE="True").stdout.splitlines())
    port = int(lines[0].split()[-1])
    assert lines == [f"[{rank}] {rank} {rank} {rank} 2 127.0.0.1 {port}" for rank in range(2)]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--nccl", 2, "covey run --nccl PROGRAM"),
        ("--nccl --keep-going true", 2, "needs -n"),
        ("--nccl no-such-program", 127, "cannot start 'no-such-program'"),
        pytest.param("--nccl -n 0 true", 2, "at least one rank", marks=pytest.mark.slow),
        pytest.param("true", 2, "covey run -n 4 PROGRAM", marks=pytest.mark.slow),
    ],
)
def test_a_bad_command_gets_one_clear_message(words, code, message):
    assert message in run(*COVEY, "run", *words.split(), code=code).stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_it_combines_with_a_launcher(launcher, is_inside):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    # In a network namespace, since both listen on every interface.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "true"], timeout=100).returncode:
        pytest.skip("needs a network namespace")
    options = {"mpirun": "--allow-run-as-root --oversubscribe -n 2", "torchrun": "--nproc-per-node 2 --no-python"}
    launchers = [[*COVEY, "run", "--nccl"], [launcher, *options[launcher].split()]]
    first, second = reversed(launchers) if is_inside else launchers
    script = "grep -q libnccl.so.2 /proc/self/maps && echo rank ${RANK-$OMPI_COMM_WORLD_RANK}"
    output = run(*isolated, *first, *second, "sh", "-c", script).stdout
    assert sorted(re.findall(r"^rank (\d)", output, re.MULTILINE)) == ["0", "1"]


def test_a_folder_that_the_loader_cannot_spell_is_reached_through_a_link(tmp_path, monkeypatch):
    libraries = tmp_path / "my work: $LIB"
    shutil.copytree(FOLDER, libraries / "nccl", symlinks=True)
    shutil.copy(covey.library_path(), libraries)
    monkeypatch.setattr(_nccl, "_LIBRARIES", str(libraries))
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    with pytest.raises(covey.UnavailableError, match="set XDG_CACHE_HOME"):
        _nccl.environment({})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for _ in range(2):
        result = under_the_layer("cat", "/proc/self/maps")
        assert mapped("libnccl.so", result.stdout) == {f"{libraries}/nccl/libnccl.so.2"} and not result.stderr
    (libraries / "nccl/libnccl.so.2").unlink()
    with pytest.raises(covey.UnavailableError, match="is missing"):
        _nccl.environment({})


def test_a_process_that_never_calls_it_gets_no_thread_descriptor_or_driver(tmp_path):
    script = "ls /proc/$$/task | wc -l; ls /proc/$$/fd; grep -o '/.*' /proc/$$/maps"
    loud = {"NCCL_DEBUG": "TRACE", "NCCL_DEBUG_FILE": f"{tmp_path}/log", "COVEY_TRACE": f"{tmp_path}/trace"}
    plain, preloaded = run("sh", "-c", script), under_the_layer("sh", "-c", script, **loud)
    added = {os.path.basename(line) for line in set(preloaded.stdout.splitlines()) - set(plain.stdout.splitlines())}
    names = {re.split(r"[-.]", name)[0] for name in added} - {"libm", "libdl", "libpthread"}
    assert names == {"libnccl", "libcovey", "libcovey_redirect"}
    assert not preloaded.stderr and not list(tmp_path.iterdir())


def test_every_way_to_open_nccl_gives_the_layer_and_other_libraries_keep_their_run_path(tmp_path):
    (tmp_path / "other.c").write_text("int ncclGetErrorString(void) { return 0; }\n")
    (tmp_path / "open.c").write_text("""
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int count, char **names) {
            for (int i = 1; i < count; i++) {
                Dl_info found;
                void *library = dlopen(names[i], RTLD_NOW);
                puts(library && dladdr(dlsym(library, "ncclGetErrorString"), &found) ? found.dli_fname : "none");
            }
            return !dlopen(NULL, RTLD_NOW);
        }
    """)
    (private := tmp_path / "private").mkdir()
    run("cc", "-shared", "-fPIC", tmp_path / "other.c", "-o", private / "libnccl-net.so")
    shutil.copy(private / "libnccl-net.so", private / "libnccl.so.2")
    run_path = "-Wl,--enable-new-dtags,-rpath,$ORIGIN/private"
    run("cc", "-D_GNU_SOURCE", tmp_path / "open.c", run_path, "-ldl", "-o", tmp_path / "open")
    nccl = ["libnccl.so.2", "libnccl.so", "libnccl.so.2.30.7", private / "libnccl.so.2"]
    others = ["libnccl-net.so", "$ORIGIN/private/libnccl-net.so", "libnccl.so.old"]
    found = under_the_layer(tmp_path / "open", *nccl, *others).stdout.splitlines()
    assert found == [LAYER] * 4 + [f"{private.resolve()}/libnccl-net.so"] * 2 + ["none"]


@pytest.mark.parametrize("steps", ["import covey; ctypes.CDLL(layer)", "ctypes.CDLL(layer); import covey"])
def test_the_layer_and_the_package_share_a_core(steps):
    program = f"import ctypes; layer = {LAYER!r}; {steps}; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-Werror", "-c", program).stdout
    assert mapped("libcovey.so", maps) == {os.path.realpath(covey.library_path())}


def test_the_package_warns_if_a_layer_has_brought_another_core(tmp_path):
    package = tmp_path / "covey"
    (package / "lib").mkdir(parents=True)
    for path in Path(covey.__file__).parent.iterdir():
        if path.name != "lib":
            (package / path.name).symlink_to(path)
    own = package / "lib" / os.path.basename(covey.library_path())
    own.write_bytes(Path(covey.library_path()).read_bytes() + b"another build")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import covey"
    warning = under_the_layer(sys.executable, "-c", program).stderr
    assert f"and not on its own, {own};" in warning and "covey run --nccl" in warning


CREATE = f"""if True:
    import ctypes
    layer = ctypes.CDLL({LAYER!r})
    layer.ncclGetLastError.restype = ctypes.c_char_p
    print(layer.ncclGetUniqueId(ctypes.create_string_buffer(128)), layer.ncclGetLastError(None).decode())
"""


def test_the_layer_refuses_an_older_core(tmp_path):
    (tmp_path / "old.c").write_text("int covey_version(void) { return 7; }\n")
    run("cc", "-shared", "-fPIC", tmp_path / "old.c", "-o", tmp_path / "old.so")
    output = run(sys.executable, "-c", CREATE, LD_PRELOAD=f"{tmp_path}/old.so").stdout
    assert re.search(rf"^2 .* needs Covey {covey.__version__}, but .* 0\.0\.7 from {tmp_path}/old\.so", output, re.M)


def test_the_layer_warns_of_another_build_of_the_core(tmp_path):
    other = tmp_path / os.path.basename(covey.library_path())
    other.write_bytes(Path(covey.library_path()).read_bytes() + b"another build")
    warning = run(sys.executable, "-c", CREATE, LD_PRELOAD=str(other)).stderr
    assert f"runs on the core {other}, which is not the one that it came with" in warning


@pytest.mark.parametrize(
    ("installed", "packages"),
    [("target/covey/lib", "target"), ("prefix/lib", "site-packages")],
    ids=["wheel", "prefix"],
)
def test_nvrtc_is_found_beside_the_layer_or_any_loaded_package(tmp_path, installed, packages):
    """The stand-in for NVRTC only shows that it was opened. Covey is copied, away from any real one."""
    installed, packages = tmp_path / installed, tmp_path / packages
    for folder in installed / "nccl", packages / "nvidia/cu13/lib":
        folder.mkdir(parents=True)
    (tmp_path / "mark.c").write_text("#include <unistd.h>\n__attribute__((constructor)) void mark(void) { _exit(42); }")
    run("cc", "-shared", "-fPIC", tmp_path / "mark.c", "-o", packages / "nvidia/cu13/lib/libnvrtc.so.13")
    copies = [
        shutil.copy(covey.library_path(), installed),
        shutil.copy(LAYER, installed / "nccl"),
        shutil.copy(REDIRECT, f"{packages}/extension.so"),
    ]
    program = f"""if True:
        import ctypes
        core, layer, _ = map(ctypes.CDLL, {copies!r})
        assert layer.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
        core.covey_kernel_precompile(b"any", 90, {bytes(tmp_path)!r})
    """
    run(sys.executable, "-S", "-c", program, code=42, COVEY_CUDA_LIBRARY_PATH="")


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_pytorch_loads_on_the_layer_alone():
    program = """if True:
        import os, sys, torch
        if torch.distributed.is_nccl_available():
            print(torch.distributed.ProcessGroupNCCL.get_runtime_nccl_version(), "covey" in sys.modules)
            print(open("/proc/self/maps").read(), flush=True)
        os._exit(0)  # which saves a second
    """
    output = under_the_layer(sys.executable, "-c", program).stdout
    if not output:
        pytest.skip("this PyTorch was built without NCCL")
    assert output.startswith("(2, 32, 3) False\n")
    assert mapped("libnccl.so", output) == {os.path.realpath(LAYER)}
