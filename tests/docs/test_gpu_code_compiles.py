"""The kernels of the manual and the examples, and the tutorial's op, compile and link with NVIDIA's compilers."""

import ast
import inspect
import re

import pytest
from manual import ROOT, blocks_in

import covey

ARCH = 90
EXAMPLES = sorted(ROOT.glob("examples/python/*.py"))
PROGRAMS = {str(block): (block.page, block.text) for block in blocks_in("python")}
PROGRAMS |= {path.name: (path, path.read_text()) for path in EXAMPLES}


def programs_with(mark):
    return [name for name, (_, text) in PROGRAMS.items() if mark in text]


def made_by(program, kind, mark):
    """Runs a program but for its ranks, and gives its objects of that kind. `mark` is the text that makes one."""
    path, text = PROGRAMS[program]
    module = ast.parse(text)
    module.body = [statement for statement in module.body if "covey.spawn(" not in ast.unparse(statement)]
    scope = {"__name__": __name__, "__file__": str(path)}
    exec(compile(module, program, "exec"), scope)
    found = [value for value in scope.values() if isinstance(value, kind)]
    assert len(found) == text.count(mark), "make each at the top level, where this test finds it"
    return found


@pytest.fixture(scope="module", autouse=True)
def compilers():
    try:
        covey.Kernel('extern "C" __global__ void empty() {}', "empty").compile(ARCH)
    except covey.UnavailableError as error:
        pytest.skip(str(error))


def test_each_example_kernel_has_a_program():
    named = {name for path in EXAMPLES for name in re.findall(r'"(\w+\.cu)"', path.read_text())}
    assert named and named == {path.name for path in ROOT.glob("examples/kernels/*.cu")}


@pytest.mark.parametrize("program", programs_with("covey.Kernel("))
def test_a_kernel_compiles_and_links(program):
    for kernel in made_by(program, covey.Kernel, "covey.Kernel("):
        assert kernel.name.encode() in kernel.cubin(ARCH)


@pytest.mark.parametrize("program", programs_with("@cv.jit"))
def test_a_numba_kernel_compiles_and_links(program):
    pytest.importorskip("numba_cuda", minversion="0.30")
    from numba.cuda import types

    from covey import numba as cv

    kinds = {"comm": cv.comm_type, "window": cv.window_type("float32"), "output": types.float32[::1]}
    for kernel in made_by(program, cv.Kernel, "@cv.jit"):
        signature = [kinds[name] for name in inspect.signature(kernel.__wrapped__).parameters]
        assert kernel.__name__.encode() in kernel.compile(signature, ARCH).cubin(ARCH)


@pytest.mark.parametrize("program", [name for name in programs_with("covey.Op(") if name.startswith("tutorial.md")])
def test_the_tutorials_op_compiles_and_links(program):
    """Those of the examples need types of their own: tests/kernels has them."""
    for op in made_by(program, covey.Op, "covey.Op("):
        op.compile("float32", ARCH)
