import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from covey import _command

ROOT = Path(__file__).resolve().parents[2]
TOPOLOGIES = ROOT / "tests/topologies"


@pytest.fixture
def command(capsys, monkeypatch):
    def run(line, machine="rails", code=0, **settings):
        for name, value in {"topology_file": TOPOLOGIES / f"{machine}.txt", **settings}.items():
            monkeypatch.setenv(f"COVEY_{name.upper()}", str(value))
        assert _command.main(line.split()) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def number(text, unit):
    return int(re.search(rf"(\d+) {unit}", text)[1])


@pytest.mark.parametrize(("machine", "nics"), [("rails", "01234567"), ("pcie", "00001111"), ("rack", "0123")])
def test_each_gpu_gets_its_nearest_nic(command, machine, nics):
    assert re.findall(r"nearest: mlx5_(\d)", command("topology", machine)) == list(nics)


def test_what_is_discovered_can_be_read_back(command, tmp_path):
    text = command("topology", topology_file="")
    (tmp_path / "host").write_text(text)
    assert text.startswith("covey-topology 1\n")
    assert command("topology", topology_file=tmp_path / "host") == text


@pytest.mark.parametrize(
    ("machine", "job", "lanes"),
    [
        ("rails", "-n 32 --hosts 4", 8),
        ("pcie", "-n 32 --hosts 4", 2),
        ("rack", "-n 72 --hosts 18", 4),
        ("rails", "-n 9 --hosts 0,1,0,1,0,1,0,0,0", 3),
    ],
)
def test_large_calls_use_every_nic_that_they_can(command, machine, job, lanes):
    assert number(command(f"plan all_reduce 1G --gpu {job}", machine), "lane") == lanes
    assert number(command(f"plan all_reduce 64 --gpu {job}", machine), "lane") == 1


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("hosts", [3, 4, 7, 64, 1000])
def test_a_large_all_reduce_sends_no_more_than_a_ring(command, hosts, transport):
    # The butterfly alone sends more, and the schedule test counts the bytes of the others.
    for size, ranks in itertools.product(("257K", "1M --gpu", "1G"), (hosts, 8 * hosts)):
        text = command(f"plan all_reduce {size} -n {ranks} --hosts {hosts}", transport=transport)
        assert "memory: butterfly" not in text


def test_a_huge_job_needs_few_rounds_and_peers_and_memory_that_does_not_grow(command):
    text = command("plan all_reduce 4G --gpu -n 16384 --hosts 2048")
    assert number(text, "rounds") <= 22
    assert number(text, "peers") <= 11
    assert number(text, "bytes of schedule") < 2**20
    assert number(command("plan all_reduce 4T --gpu -n 16384 --hosts 2048"), "bytes of buffers") < 2**27


def test_the_manual_holds_the_tables_that_the_simulation_prints(capsys, monkeypatch):
    monkeypatch.setenv("COVEY_TOPOLOGY_FILE", "")  # so that what the script sets is undone
    for name in ("ALGORITHM", "GPU_COMBINE", "ORDER", "TRANSPORT", "TUNING_FILE", "VERBS_DEVICES"):
        monkeypatch.delenv(f"COVEY_{name}", raising=False)
    runpy.run_path(str(ROOT / "bench/simulate_cluster.py"), run_name="__main__")
    plans, bandwidths = capsys.readouterr().out.split("\n\n")
    for table in (plans + "\n", bandwidths):
        assert f"\n\n{table}\n" in (ROOT / "docs/planning.md").read_text(), f"docs/planning.md should hold:\n{table}"


def microseconds(text):
    return float(re.search(r"([\d.]+) us", text)[1])


def test_the_way_of_gpu_data_follows_the_transport_and_the_size(command):
    line = "plan all_reduce {} --gpu -n 2 --hosts 2"
    small, direct = (command(line.format(size)) for size in ("1K", "512M"))
    staged = command(line.format("512M"), transport="plugin")
    on_cpu = command(line.format("512M"), transport="auto", gpu_combine="cpu")
    assert re.search("protocol: frames.*one block.*at most 1 blocks", small, re.S)
    assert re.search("protocol: one write.*GPUDirect.*at most 16 blocks", direct, re.S)
    assert re.search("pinned memory.*the GPU's", staged) and re.search("pinned memory.*the CPU's", on_cpu)
    assert 2**29 / 50e3 < microseconds(direct) < microseconds(staged) < microseconds(on_cpu)


@pytest.mark.parametrize("job", ["all_reduce 1G --gpu -n 32 --hosts 4", "all_gather 64M -n 12 --hosts 3"])
def test_no_rival_algorithm_is_faster_than_the_choice(command, job):
    first, *others = command(f"plan {job}").splitlines()
    rivals = [line for line in others if line.startswith("instead of") and line.split()[2] not in first]
    assert len(rivals) >= 2 and all(microseconds(line) >= microseconds(first) for line in rivals)


@pytest.mark.parametrize(("hosts", "rate"), [(1, 450e3), (2, 50e3)])
def test_a_send_takes_no_less_than_its_link_allows(command, hosts, rate):
    assert 2**29 / rate < microseconds(command(f"plan send 512M --gpu -n 2 --hosts {hosts}")) < 2**30 / rate


def test_a_ring_reduces_only_in_any_order(command):
    line = "plan reduce_scatter 64M -n 5 --hosts 5"
    assert "ring" not in command(line, algorithm="ring")
    assert re.search("memory: ring.*COVEY_ALGORITHM says so", command(line, algorithm="ring", order="any"))


