"""The example of a PyO3 extension, and its page of the manual."""

import re
import sys
import textwrap

import numpy as np
import pytest
from crates import BUILD_SECONDS, EXAMPLES, ROOT, run
from extensions import build

import covey

CRATE = EXAMPLES / "extension"

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


@pytest.fixture(scope="module")
def built(cargo, tmp_path_factory):
    # No C compiler is needed, but for the linker.
    return build(cargo, CRATE, tmp_path_factory.mktemp("extension"), HOST_CC="false")


def test_the_demo_runs_on_processes_and_on_threads(built):
    assert "agree" in run(sys.executable, CRATE / "demo.py", environment=built.environment(), timeout=100)


def test_the_module_holds_no_core_and_links_none(built):
    symbols = run("nm", built.library)
    assert "PyInit_covey_extension" in symbols
    assert re.findall(r" covey_\w+", symbols) == []
    assert "libcovey" not in run("readelf", "--dynamic", built.library)
    setting = b"COVEY_CONNECT_TIMEOUT"
    with open(covey.library_path(), "rb") as core:
        assert setting in core.read() and setting not in built.library.read_bytes()


def test_it_gives_the_same_bits_as_pythons_call(built):
    extension = built.load()

    def work(comm):
        for turn in range(3):
            x = np.random.default_rng([comm.rank, turn]).standard_normal((37, 5), np.float32)
            expected = comm.all_reduce(x.copy())
            # Rank 1 stays in Python.
            comm.all_reduce(x) if comm.rank == 1 else extension.all_reduce(comm, x)
            assert x.tobytes() == expected.tobytes()

    covey.spawn(work, 3, threads=True, timeout=30)


def test_an_array_that_cannot_be_used_where_it_lies_is_refused(built):
    extension = built.load()
    square = np.ones((3, 3), np.float32)
    frozen = np.frombuffer(bytes(8), np.float32)
    unaligned = np.zeros(9, np.uint8)[1:].view(np.float32)
    with covey.create_all(1)[0] as comm:
        for x in (square.T, square[:, 1], np.ones(3), frozen, unaligned, [1.0]):
            with pytest.raises((TypeError, ValueError)):
                extension.all_reduce(comm, x)
        extension.all_reduce(comm, square)


def test_the_module_fails_to_import_without_the_package(built):
    output, _ = built.run("""
        import sys
        sys.modules["covey"] = None
        try:
            import covey_extension
        except ImportError as error:
            print(error)
        """)
    assert "needs the Python package covey" in output


def test_the_manuals_code_is_the_examples():
    page = (ROOT / "docs/rust-python.md").read_text()
    excerpts = re.findall(r"^```(?:rust,ignore|text)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    sources = [(CRATE / name).read_text() for name in ("Cargo.toml", "src/lib.rs", "demo.py")]
    assert len(excerpts) >= 3
    for excerpt in excerpts:
        assert any(form in source for source in sources for form in (excerpt, textwrap.indent(excerpt, "    "))), (
            excerpt
        )
