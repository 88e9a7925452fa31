"""What the tests of covey.jax share. It does not import JAX."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness.placements import Placement

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
QUICK_COMPILATION = {"cpu": "--xla_backend_optimization_level=0", "gpu": "--xla_gpu_autotune_level=0"}


def environment(platform, devices=1):
    return {
        "JAX_PLATFORMS": "cpu" if platform == "cpu" else "cuda",
        "XLA_FLAGS": QUICK_COMPILATION[platform],
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "COVEY_TIMEOUT": "80s",
        "COVEY_CONNECT_TIMEOUT": "80s",
    }


def cases_of(module, slow=(), platforms=("cpu", "gpu")):
    """Each check of the module, on each platform. Those in `slow` are so on the CPU."""
    tree = ast.parse((FOLDER / f"{module}.py").read_text())
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = [name.removeprefix("check_") for name in functions if name.startswith("check_")]
    assert set(slow) <= set(names)
    cases = [
        pytest.param(f"check_{name}", platform, id=f"{platform}-{name}", marks=marks)
        for name in names
        for platform, marks in (("cpu", [pytest.mark.slow] * (name in slow)), ("gpu", [pytest.mark.gpu]))
        if platform in platforms
    ]
    return pytest.mark.parametrize(("case", "platform"), cases)


def run_case(pool, module, case, size, settings, **options):
    """Every rank calls the function with its communicator."""
    folder = str(FOLDER)

    def work(me):
        if folder not in sys.path:
            sys.path.append(folder)
        cases = importlib.import_module(module)
        getattr(cases, "prepare", lambda _: None)(me.comm)
        return getattr(cases, case)(me.comm)

    return pool.run(Placement("host", "processes"), size, work, settings, timeout=80, **options)


def run_python(*arguments, ranks=None, platform="cpu", devices=1, **settings):
    launcher = ["-m", "covey", "run", "-n", str(ranks), "--keep-going", sys.executable] if ranks else []
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)],
        env=os.environ | environment(platform, devices) | {"PYTHONPATH": path} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=110,
    )
