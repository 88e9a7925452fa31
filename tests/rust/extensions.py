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


class Extension:
    """A wheel that has been built from `crate`, and unpacked in `folder`."""

    def __init__(self, cargo, crate, folder, *arguments, **environment):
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
        (self.library,) = folder.rglob("*.so")
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
            "COVEY_INTERFACE": "lo",
        }

    def load(self):
        """The module, in this process."""
        specification = importlib.util.spec_from_file_location(self.library.parent.name, self.library)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        return module

    def run(self, program, **environment):
        """Gives the output and the log of a program that must succeed, in a new interpreter."""
        command = [sys.executable, "-c", textwrap.dedent(program)]
        ended = subprocess.run(command, env=self.environment | environment, capture_output=True, text=True, timeout=100)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout, ended.stderr