def test_a_list_of_algorithms_may_name_collectives(command):
    def chosen(call):
        text = command(f"plan {call} -n 8 --hosts 8", algorithm="ring, all_reduce:tree, all_reduce:logarithmic")
        return re.search(r"memory: (\w+).*COVEY_ALGORITHM says so", text)[1]

    assert [chosen(call) for call in ("all_gather 64M", "all_reduce 64M")] == ["ring", "logarithmic"]
    assert "no collective" in command("plan reduce 1M -n 2 --hosts 2", code=2, algorithm="sum:tree")
    assert "a list such as" in command("plan reduce 1M -n 2 --hosts 2", code=2, algorithm="ring,reduce:")


def test_a_table_overrides_the_model_for_its_layout_and_sizes(command, tmp_path):
    table = tmp_path / "table"
    table.write_text("covey-tuning 1\nall_reduce host 8 4 1M tree 2 64K\n")
    text = command("plan all_reduce 1M -n 8 --hosts 4", tuning_file=table)
    assert re.search("tree, 2 lanes, chunks of 65536 bytes.*the tuning table says so", text)
    for other in ("2M -n 8 --hosts 4", "1M -n 8 --hosts 2", "1M -n 8 --hosts 4 --gpu"):
        assert "the cost model finds" in command(f"plan all_reduce {other}")


def test_tables_can_be_joined(command, tmp_path):
    table = tmp_path / "table"
    table.write_text("covey-tuning 1\nreduce host 8 4 - tree 0 0\ncovey-tuning 1\nreduce gpu 8 4 - direct 0 0\n")
    assert re.search("memory: tree.*table says", command("plan reduce 1M -n 8 --hosts 4", tuning_file=table))
    assert re.search("memory: direct.*table says", command("plan reduce 1M -n 8 --hosts 4 --gpu"))


@pytest.mark.parametrize(
    ("kind", "row", "complaint"),
    [
        ("tuning", "all_reduce host 8 4", "expected"),
        ("tuning", "send host 8 4 1M direct 0 0", "must be a collective"),
        ("tuning", "all_reduce disk 8 4 1M tree 0 0", "host or gpu"),
        ("tuning", "all_reduce host 4 8 1M tree 0 0", "ranks of the whole job come first"),
        ("tuning", "all_reduce host 8 4 1X tree 0 0", "must be a size"),
        ("tuning", "all_reduce host 8 4 1M spiral 0 0", "the algorithm must be"),
        ("tuning", "all_gather host 8 4 1M tree 0 0", "cannot use this algorithm"),
        ("tuning", "all_reduce host 8 4 1M tree -1 0", "the lanes"),
        ("tuning", "covey-tuning 2", "another version"),
        ("topology", "rdma a 0 1 r/a\nrdma a 0 1 r/b", "has this name"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_even_if_it_is_for_another_job(command, tmp_path, kind, row, complaint):
    text = f"covey-{kind} 1\n{row}"
    (tmp_path / "file").write_text(text)
    said = command("plan reduce 1M -n 2 --hosts 2", code=2, **{f"{kind}_file": tmp_path / "file"})
    assert re.search(f"COVEY_{kind.upper()}_FILE: line {len(text.splitlines())} of .*{complaint}", said)


def test_bad_input_is_refused_by_name(command, tmp_path):
    assert "is not a collective" in command("plan recv 1M -n 2 --hosts 2", code=2)
    assert 'the hosts are "x"' in command("plan reduce 1M -n 2 --hosts x", code=2)
    assert "Is a directory" in command("topology", code=1, topology_file=tmp_path)
    assert "COVEY_ALGORITHM=spiral" in command("plan reduce 1M -n 2 --hosts 2", code=2, algorithm="spiral")


def launch(*words, **settings):
    environment = {**os.environ, "COVEY_PRETEND_HOSTS": "3", "COVEY_INTERFACE": "lo", **settings}
    line = [sys.executable, "-m", "covey", "run", "-n", "3", sys.executable, *words]
    return subprocess.run(line, env=environment, input="", capture_output=True, text=True, timeout=100)


def test_tune_writes_a_table_that_a_job_then_follows(tmp_path):
    table = str(tmp_path / "table")
    result = launch("-m", "covey", "tune", "-o", table, "--largest", "1K", "--repeats", "1")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^\w+ host 3 3 ", Path(table).read_text(), re.M)) == 10
    result = launch("-c", "import covey; covey.init().all_reduce(1.0)", COVEY_TUNING_FILE=table, COVEY_LOG="debug")
    assert result.returncode == 0, result.stderr
    assert "as the tuning table says so" in result.stderr


def test_ranks_with_different_tables_are_refused(tmp_path):
    for rank, algorithm in enumerate(("tree", "tree", "direct")):
        (tmp_path / str(rank)).write_text(f"covey-tuning 1\nall_reduce host 3 3 - {algorithm} 0 0\n")
    program = (
        "import os, sys, covey; os.environ['COVEY_TUNING_FILE'] = sys.argv[1] + os.environ['COVEY_RANK']; covey.init()"
    )
    result = launch("-c", program, f"{tmp_path}/")
    assert result.returncode != 0
    assert "MismatchError" in result.stderr
    assert "the tuning table of rank 2 differs" in result.stderr
