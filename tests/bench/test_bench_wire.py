"""The benchmark of narrow transport makes its link, and reports what it checked. Nothing here judges its times."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[2] / "bench/models/wire.py"
PROBE = "ip link add name near type veth peer name far; tc qdisc add dev near root tbf rate 1mbit burst 32k latency 1s"


@pytest.mark.slow
def test_it_reports_each_rate(tmp_path):
    probe = f"unshare -rn sh -ec 'PATH=$PATH:/usr/sbin:/sbin; {PROBE}'"
    if subprocess.run(["sh", "-c", probe], timeout=30, check=False).returncode:
        pytest.skip("it cannot make and shape network namespaces here")
    options = ["--mib", "1", "--repeats", "1", "--rates", "0.5", "1", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, PROGRAM, *options], check=True, timeout=120)
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["gbit_per_s"] for row in rows] == [0.5, 1]
    assert all(row["errors"]["plain"] < row["errors"]["int8"] < row["errors"]["float8"] for row in rows)
