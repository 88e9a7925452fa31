"""Times narrow transport against the plain all-reduce, over TCP on a link of limited rate.

The two hosts are network namespaces, joined by a veth pair with a token bucket at each end. Nothing leads out of them.
It needs iproute2, unprivileged user namespaces, ml_dtypes, and a free core for each host.
"""

import argparse
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import covey

ADDRESSES = ("192.0.2.1", "192.0.2.2")
PORT = 29400
PATIENCE = 60
BUCKET = "burst 128kb limit 4mb"  # holds two of the kernel's largest packets, so an idle link saves up little
ERRORS = {None: 0.002, "float8": 0.04, "int8": 0.012}  # in norm, at most
TARGET = 1.7
SATURATED = 0.9  # of the link's rate. Frame headers take 4%, and acknowledgements a little more


def configure(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True, timeout=PATIENCE)


def await_carrier(link: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while b"state UP" not in subprocess.check_output(["ip", "link", "show", link]):
        if time.monotonic() > deadline:
            sys.exit(f"{link} did not come up")
        time.sleep(0.02)


def data_of(rank: int, count: int) -> Any:
    return np.random.default_rng(rank).standard_normal(count, np.float32).astype(ml_dtypes.bfloat16)


def check(comm: covey.Communicator, result: Any, exact: Any, wire: str | None) -> float:
    """Returns the error in norm."""
    error = float(np.sqrt(np.square(result.astype(np.float32) - exact).sum() / np.square(exact).sum()))
    checksums = comm.all_gather_object(int(result.view(np.uint16).sum(dtype=np.uint64)))
    if not error <= ERRORS[wire] or checksums[0] != checksums[1]:
        sys.exit(f"with wire={wire} the result is off by {error:.2%}, and the ranks' checksums are {checksums}")
    return error


def measure(comm: covey.Communicator, options: argparse.Namespace) -> list[dict[str, Any]]:
    """The wires take turns. A call counts until the slower rank has ended it, and the first of each is left out."""
    count = options.mib << 19
    given = data_of(comm.rank, count)
    exact = given.astype(np.float32) + data_of(1 - comm.rank, count).astype(np.float32)
    x = np.empty_like(given)
    rows = []
    for rate in options.rates:
        configure(f"tc qdisc replace dev wire{comm.rank} root tbf rate {rate}gbit {BUCKET}")
        times: dict[str | None, list[float]] = {wire: [] for wire in ERRORS}
        errors = {}
        for _ in range(options.repeats + 1):
            for wire in ERRORS:
                x[:] = given
                comm.barrier()
                start = time.perf_counter()
                comm.all_reduce(x, wire=wire)
                times[wire].append(comm.all_reduce(time.perf_counter() - start, "max"))
                errors[wire] = check(comm, x, exact, wire)
        seconds = {wire: statistics.median(each[1:]) for wire, each in times.items()}
        rows.append(
            {
                "gbit_per_s": rate,
                "link_share": 8 * x.nbytes / seconds[None] / (rate * 1e9),
                "seconds": {wire or "plain": each for wire, each in seconds.items()},
                "errors": {wire or "plain": each for wire, each in errors.items()},
            }
        )
    return rows


def table_of(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"| Link, Gbit/s | Plain, ms | Its share of the link | float8, ms | Ratio | int8, ms | Ratio | {TARGET}x |",
        "|--:|--:|--:|--:|--:|--:|--:|---|",
    ]
    for row in rows:
        plain, float8, int8 = (row["seconds"][name] for name in ("plain", "float8", "int8"))
        verdict = "met" if plain / float8 >= TARGET else "**missed**"
        if row["link_share"] < SATURATED:
            verdict = "the link is not the bottleneck"
        lines.append(
            f"| {row['gbit_per_s']:g} | {plain * 1e3:.0f} | {row['link_share']:.0%} | {float8 * 1e3:.0f} "
            f"| {plain / float8:.2f}x | {int8 * 1e3:.0f} | {plain / int8:.2f}x | {verdict} |"
        )
    return "\n".join(lines)


def take_part(rank: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank::2] or os.sched_getaffinity(0))
    link = f"wire{rank}"
    configure("ip link set lo up", f"ip address add {ADDRESSES[rank]}/24 dev {link}", f"ip link set {link} up")
    await_carrier(link)
    os.environ["COVEY_INTERFACE"] = link
    with covey.connect(f"{ADDRESSES[0]}:{PORT}", rank, 2, timeout=PATIENCE, connect_timeout=PATIENCE) as comm:
        if (comm.host_count, comm.transport) != (2, "tcp"):
            sys.exit("the ranks did not meet as two hosts over TCP")
        return measure(comm, options)


def command_of(rank: int) -> list[str]:
    return [sys.executable, __file__, *sys.argv[1:], f"--rank={rank}"]


def lead(options: argparse.Namespace) -> None:
    with subprocess.Popen(["unshare", "-n", *command_of(1)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdin and other.stdout
        try:
            other.stdout.readline()  # it has its namespace
            configure(f"ip link add name wire0 type veth peer name wire1 netns {other.pid}")
            other.stdin.close()
            rows = take_part(0, options)
            other.wait(PATIENCE)
        finally:
            other.kill()
    print(f"All-reduce of {options.mib} MiB of bfloat16 on two hosts, median of {options.repeats}\n\n{table_of(rows)}")
    if options.json:
        options.json.write_text(json.dumps({"mib": options.mib, "rows": rows}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 2.5, 5], help="in Gbit/s, each way")
    parser.add_argument("--mib", type=int, default=64, help="the buffer's size")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not min(*options.rates, options.mib, options.repeats) > 0:
        parser.error("--rates, --mib and --repeats must be positive")
    if options.rank == 0:
        lead(options)
    elif options.rank == 1:
        print(flush=True)
        sys.stdin.read()  # until the link is there
        take_part(1, options)
    else:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
            sys.exit(f"this needs {', '.join(missing)}; install util-linux and iproute2")
        os.environ |= {"COVEY_TRANSPORT": "tcp", "COVEY_SECRET": secrets.token_hex(16)}
        os.execvp("unshare", ["unshare", "-rn", *command_of(0)])


if __name__ == "__main__":
    main()
