"""Loads PyTorch's distributed_test.py from its package, adapted in memory to another backend and to a shared GPU.

- A gate on the backend's name, the number of GPUs or the number of ranks is taken off. It decides instead whether the
  test runs with CPU or CUDA tensors, and on how many ranks. Every other gate stays.
- Where a test branches on the backend's name, it takes Gloo's branch with CPU tensors and NCCL's with CUDA tensors.
- A group that a test makes with NCCL is made with the backend under test. Gloo's stay, as the tests' side channel.
- The tests use a rank as the number of its GPU. That number is taken modulo the GPUs that there are.
"""

import ast
import importlib.util
import os
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

MODULE = "torch.testing._internal.distributed.distributed_test"
USUAL_RANKS = {"cpu": 3, "cuda": 2}
MOST_RANKS = 4

LIFTED = re.compile(r"BACKEND|require_backend_is_available|requires_nccl|_gpu\b|world_?size")
CUDA_ONLY = re.compile(r"^(skip_if_no_gpu|skip_if_lt_x_gpu|requires_nccl)|\(BACKEND != 'nccl'(,| or )|\{'nccl'\}")
EITHER_DEVICE = re.compile(r"^(nccl_skip_if_lt_x_gpu|require_n_gpus_for_nccl_backend)")
RANKS = re.compile(r"^(?:skip_if_lt_x_gpu|require_world_size|require_exact_world_size)\((\d+)")
SUBGROUP_RANKS = 3  # the tests that skip in a small world make a group of ranks 1 and 2

TAKE_DEVICE_FIRST = {"cuda", "to", "set_device", "set_device_index", "synchronize", "Stream"}
DEVICE_KEYWORDS = {"device", "device_ids", "output_device"}
GIVES_DEVICE = re.compile(r"\.device\.index$|'(device_ids|output_device)'")
RANK = re.compile(r"\b(self\.)?rank\b")


@dataclass(frozen=True)
class Test:
    name: str
    ranks: int
    skip_reason: str  # PyTorch's own, if a gate that stays is closed


def on_real_gpu(device: Any) -> Any:
    """Anything that does not name a GPU by its number comes back as it is."""
    if isinstance(device, list):
        return [on_real_gpu(each) for each in device]
    if type(device) is int and device > 0 and torch.cuda.is_available():
        return device % torch.cuda.device_count()
    if isinstance(device, str) and re.fullmatch(r"cuda:\d+", device):
        return f"cuda:{on_real_gpu(int(device.removeprefix('cuda:')))}"
    return device


def _mapped(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Starred) else ast.Call(ast.Name("on_real_gpu", ast.Load()), [node], [])


class _Adapter(ast.NodeTransformer):
    def __init__(self, backend: str, like: str) -> None:
        self.backend, self.like = backend, like
        self.gates: dict[str, list[str]] = {}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if node.name.startswith(("test_", "_test_")):
            texts = {decorator: ast.unparse(decorator) for decorator in node.decorator_list}
            self.gates[node.name] = [text for text in texts.values() if LIFTED.search(text)]
            node.decorator_list = [decorator for decorator, text in texts.items() if not LIFTED.search(text)]
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        names_backend = isinstance(node.left, ast.Name) and node.left.id in ("BACKEND", "backend")
        if names_backend and isinstance(node.comparators[0], ast.Constant):
            node.left = ast.Constant(self.like)
        return self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        first = node.values[0] if node.values else None
        return _mapped(node) if isinstance(first, ast.Constant) and first.value == "cuda:" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if name == "device_count" and self.like == "nccl":
            return ast.parse("int(os.environ['WORLD_SIZE'])", mode="eval").body
        if name == "device":
            node.args = [_mapped(argument) for argument in node.args]
        elif name in TAKE_DEVICE_FIRST and node.args:
            node.args[0] = _mapped(node.args[0])
        elif name == "assertEqual" and node.args and GIVES_DEVICE.search(ast.unparse(node.args[0])):
            node.args[1] = ast.parse(RANK.sub(r"on_real_gpu(\g<0>)", ast.unparse(node.args[1])), mode="eval").body
        for keyword in node.keywords:
            if keyword.arg in DEVICE_KEYWORDS:
                keyword.value = _mapped(keyword.value)
            elif keyword.arg == "backend" and name == "new_group" and "nccl" in ast.unparse(keyword.value).lower():
                keyword.value = ast.Constant(self.backend)
        return node


def _execute(tree: ast.Module, path: str) -> types.ModuleType:
    """Importing the tests asks whether there is a GPU. Asking the driver would keep forked ranks from using it."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    vars(module).update(__file__=path, on_real_gpu=on_real_gpu)
    is_available = torch.cuda.is_available
    torch.cuda.is_available = lambda: False
    try:
        exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
    finally:
        torch.cuda.is_available = is_available
    module.init_multigpu_helper = lambda ranks, backend: {rank: [rank] for rank in range(ranks)}
    return module


def _ranks(gates: list[str], device: str) -> int:
    least = [int(match[1]) for gate in gates if (match := RANKS.match(gate))]
    least += [SUBGROUP_RANKS] * ("skip_if_small_worldsize" in gates)
    ranks = max([USUAL_RANKS[device], *least])
    return ranks + ranks % 2 if "skip_if_odd_worldsize" in gates else ranks


def load(backend: str, device: str) -> tuple[types.ModuleType, list[Test]]:
    """Gives the module, and those of its tests that are for this device."""
    os.environ |= {"BACKEND": backend, "WORLD_SIZE": str(MOST_RANKS), "INIT_METHOD": "file://"}
    path = importlib.util.find_spec(MODULE).origin
    adapter = _Adapter(backend, "nccl" if device == "cuda" else "gloo")
    module = _execute(adapter.visit(ast.parse(Path(path).read_text())), path)
    module.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)  # or those tests of the profiler would check nothing
    tests = []
    for name, function in vars(module.DistributedTest._DistTestBase).items():
        if not name.startswith("test_"):
            continue
        # A parametrized test's name begins with its function's.
        gates = adapter.gates[max(filter(name.startswith, adapter.gates), key=len)]
        cuda_only = any(map(CUDA_ONLY.search, gates))
        if cuda_only == (device == "cuda") or (not cuda_only and any(map(EITHER_DEVICE.search, gates))):
            tests.append(Test(name, _ranks(gates, device), getattr(function, "__unittest_skip_why__", "")))
    return module, tests
