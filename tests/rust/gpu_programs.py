"""Builds the Rust programs that the GPU tests run into a folder, for a machine that has a GPU and no cargo."""

import sys
from pathlib import Path

from crates import EXAMPLES, ROOT, Cargo, run


def main(folder):
    cargo = Cargo()
    cargo.environment["LIBCOVEY_LINK"] = "source"
    # Without the feature pyo3, which would tie them to this machine's Python.
    built = cargo.build("--locked", "--workspace", "--features=covey/cudarc", "--test=gpu", "--bin=mixed-rank")
    built |= cargo.build("--locked", cwd=EXAMPLES / "decode")
    cargo.run("build", "--locked", cwd=ROOT / "tests/rust/probe", PYO3_BUILD_EXTENSION_MODULE="1")
    built["covey_probe.abi3.so"] = cargo.target / "debug/libcovey_probe.so"
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in built.items():
        run("strip", "-o", folder / name, program)
    print(f"{folder} holds {', '.join(built)}. On the GPU's machine, run: make test-gpu RUST_PROGRAMS=folder")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
