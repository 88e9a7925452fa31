"""One job whose ranks are a C program, a Python script and a Rust program, each with its own build of the core.

The programs are in mixed/. Each line of the file `plan` is a step: a call, a type, an op, and the elements of the input
and of the output. A rank reads `input-STEP-RANK` and writes `output-STEP-RANK`. An argument names its GPU.
"""

import itertools
import os
import shlex
import sys
from collections import namedtuple

import numpy as np
import pytest
from crates import BUILD_SECONDS, ROOT, run
from harness import reference

SOURCES = ROOT / "tests/rust/mixed"
SIZE = 3
REDUCTIONS = ["all_reduce", "reduce_scatter"]
MOVES = ["all_gather", "all_to_all", "broadcast", "ring", "put"]

Step = namedtuple("Step", "call type op input_count output_count")

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def plan(types, ops, pieces):
    calls = [*itertools.product(REDUCTIONS, ops), *itertools.product(MOVES, ["sum"])]
    steps = []
    for (call, op), kind, piece in itertools.product(calls, types, pieces):
        counts = {"reduce_scatter": (SIZE * piece, piece), "all_gather": (piece, SIZE * piece)}
        steps.append(Step(call, kind, op, *counts.get(call, (SIZE * piece, SIZE * piece))))
    return steps


def expected_outputs(step, inputs):
    if step.call in REDUCTIONS:
        result = reference.reduce(step.op, inputs)
        return [result] * SIZE if step.call == "all_reduce" else np.split(result, SIZE)
    if step.call == "all_to_all":
        return [np.concatenate([np.split(each, SIZE)[rank] for each in inputs]) for rank in range(SIZE)]
    if step.call in ("ring", "put"):
        return [inputs[rank - 1] for rank in range(SIZE)]
    return [np.concatenate(inputs) if step.call == "all_gather" else inputs[-1]] * SIZE


def inputs_of(number, step):
    return [reference.data(step.type, number, rank, step.input_count) for rank in range(SIZE)]


def check_job(folder, commands, steps, environment):
    (folder / "plan").write_text("".join(" ".join(map(str, step)) + "\n" for step in steps))
    for number, step in enumerate(steps):
        for rank, data in enumerate(inputs_of(number, step)):
            data.tofile(folder / f"input-{number}-{rank}")
    choices = "".join(f"{rank}) exec {shlex.join(map(str, command))};; " for rank, command in enumerate(commands))
    job = [sys.executable, "-m", "covey", "run", "-n", str(SIZE), "sh", "-c", f"case $COVEY_RANK in {choices}esac"]
    run(*job, cwd=folder, environment=environment | {"COVEY_TIMEOUT": "200"}, timeout=400)
    for number, step in enumerate(steps):
        for rank, expected in enumerate(expected_outputs(step, inputs_of(number, step))):
            found = np.fromfile(folder / f"output-{number}-{rank}", expected.dtype)
            reference.assert_same_bits(found, expected, f"{step} on rank {rank}, {commands[rank]}")
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="module")
def commands(program, request, tmp_path_factory):
    rust = program("mixed-rank")
    archive = request.getfixturevalue("libraries") / "libcovey.a"
    c = tmp_path_factory.mktemp("mixed") / "rank"
    run("cc", SOURCES / "rank.c", "-I", ROOT / "libcore/include", archive, "-pthread", "-ldl", "-lm", "-o", c)
    return [[c], [sys.executable, SOURCES / "rank.py"], [rust]]


def test_the_data_would_show_another_order_of_the_ranks():
    inputs = inputs_of(0, Step("all_reduce", "float32", "sum", 999, 999))
    assert reference.reduce("sum", inputs).tobytes() != reference.reduce("sum", inputs[::-1]).tobytes()


@pytest.mark.parametrize("first", range(SIZE), ids=["c-first", "python-first", "rust-first"])
def test_three_languages_get_the_same_bits_on_host_memory(commands, tmp_path, first):
    steps = plan(["bfloat16", "float16", "float32", "float64", "int8", "uint64"], ["sum", "avg", "max"], [1, 333])
    steps += plan(["bfloat16", "float32"], ["sum"], [100_003])
    check_job(tmp_path, commands[first:] + commands[:first], steps, os.environ)


def test_three_languages_get_the_same_bits_on_gpu_memory(commands, tmp_path, gpu_environment):
    steps = plan(["bfloat16", "float32"], ["sum"], [333, 100_003])
    check_job(tmp_path, [[*command, 0] for command in commands], steps, gpu_environment)
