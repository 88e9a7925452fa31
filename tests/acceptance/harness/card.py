"""Who holds the memory of the real GPUs, as nvidia-smi tells it. It opens no context, so asking changes nothing."""

import contextlib
import subprocess
from pathlib import Path

NEARLY_FULL = 0.9


def query(question):
    """Rows of two numbers. What the driver cannot tell is left out."""
    command = ["nvidia-smi", question, "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [[field.strip() for field in line.split(",")] for line in lines]
    return [tuple(map(int, row)) for row in rows if len(row) == 2 and all(map(str.isdecimal, row))]


def cards():
    """The MiB that each uses, and has."""
    return query("--query-gpu=memory.used,memory.total")


def holders():
    """MiB by process."""
    held = {}
    for process, amount in query("--query-compute-apps=pid,used_memory"):
        held[process] = held.get(process, 0) + amount
    return held


def is_nearly_full():
    return any(used >= NEARLY_FULL * total for used, total in cards())


def describe(process):
    """Its command line and, since pooled ranks all have the same one, the test that started it."""
    parts = []
    with contextlib.suppress(OSError):
        parts += Path(f"/proc/{process}/cmdline").read_bytes().split(b"\0")
        variables = Path(f"/proc/{process}/environ").read_bytes().split(b"\0")
        parts += [each for each in variables if each.startswith((b"PYTEST_XDIST_WORKER=", b"PYTEST_CURRENT_TEST="))]
    return " ".join(b" ".join(part[:200] for part in parts).decode(errors="replace").split()) or "(it has ended)"


def report():
    lines = [f"GPU {index}: {used} of {total} MiB in use" for index, (used, total) in enumerate(cards())]
    held = holders()
    lines.append(f"{len(held)} processes hold {sum(held.values())} MiB")
    lines += [f"{held[each]:6} MiB  {each:7}  {describe(each)}" for each in sorted(held, key=held.get, reverse=True)]
    return "\n".join(lines)
