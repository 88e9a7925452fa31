"""PyTorch and JAX inside a pool's ranks."""

import importlib.util

import numpy as np
import pytest

import covey

pytestmark = pytest.mark.timeout(400)
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)


@on_each_device
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_process_group_needs_no_argument_and_can_be_made_again(device, capsys):
    with covey.Pool(2, device=device) as pool:
        pool.run(f"""
            import torch, torch.distributed as dist, covey.torch
            def total():
                x = torch.full((2,), dist.get_rank() + 1.0, device="cpu" if {device == "cpu"} else comm.device)
                dist.all_reduce(x)
                return x
            dist.init_process_group("covey")
            total().tolist()  # the first call compiles, for longer than a rank may go on after another's failure
        """)
        with pytest.raises(NameError):
            pool.run("total(); misspelt")
        assert [(x.device.type, x.tolist()) for x in pool["total()"]] == [("cpu", [3, 3])] * 2
        assert pool["covey.torch._watchdog.ends_process()"] == [False] * 2
        for _ in range(2):
            with pytest.raises(AssertionError):
                pool.run("assert comm.rank\ntotal().tolist()")
            assert "make these again: the process group" in capsys.readouterr().err
            assert pool["any(channel.is_reported for channel in dist.group.WORLD.channels)"] == [True] * 2
            pool.run("dist.destroy_process_group(); dist.init_process_group('covey')")
            assert pool["total().tolist(), comm.all_reduce(1)"] == [([3, 3], 2)] * 2


@on_each_device
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_takes_the_communicator_and_the_next_one(device, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", device)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    total = "jax.jit(lambda x: covey.jax.all_reduce(x, comm))(jax.numpy.full(2, comm.rank + 1.0))"
    with covey.Pool(2, device=[0, 0] if device == "cuda" else None) as pool:
        pool.run("import jax, covey.jax")
        assert [(type(x), x.tolist()) for x in pool[total]] == [(np.ndarray, [3, 3])] * 2
        with pytest.raises(AssertionError):
            pool.run(f"assert comm.rank\n{total}.tolist()")
        assert pool[f"{total}.tolist()"] == [[3, 3]] * 2
