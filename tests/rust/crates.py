"""Runs cargo in one target folder and with one profile, so that each dependency is built once for all tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKSPACE = ROOT / "bindings/rust"
EXAMPLES = ROOT / "examples/rust"
NO_CARGO = "cargo is not on PATH: install Rust from https://rustup.rs"

# What the workspace is always built with, since each other set of features would be built anew.
EVERYTHING = ("--locked", "--workspace", "--all-features")

# A test's build may have to wait for another's, since cargo locks the target folder.
BUILD_SECONDS = 1200


def run(*command, cwd=ROOT, environment=None, timeout=BUILD_SECONDS):
    """Gives the standard output of a command that must succeed. Nothing that it started outlives its deadline."""
    with tempfile.TemporaryFile("w+", errors="replace") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            pass
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        errors.seek(0)
        text = output.read()
        assert process.returncode == 0, f"{command} ended with {process.returncode}\n{text[-20000:]}{errors.read()}"
        return text


class Cargo:
    def __init__(self):
        defaults = {"CARGO_TARGET_DIR": str(ROOT / "build/cargo"), "PYO3_PYTHON": sys.executable}
        # Each workspace compiles the core anew.
        if shutil.which("ccache") and "CC" not in os.environ:
            defaults["HOST_CC"] = "ccache cc"
        if os.environ.get("OFFLINE") == "1":
            defaults["CARGO_NET_OFFLINE"] = "true"
        self.environment = defaults | os.environ | {"CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_INCREMENTAL": "0"}
        # Tests with the feature pyo3 link this interpreter's library.
        if sysconfig.get_config_var("Py_ENABLE_SHARED"):
            folders = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
            self.environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        self.target = Path(self.environment["CARGO_TARGET_DIR"])

    def run(self, *arguments, cwd=WORKSPACE, **environment):
        return run("cargo", *arguments, cwd=cwd, environment=self.environment | environment)

    def report(self, *arguments, cwd=WORKSPACE, **environment):
        """Gives the messages of `cargo build`."""
        text = self.run("build", "--message-format=json-render-diagnostics", *arguments, cwd=cwd, **environment)
        return [json.loads(line) for line in text.splitlines() if line.startswith("{")]

    def build(self, *arguments, cwd=WORKSPACE, **environment):
        """Gives the programs that `cargo build` made, by name."""
        messages = self.report(*arguments, cwd=cwd, **environment)
        return {made["target"]["name"]: Path(made["executable"]) for made in messages if made.get("executable")}
