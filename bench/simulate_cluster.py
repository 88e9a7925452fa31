"""Prints the simulated tables of docs/planning.md, by asking the real planner about described machines."""

import os
import re
from pathlib import Path

from covey import _core

TOPOLOGIES = Path(__file__).resolve().parents[1] / "tests" / "topologies"
MACHINES = {"rails": 8, "pcie": 8, "rack": 4}  # with their GPUs
KIB, MIB, GIB = 2**10, 2**20, 2**30


def plan(machine: str, collective: str, size: int, ranks: int, hosts: int) -> list[str]:
    """The algorithm, microseconds, rounds, peers, and bytes of buffers and of schedule."""
    os.environ["COVEY_TOPOLOGY_FILE"] = str(TOPOLOGIES / f"{machine}.txt")
    text = _core.describe_plan(collective, size, True, ranks, str(hosts))
    found = re.search(r"memory: (\w+),.*?([\d.]+) us.*?(\d+) rounds, (\d+) peers.*?holds (\d+) .*?(\d+)", text, re.S)
    assert found, text
    return list(found.groups())


def bus_bandwidth(machine: str, ranks: int, hosts: int) -> str:
    size = 512 * MIB
    microseconds = float(plan(machine, "all_reduce", size, ranks, hosts)[1])
    return f"{size * 2 * (ranks - 1) / ranks / microseconds / 1e3:.1f}"


def main() -> None:
    print("| Collective | Size | Algorithm | Rounds | Connections | Buffers, MiB | Schedule, KiB | Time, ms |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for collective in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"):
        for label, size in (("64 KiB", 64 * KIB), ("1 GiB", GIB)):
            name, time, rounds, peers, buffers, lists = plan("rails", collective, size, 16384, 2048)
            memory = f"{int(buffers) / MIB:.1f} | {int(lists) // KIB}"
            print(f"| {collective} | {label} | {name} | {rounds} | {peers} | {memory} | {float(time) / 1e3:.2f} |")
    print("\n| Machine | 2 hosts, a GPU each | 2 full hosts | 18 full hosts | 16,384 GPUs |\n|---|--:|--:|--:|--:|")
    for machine, gpus in MACHINES.items():
        jobs = ((2, 2), (2 * gpus, 2), (18 * gpus, 18), (16384, 16384 // gpus))
        print(f"| {machine} | {' | '.join(bus_bandwidth(machine, *job) for job in jobs)} |")


if __name__ == "__main__":
    main()
