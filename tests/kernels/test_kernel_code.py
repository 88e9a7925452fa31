"""Every kernel family compiles for every architecture, to code that is right between separate GPUs."""

import re

import pytest
from kernel_tools import ROOT, compiler_folders, run

pytestmark = pytest.mark.skipif(not compiler_folders(), reason="it needs the wheels of NVRTC and nvJitLink")

SINGLE = ["messages", "one_sided", "ferry", "domain_check"]
UNTYPED = [*SINGLE, "any"]
TYPED = ["sum_float32", "avg_bfloat16", "max_float8_e4m3", "xor_uint8"]
# The typed kernels are one family, and "any" holds every type too, so each architecture takes only a sample at first.
SAMPLES = {80: ["max_float8_e4m3"], 90: ["avg_bfloat16", "xor_uint8"], 100: ["sum_float32"]}


def selections():
    yield pytest.param(75, UNTYPED + TYPED, id="75", marks=pytest.mark.slow)
    for arch, sample in SAMPLES.items():
        yield pytest.param(arch, UNTYPED + sample, id=str(arch))
        rest = [name for name in TYPED if name not in sample]
        yield pytest.param(arch, rest, id=f"{arch}-other-types", marks=pytest.mark.slow)


@pytest.mark.parametrize(("arch", "names"), list(selections()))
def test_every_family_compiles(arch, names, tmp_path):
    run(*(("covey_kernel_precompile", name, arch, str(tmp_path)) for name in names))
    for name in names:
        for part in [""] if name in SINGLE else ["_small", "_large"]:
            (image,) = tmp_path.glob(f"{name}{part}-sm{arch}-*")
            assert image.read_bytes()[88:92] == b"\x7fELF"


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((name, 75), marks=[pytest.mark.slow] * (name != "any")) for name in UNTYPED),
        *((name, 90) for name in UNTYPED),
        ("avg_bfloat16", 100),
        *(pytest.param(pair, marks=pytest.mark.slow) for pair in [("dispatch", 90), ("combine_bfloat16", 90)]),
    ],
    ids=lambda pair: f"{pair[0]}-sm{pair[1]}",
)
def ptx(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ptx") / "kernel.ptx"
    run(("covey_kernel_write_ptx", *request.param, str(path)))
    text = re.sub(r"//.*", "", path.read_text())
    assert ".entry" in text
    return text


def instructions(ptx, *opcodes):
    """Each distinct instruction with one of these opcodes, as the set of its parts."""
    found = re.findall(rf"(?<![\w.%$])(?:{'|'.join(opcodes)})\.[\w.:]+", ptx)
    return [set(instruction.split(".")) for instruction in set(found)]


def test_only_functions_marked_noinline_remain(ptx):
    sources = "".join(path.read_text() for folder in ("kernels", "bindings/ir") for path in ROOT.glob(f"{folder}/*.*"))
    marked = re.findall(r"__noinline__[^(;]*?(\w+)\(", sources)
    for function in re.findall(r"\.func\s+(?:\([^)]*\)\s*)?([\w$]+)", ptx):
        assert any(name in function for name in marked), function


def check_scopes(ptx):
    fences = instructions(ptx, "fence", "membar")
    ordered = [parts for parts in instructions(ptx, "ld", "st") if parts & {"acquire", "release", "relaxed"}]
    assert any("ld" in parts for parts in ordered)
    assert any("st" in parts for parts in ordered)
    # Proxy fences order a thread's own accesses with its bulk copies, and have no scope.
    assert [parts for parts in fences + ordered if not parts & {"sys", "proxy", "mbarrier_init"}] == []
    assert ".volatile" not in ptx


def check_arithmetic(ptx):
    floating = [
        parts for parts in instructions(ptx, "add", "sub", "mul", "div", "fma", "mad") if parts & {"f32", "f64"}
    ]
    assert [parts for parts in floating if "rn" not in parts or parts & {"ftz", "fma", "mad"}] == []


def test_synchronisation_has_system_scope(ptx):
    check_scopes(ptx)


def test_arithmetic_is_neither_contracted_nor_flushed(ptx):
    check_arithmetic(ptx)


def test_the_same_holds_for_the_whole_device_library(tmp_path):
    run(("covey_device_library_write", 90, 2, 0, str(tmp_path / "library.ptx")))
    ptx = re.sub(r"//.*", "", (tmp_path / "library.ptx").read_text())
    assert re.search(r"\.visible \.func .*covey_device_channel_receive_reduce", ptx)
    check_scopes(ptx)
    check_arithmetic(ptx)
    signalling = [parts for parts in instructions(ptx, "red") if "release" in parts]
    assert signalling
    assert [parts for parts in signalling if "sys" not in parts] == []
