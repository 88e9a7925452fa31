import functools
import shutil
import subprocess

import pytest
from harness.pool import Pool

POOL = pytest.StashKey[Pool]()


@pytest.fixture(scope="session")
def pool(tmp_path_factory, pytestconfig):
    pool = pytestconfig.stash[POOL] = Pool(tmp_path_factory.mktemp("pool"))
    yield pool
    pool.close()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Idle ranks keep their contexts only for a next file that starts by using them."""
    if nextitem is None or nextitem.path == item.path or POOL not in item.config.stash:
        return
    if nextitem.path.parent != item.path.parent or "pool" not in nextitem.fixturenames:
        item.config.stash[POOL].leave_gpu()


@pytest.fixture
def run(pool, placement):
    """run(size, work, settings) calls work(me) on each rank of the test's placement; see Pool.run."""
    return functools.partial(pool.run, placement)


@pytest.fixture
def own_network():
    """A wrapper that gives each process a network namespace, all under one user namespace that may join them."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc", "nft") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    probe = (
        "ip link add name near type veth peer name far; ip link add name hub type bridge; nft add table inet probe; "
        "tc qdisc add dev near root tbf rate 1mbit burst 32k latency 1s; echo ready; read -r end"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "-rn", "sh", "-ec", probe], text=True, **pipes) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip(f"cannot make and shape network namespaces here: {holder.stderr.read().strip()}")
        yield "nsenter", "-t", str(holder.pid), "-U", "--preserve-credentials", "unshare", "-n"
