"""Ids whose maker is not on rank 0's host. Hosts are network namespaces, each with a boot id of its own."""

import sys

from harness.namespaces import Hosts, finish

PROGRAM = """
import os, sys, time
import covey
from covey.ffi import check, ffi, lib

def wait_until(condition):
    while not condition():
        time.sleep(0.01)

def has_broker():
    def name_of(thread):
        try:
            return open(f"/proc/self/task/{thread}/comm").read()
        except OSError:
            return ""
    return "covey-broker\\n" in map(name_of, os.listdir("/proc/self/task"))

if sys.argv[1] == "maker":
    made = ffi.new("covey_unique_id *")
    check(lib.covey_unique_id_create_brokered(made))
    wait_until(has_broker)
    with open("draft", "wb") as file:
        file.write(ffi.buffer(made))
    os.rename("draft", "id")
    wait_until(lambda: not has_broker())
    print("the broker has ended")
else:
    wait_until(lambda: os.path.exists("id"))
    identity, rank = open("id", "rb").read(), int(sys.argv[1])
    with covey.connect(identity, rank, 3) as comm:
        print("sum", comm.all_reduce(rank + 1), "on", comm.host_count)
    wait_until(lambda: os.path.exists("over"))
    try:
        covey.connect(identity, rank, 3)
    except covey.PeerLostError as error:
        print(error)
"""


def test_the_maker_is_no_rank_and_ends_its_thread_once_all_have_joined(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with Hosts(2, tmp_path) as hosts:

        def start(host, role):
            (tmp_path / f"boot{role}").write_text(f"host {host}\n")
            script = f'mount --bind boot{role} /proc/sys/kernel/random/boot_id && exec "$@"'
            return hosts.start(host, ["unshare", "-m", "sh", "-c", script, "sh", sys.executable, "program.py", role])

        ranks = [start(0, 2), start(1, 1), start(1, 0)]
        assert "the broker has ended" in finish([start(0, "maker")])
        (tmp_path / "over").touch()
        output = finish(ranks)
    assert output.count("sum 6 on 2") == 3
    assert output.count("an id serves one creation") == 3
