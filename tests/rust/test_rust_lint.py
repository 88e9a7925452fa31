"""rustfmt and clippy, over the workspace and every crate that stands outside it."""

import pytest
from crates import BUILD_SECONDS, EVERYTHING, EXAMPLES, ROOT, WORKSPACE

MANIFESTS = [WORKSPACE / "Cargo.toml", *sorted([*EXAMPLES.glob("*/Cargo.toml"), *ROOT.glob("tests/rust/*/Cargo.toml")])]
WORKSPACES = [manifest.parent for manifest in MANIFESTS if '\nworkspace = "' not in manifest.read_text()]
each_workspace = pytest.mark.parametrize("folder", WORKSPACES, ids=lambda folder: str(folder.relative_to(ROOT)))

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


@each_workspace
def test_rustfmt_would_change_nothing(cargo, folder):
    cargo.run("fmt", "--check", cwd=folder)


@each_workspace
def test_clippy_has_no_warning(cargo, folder):
    cargo.run("clippy", *EVERYTHING, "--all-targets", "--", "-D", "warnings", cwd=folder)


def test_rustdoc_has_no_warning(cargo):
    cargo.run("doc", *EVERYTHING, "--no-deps", RUSTDOCFLAGS="-D warnings")


@each_workspace
def test_the_lock_file_names_only_the_public_registry(folder):
    sources = {line for line in (folder / "Cargo.lock").read_text().splitlines() if line.startswith("source = ")}
    assert sources == {'source = "registry+https://github.com/rust-lang/crates.io-index"'}
