"""A job on one host opens no port. tests/c/bootstrap_users.c checks that it admits only its own user."""

import os
import socket
import subprocess
import sys
import textwrap

from harness import observe
from harness.cases import LARGE, trial
from harness.placements import placed
from harness.pool import TESTS

import covey


def test_the_probe_sees_a_listener():
    before = observe.listening_ports()
    with socket.create_server(("127.0.0.1", 0)):
        assert len(observe.listening_ports()) == len(before) + 1


def test_a_launched_job_opens_no_port_even_while_its_ranks_join(tmp_path):
    program = """
        import os, pathlib, sys, time
        import covey
        from harness.observe import listening_ports

        looked = pathlib.Path(sys.argv[1])
        while os.environ["COVEY_RANK"] == "1" and not looked.exists():
            time.sleep(0.01)
        with covey.init(blocking=False, connect_timeout=30) as comm:
            time.sleep(0.3)
            assert comm.rank == 1 or not comm.ready
            assert not listening_ports()
            looked.touch()
            print("sum", comm.all_reduce(1), listening_ports())
    """
    command = [sys.executable, "-c", textwrap.dedent(program), str(tmp_path / "looked")]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    launcher = [sys.executable, "-m", "covey", "run", "-n", "2"]
    output = subprocess.check_output([*launcher, *command], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert output.count("sum 2 []") == 2


@placed(host="processes", simulator="own", gpu="mps")
def test_a_unique_id_stops_listening_once_all_have_joined(run):
    def work(me):
        identity = me.exchange(covey.unique_id() if me.rank == 0 else None)[0]
        with covey.connect(identity, me.rank, me.size, timeout=me.timeout, connect_timeout=30) as comm:
            trial(me, count=LARGE, comm=comm, kind="mixed").run()
            assert not observe.listening_ports()

    run(3, work, connect=False)
