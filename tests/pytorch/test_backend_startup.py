"""Registration, the rendezvous, settings, and the end of a script."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch_ranks import dist, torch


def works(me):
    x = torch.full((3,), me.rank + 1.0)
    dist.all_reduce(x)
    return x.tolist() == [me.size * (me.size + 1) / 2] * 3


def test_the_entry_point_loads_no_core(ranks):
    program = """if True:
        import sys, torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo" and "covey" not in sys.modules
        dist.destroy_process_group()
        dist.init_process_group("covey", store=dist.HashStore(), rank=0, world_size=1)
        dist.irecv(torch.ones(1), 0).get_future()
        dist.irecv(torch.ones(1))
        print(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item())
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr


def test_a_script_need_not_destroy_its_groups(ranks):
    def work(me):
        dist.all_reduce(torch.ones(100_000), group=dist.new_group(), async_op=True).get_future()
        return works(me)

    outcomes = ranks.launch(work, exit_in_full=True)
    assert [(each.value, each.status) for each in outcomes] == [(True, 0)] * 2
    assert not any("covey" in each.output.lower() for each in outcomes)


def test_a_forked_worker_leaves_in_good_order(ranks):
    def work(me):
        import covey.torch

        if me.rank == 1:
            worker = multiprocessing.get_context("fork").Process(target=me.init)
            worker.start()
            return worker.join()
        me.init()
        with pytest.raises(covey.PeerLostError) as caught:
            covey.torch.communicator().barrier()
        assert "closed" in str(caught.value)

    ranks.fresh(work, init=False)


def test_one_store_serves_again_after_any_end(ranks):
    def work(me):
        store = dist.FileStore(str(me.folder / "store"), -1)
        for absent in 0, 2:  # each leaves the keys of a creation that never ended
            while (me.rank, absent) == (1, 2) and not any(key.endswith("covey/round") for key in store.list_keys()):
                time.sleep(0.01)  # or it would blame rank 0 for being late
            if me.rank != absent:
                with pytest.raises(
                    dist.DistBackendError, match=rf"global ranks? (\d, )?{absent}.* at fault.*timed out"
                ):
                    me.init(store=store, timeout=0.1)
                dist.distributed_c10d._world.group_count = 0  # as in a new process
            store.set(f"{absent}/{me.rank}", "")
            store.wait([f"{absent}/{rank}" for rank in range(3)])
        for _ in range(2):
            me.init(store=store)
            assert works(me)
            dist.destroy_process_group()

    ranks.fresh(work, 3, init=False)


def test_no_port_opens_and_no_secret_stays_in_the_store(ranks):
    def work(me):
        me.init(store=(store := dist.FileStore(str(me.folder / "store"), -1)))
        assert not [key for key in store.list_keys() if "covey" in key]
        ours = {os.path.realpath(path).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()}
        tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
        assert not ours & {line.split()[9] for table in tables for line in table.splitlines()[1:]}
        dist.barrier()

    ranks.fresh(work, init=False, environment={"COVEY_INTERFACE": ""})


def test_nccls_variables_choose_the_network(ranks):
    def work(me):
        import covey

        seen = []
        connect = covey._connect.connect

        def watch(*arguments, **named):
            seen.append([covey.get_setting(name).value for name in ("interface", "verbs_devices")])
            return connect(*arguments, **named)

        covey._connect.connect = watch
        os.environ |= {"COVEY_INTERFACE": "", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_HCA": "^=mlx5_0:1"}
        me.init()
        dist.destroy_process_group()
        os.environ["COVEY_INTERFACE"] = "lo"  # which wins
        me.init()
        assert seen == [["=lo", "^=mlx5_0:1"], ["lo", "^=mlx5_0:1"]]
        assert covey.get_setting("verbs_devices").source == "default"

    ranks.fresh(work, 1, init=False)


def test_an_error_names_the_variable_that_chose_the_network(ranks):
    def work(me):
        with pytest.raises(dist.DistBackendError, match='NCCL_SOCKET_IFNAME="absent0" chooses no'):
            me.init()

    ranks.fresh(work, init=False, environment={"COVEY_INTERFACE": "", "NCCL_SOCKET_IFNAME": "absent0"})


@pytest.mark.parametrize("name", ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_BLOCKING_WAIT"])
def test_a_bad_variable_is_refused(ranks, name):
    def work(me):
        with pytest.raises(ValueError, match=f"{name} is '7'"):
            me.init()

    ranks.fresh(work, 1, init=False, environment={name: "7"})


def test_coveys_timeout_replaces_only_the_default(ranks):
    def work(me):
        me.init(timeout=dist.default_pg_timeout.total_seconds())
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0.05 s"):
            dist.irecv(torch.ones(1), 0).wait()
        dist.destroy_process_group()
        me.init(timeout=0.07)
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0.07 s"):
            dist.irecv(torch.ones(1), 0).wait()

    ranks.fresh(work, 1, init=False, environment={"COVEY_TIMEOUT": "50ms"})


@pytest.mark.slow
def test_torchrun_restarts_the_ranks(ranks, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""if True:
        import os, torch, torch.distributed as dist
        dist.init_process_group("covey")
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if dist.get_rank() == 1 and attempt == 0:
            os._exit(1)
        x = torch.ones(1)
        dist.all_reduce(x, group=dist.new_group())
        os.write(1, f"{attempt} {x.item()}\\n".encode())
    """)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "--max-restarts=1", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stdout) == (0, "1 2.0\n" * 2), done.stderr
