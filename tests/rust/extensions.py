"""Builds Python extensions with maturin, and runs programs that use them."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import zipfile

import pytest
from crates import ROOT, run

PROBE = ROOT / "tests/rust/probe"


def build(cargo, crate, folder, *arguments, **environment):
    """Builds a wheel, and unpacks it in `folder`."""
    if not importlib.util.find_spec("maturin"):
        pytest.skip("maturin is not installed")
    cargo.target.mkdir(parents=True, exist_ok=True)
    # Builds of one crate with different features leave their libraries in the same place.
    maturin = ["flock", cargo.target / "maturin.lock", sys.executable, "-m", "maturin"]
    options = ["--locked", "--interpreter", sys.executable, "--auditwheel", "skip", "--out", folder, *arguments]
    run(*maturin, "build", *options, cwd=crate, environment=cargo.environment | environment)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(folder)
    (library,) = folder.rglob("*.so")
    return Extension(library)


class Extension:
    def __init__(self, library):
        self.library = library

    def environment(self, base=os.environ):
        folders = filter(None, [str(self.library.parent), base.get("PYTHONPATH")])
        return base | {"PYTHONPATH": os.pathsep.join(folders), "COVEY_INTERFACE": "lo"}

    def load(self):
        """The module, in this process."""
        specification = importlib.util.spec_from_file_location(self.library.name.partition(".")[0], self.library)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        return module

    def run(self, program, base=os.environ):
        """Gives the output and the log of a program that must succeed, in a new interpreter."""
        command = [sys.executable, "-c", textwrap.dedent(program)]
        ended = subprocess.run(command, env=self.environment(base), capture_output=True, text=True, timeout=100)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout, ended.stderr
