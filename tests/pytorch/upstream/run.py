"""Runs the distributed tests that ship in PyTorch's package against a backend, and prints each result as it comes.

python tests/pytorch/upstream/run.py [--device cuda] [-j 4] [--results FILE] [PATTERN...]

It fails unless each test passes, is one that PyTorch itself skips, or fails in the way that known.py says.
"""

import argparse
import collections
import dataclasses
import fnmatch
import json
import math
import multiprocessing.connection
import os
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path

import adapt
import known
import torch
from crew import Crew, Result


def run(module: types.ModuleType, tests: list[adapt.Test], jobs: int, timeout: float, end: float) -> Iterator[Result]:
    yield from (Result(test.name, "skipped", test.skip_reason) for test in tests if test.skip_reason)
    queue = collections.deque(test for test in tests if not test.skip_reason)
    crews = [Crew(module, timeout) for _ in range(jobs)]
    try:
        while (queue or any(crew.test for crew in crews)) and time.monotonic() < end:
            for crew in crews:
                if queue and not crew.test:
                    crew.start(queue.popleft())
            multiprocessing.connection.wait([pipe for crew in crews for pipe in crew.waiting], 0.2)
            yield from (result for crew in crews if crew.test and (result := crew.poll()))
    finally:
        for crew in crews:
            crew.close()


def read_results(path: Path | None) -> dict[str, Result]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {result.name: result for result in (Result(**json.loads(line)) for line in lines)}


def summarize(tests: list[adapt.Test], results: dict[str, Result], title: str) -> bool:
    """Says whether all is as expected."""
    outcomes = [results.get(test.name, Result(test.name, "not run")) for test in tests]
    counts = collections.Counter(result.outcome for result in outcomes)
    surprises = 0
    print()
    for result in outcomes:
        explanation = known.explain(result.name, result.reason)
        if result.outcome == "skipped":
            print(f"skipped by PyTorch: {result.name}: {result.reason}")
        elif result.outcome == "passed":
            if known.is_listed(result.name):
                print(f"passed, though listed in known.py: {result.name}")
        elif explanation:
            print(f"known: {result.name}: {explanation}")
        else:
            surprises += 1
            if result.outcome != "not run":
                print(f"UNEXPECTED: {result.name}: {result.outcome}: {result.reason}")
    print(f"{title}: {len(tests)} tests, " + ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common()))
    return not surprises


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help="tests' names, with shell wildcards, run in this order"
    )
    parser.add_argument("--backend", default="covey", help="gloo shows what fails whatever the backend")
    parser.add_argument("--device", choices=list(adapt.USUAL_RANKS), default="cpu")
    parser.add_argument("-j", "--jobs", type=int, default=max(2, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each test")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds for all")
    parser.add_argument("--results", type=Path, help="JSON lines, added to; what is as expected there is not run")
    parser.add_argument("-v", "--verbose", action="store_true", help="print tracebacks and the ranks' output")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    end = time.monotonic() + arguments.deadline
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "PYTORCH_PRINT_REPRO_ON_FAILURE": "0"}
    os.environ.pop("MASTER_ADDR", None)  # with it, one test would listen on a fixed port
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    module, tests = adapt.load(arguments.backend, arguments.device)
    tests = list(dict.fromkeys(t for p in arguments.patterns or ["*"] for t in tests if fnmatch.fnmatchcase(t.name, p)))
    if not tests:
        sys.exit(f"no test for --device {arguments.device} matches {' '.join(arguments.patterns)}")
    results = read_results(arguments.results)
    settled = {name for name, old in results.items() if old.outcome == "passed" or known.explain(name, old.reason)}
    # A failure costs new ranks, which take seconds to start on a GPU, so those that are expected come last.
    left = sorted((test for test in tests if test.name not in settled), key=lambda test: known.is_listed(test.name))
    for result in run(module, left, arguments.jobs, arguments.timeout, end):
        results[result.name] = result
        print(f"{result.outcome:9} {result.seconds:5.1f} s  {result.name}  {result.reason}".rstrip(), flush=True)
        if arguments.verbose and result.detail and not known.explain(result.name, result.reason):
            print(result.detail, flush=True)
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps(dataclasses.asdict(result)), file=file)
    return not summarize(tests, results, f"{arguments.backend}, {arguments.device}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    sys.exit(main())
