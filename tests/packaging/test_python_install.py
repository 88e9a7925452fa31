"""Each way to install the package gives one that runs the README's first example, in a new environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.environ.get("OFFLINE") == "1", reason="a new environment needs a package index"),
]


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def not_source(parent, names):
    built = {"target", "build"} if Path(parent) == ROOT else {"target"}
    return [name for name in names if name in built or (name[0] == "." and name != ".gitignore")]


def distribution(folder, kind):
    """Built from a copy that is then removed, so that the result cannot lean on its sources."""
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=not_source)
    run(folder, sys.executable, "-m", "build", f"--{kind}", "--outdir", "dist", source)
    shutil.rmtree(source)
    (made,) = (folder / "dist").iterdir()
    return made


def git_address():
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sdist", "wheel", "git"])
def test_an_install_runs_the_readme_example(tmp_path, monkeypatch, kind):
    if kind != "wheel":  # the three differ in their files, not their code, so one optimised build is enough
        monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "COVEY_LTO=OFF;CMAKE_C_FLAGS_RELEASE=-O0")
    requirement = git_address() if kind == "git" else distribution(tmp_path, kind)
    run(tmp_path, sys.executable, "-m", "venv", "environment")
    scripts = tmp_path / "environment/bin"
    run(tmp_path, scripts / "pip", "install", "--no-compile", requirement)

    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    run(tmp_path, scripts / "python", "example.py")

    # The command starts, the raw ABI finds its header, and both use the copy of the library that was installed.
    probe = "import covey.ffi; print(open('/proc/self/maps').read())"
    maps = run(tmp_path, scripts / "covey", "run", "-n", "1", scripts / "python", "-c", probe)
    (library,) = set(re.findall(r"/\S*/libcovey\.so\S*", maps))
    package = next(scripts.parent.glob("lib/*/site-packages/covey"))
    assert Path(library).is_relative_to(package.resolve())
    assert (package / "py.typed").exists()
    handlers = package / "lib/libcovey_xla.so"  # which build and load without JAX
    run(tmp_path, scripts / "python", "-c", f"import ctypes; ctypes.CDLL({str(handlers)!r}).covey_xla_host")

    # cudarc's name for the NCCL layer leads to the one that is preloaded, and that to the package's core.
    layer = run(tmp_path, scripts / "covey", "path", "nccl").strip()
    assert Path(layer).is_relative_to(package)
    probe = f"""if True:
        import ctypes, covey
        layers = ctypes.CDLL({layer.removesuffix(".2")!r}), ctypes.CDLL({layer!r})
        assert len({{ctypes.cast(each.ncclAllReduce, ctypes.c_void_p).value for each in layers}}) == 1
        print(open("/proc/self/maps").read())
    """
    for launcher in [], [scripts / "covey", "run", "--nccl"]:
        maps = run(tmp_path, *launcher, scripts / "python", "-Werror", "-c", probe)
        assert set(re.findall(r"/\S*/libcovey\.so\S*", maps)) == {library}
