"""Measures what the checks and the flight recorder cost a call of the smallest size.

No build of Covey can turn them off. So this cuts them out of a copy of the source, builds that copy before and after as
a wheel is built, and times an all-reduce of one float32 under each library in turn. A third arm is the first library
again, and shows how much of a difference is chance. The monitor thread, which wakes ten times a second, runs in all
three, so its share of a core is not counted.

    python bench/cost_of_checks.py [--gpu] [--seconds 30] [--folder FOLDER]
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from covey.bench import machine, mps

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("CMakeLists.txt", "cmake", "libcore", "kernels", "bindings/ir")
RANKS = 2

# A file, a text that it holds once, and what takes that text's place. Whatever a rank does only so that a fault can be
# found goes. The stamps and greetings stay, since they also tell that a peer has arrived, and so does the monitor.
CUTS = [
    # The flight recorder.
    (
        "libcore/api/record.h",
        "covey_ring *ring = covey_recorder_of(comm);",
        "return NULL; covey_ring *ring;",
    ),
    ("libcore/api/record.h", "if (status != COVEY_OK) {", "return status; {"),
    # Looking at the health word, and telling the monitor that a call is under way.
    ("libcore/comm/health.c", "if (*comm->failure_word == 0) {\n        return COVEY_OK;", "{ return COVEY_OK;"),
    ("libcore/collective/host_progress.h", "atomic_load_explicit(self->health, memory_order_relaxed) == 0", "true"),
    (
        "libcore/collective/host_progress.h",
        "atomic_store_explicit(&self->is_unfinished, is_unfinished, memory_order_relaxed);",
        "",
    ),
    (
        "libcore/comm/call_meeting.h",
        "atomic_store_explicit(&calls->slots[calls->rank].thread, thread, memory_order_relaxed);",
        "",
    ),
    # Publishing a host call, and hashing it into the stamp.
    (
        "libcore/comm/call_meeting.h",
        "atomic_store_explicit(&calls->slots[calls->rank].number, number, memory_order_release);",
        "return;",
    ),
    # Publishing and hashing a GPU call on the host.
    ("libcore/collective/gpu_engine.c", "covey_call_note_gpu(gpu->comm, &signature, start->captured);", ""),
    ("libcore/collective/gpu_engine.c", "= covey_operation_signature(batch, 1, gpu->size);", "= {0};"),
    (
        "libcore/collective/gpu_collectives.c",
        "covey_operation_signature(batch, next.plan.operations, gpu->size);",
        "(covey_signature){0};",
    ),
    (
        "libcore/collective/gpu_collectives.c",
        "covey_gpu_meeting_log(next->gpu, &next->signature, next->turn.captured);",
        "",
    ),
    ("libcore/collective/gpu_launch.c", "covey_signature_hash(signature)", "0"),
    # In the kernel: the failure word, the guard against overlapping calls, the comparison, and the progress counter.
    ("bindings/ir/covey_device_call.cuh", "failed = __ldcg(&comm->view.failed) != 0;", ""),
    ("bindings/ir/covey_device_call.cuh", "overlapped = opens && atomicExch(&comm->running, 1ull) != 0;", ""),
    ("bindings/ir/covey_device_call.cuh", "comm->running = 0;", ""),
    ("bindings/ir/covey_device_call.cuh", " && (line != 0 || data_of(seen) == call.launch.hash)", ""),
    (
        "bindings/ir/covey_device_call.cuh",
        "store_relaxed(progress_word(call, call.view.rank), call.view.sequence + 1);",
        "",
    ),
]


def without_checks(root: Path) -> dict[str, str]:
    """The new text of each file that changes."""
    texts = {name: (root / name).read_text() for name, _, _ in CUTS}
    for name, old, new in CUTS:
        if texts[name].count(old) != 1:
            raise SystemExit(f"{name} does not hold {old!r} exactly once; bring CUTS up to date")
        texts[name] = texts[name].replace(old, new)
    return texts


def build(folder: Path) -> dict[str, Path]:
    """The libraries by name. Those that the folder holds already are kept."""
    libraries = {name: folder / f"{name}.so" for name in ("checked", "unchecked")}
    if all(path.exists() for path in libraries.values()):
        return libraries
    source, output = folder / "source", folder / "build"
    for name in SOURCES:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        else:
            shutil.copyfile(ROOT / name, source / name)
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DCOVEY_LTO=ON", "-DCOVEY_TESTS=OFF", "-DCOVEY_BENCH=OFF"]
    subprocess.run(["cmake", "-S", source, "-B", output, *options], check=True, stdout=subprocess.DEVNULL)
    jobs = str(len(machine.new_results(look_for_gpu=False).machine.cores))
    for library, texts in zip(libraries.values(), ({}, without_checks(source)), strict=True):
        for name, text in texts.items():
            (source / name).write_text(text)
        made = subprocess.run(["cmake", "--build", output, "-t", "covey", "-j", jobs], capture_output=True, text=True)
        if made.returncode != 0:
            raise SystemExit(made.stdout + made.stderr)
        shutil.copyfile(output / "libcovey.so", library)
    return libraries


def require_preloading(library: Path, environment: dict[str, str]) -> None:
    """The loader passes over a library that it cannot preload, and then every arm would time the installed one."""
    variables = environment | {"LD_PRELOAD": str(library), "LD_TRACE_LOADED_OBJECTS": "1"}
    loaded = subprocess.run([machine.harness()], env=variables, capture_output=True, text=True, timeout=60).stdout
    if str(library) not in loaded or "libcovey.so" in loaded.replace(str(library), ""):
        raise SystemExit(f"{library} does not replace the installed library; use a --folder with no space or colon")


def time_once(library: Path, words: list[str], environment: dict[str, str]) -> list[float]:
    """Microseconds for each cell, from fresh processes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [str(machine.harness()), f"--board={folder}/board", f"--ranks={RANKS}", *words]
        variables = environment | {"LD_PRELOAD": str(library), "COVEY_TIMEOUT": "20"}
        ranks = []
        for rank in range(RANKS):
            process = subprocess.Popen([*command, f"--rank={rank}"], env=variables, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        lines = [line for process in ranks for line in process.communicate(timeout=120)[0].splitlines()]
    cells = [json.loads(line) for line in lines if line.startswith('{"kind": "cell"')]
    if any(process.returncode for process in ranks) or not cells or not all(cell["correct"] for cell in cells):
        raise SystemExit(f"the run under {library} failed, or gave a wrong result")
    return [cell["seconds"] * 1e6 for cell in cells]


def excess(times: list[float], bases: list[float]) -> str:
    """The median over the rounds, with the interval that holds 95% of the medians of resampled rounds."""
    percents = [100 * (each / base - 1) for each, base in zip(times, bases, strict=True)]
    draws = random.Random(1)
    medians = sorted(statistics.median(draws.choices(percents, k=len(percents))) for _ in range(1000))
    return f"{statistics.median(percents):+.1f}% ({medians[25]:+.1f} to {medians[-26]:+.1f})"


def measure(libraries: dict[str, Path], on_gpu: bool, seconds: float, environment: dict[str, str]) -> None:
    for library in libraries.values():
        require_preloading(library, environment)
    modes = ["eager", "graph"] if on_gpu else ["eager"]
    cores = machine.new_results(look_for_gpu=False).machine.cores[-RANKS:]
    words = ["--gpu"] if on_gpu else [f"--cores={','.join(map(str, cores))}"]
    words += [f"all_reduce,float32,4,{mode},plain" for mode in modes]
    arms = [*libraries.items(), ("again", libraries["checked"])]
    times: dict[str, list[list[float]]] = {name: [] for name, _ in arms}
    order = random.Random(1)
    deadline = time.monotonic() + seconds
    while not times["checked"] or time.monotonic() < deadline:
        for name, library in order.sample(arms, len(arms)):
            times[name].append(time_once(library, words, environment))
    print("| Memory | Mode | Rounds | With | Without | Cost | The same library twice |\n|---|---|---|---|---|---|---|")
    for index, mode in enumerate(modes):
        checked, unchecked, again = ([each[index] for each in times[name]] for name, _ in arms)
        medians = " | ".join(f"{statistics.median(each):.3f} us" for each in (checked, unchecked))
        costs = f"{excess(checked, unchecked)} | {excess(again, checked)}"
        print(f"| {'GPU' if on_gpu else 'Host'} | {mode} | {len(checked)} | {medians} | {costs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="on GPU memory, under a private MPS server if there is MPS")
    parser.add_argument("--seconds", type=float, default=30, help="to spend on timing")
    parser.add_argument("--folder", type=Path, help="keeps the libraries for the next run")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        libraries = build((arguments.folder or scratch).resolve())
        environment = machine.environment()
        if arguments.gpu and mps.is_installed():
            environment.pop("CUDA_VISIBLE_DEVICES", None)  # the server applies it, and renumbers the GPUs
            environment |= stack.enter_context(mps.server(scratch))
        measure(libraries, arguments.gpu, arguments.seconds, environment)


if __name__ == "__main__":
    main()
