"""Cargo's own tests: unit, integration, doc and compile-fail. test_rust_gpu.py runs the binary of GPU tests."""

import json
import os
import re
from pathlib import Path

import pytest
from crates import BUILD_SECONDS, EVERYTHING, ROOT, run
from harness.pool import simulator_environment

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def passed(report):
    return sum(map(int, re.findall(r"^test result: ok\. (\d+) passed", report, re.MULTILINE)))


def test_the_unit_and_integration_tests_pass(cargo):
    packages = json.loads(cargo.run("metadata", "--no-deps", "--format-version=1"))["packages"]
    names = {target["name"] for package in packages for target in package["targets"] if target["kind"] == ["test"]}
    assert {"header", "host", "misuse"} <= names
    chosen = [f"--test={name}" for name in sorted(names - {"gpu"})]
    assert passed(cargo.run("test", *EVERYTHING, "--no-fail-fast", "--lib", *chosen)) >= len(chosen) > 0


def test_the_doc_tests_and_the_manuals_blocks_pass(cargo):
    simulator = simulator_environment()
    simulator["LD_LIBRARY_PATH"] += os.pathsep + cargo.environment.get("LD_LIBRARY_PATH", "")
    report = cargo.run("test", *EVERYTHING, "--no-fail-fast", "--doc", **simulator)
    assert "README.md" in report and passed(report)


def test_the_example_of_a_layer_runs(cargo):
    program = cargo.build(*EVERYTHING, "--bins", "--tests", "--examples")["model_layer"]
    assert run(program).startswith("the experts served 24 rows")


def test_a_core_is_adopted_where_none_is_linked(cargo):
    """With a C compiler that always fails, since such a build compiles no C."""
    only_adopt = ["--package=covey-sys", "--no-default-features", "--features=adopt"]
    assert passed(cargo.run("test", "--locked", *only_adopt, "--test=adopt", HOST_CC="false")) == 2


def test_the_crate_embeds_the_gpu_sources_that_cmake_does(cargo):
    """Kernels are cached by their text, so otherwise a Rust rank would compile its own."""
    run("flock", "Makefile", "make", "library")
    _, theirs = (ROOT / os.environ.get("BUILD", "build") / "core/embedded.c").read_text().split("\n", 1)
    scripts = [message for message in cargo.report(*EVERYTHING, "--bins", "--tests") if "out_dir" in message]
    (folder,) = {script["out_dir"] for script in scripts if "/covey-sys#" in script["package_id"]}
    same = Path(folder, "embedded.c").read_text() == theirs  # pytest would take minutes to show a difference
    assert same
