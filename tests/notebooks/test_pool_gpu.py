"""A pool's ranks on a GPU: the simulator's in CI, and a real one."""

import importlib.util

import interrupting
import numpy as np
import pytest
from harness.ordering import assert_gone
from harness.pool import simulator_environment

import covey

# One kernel, so that it is compiled once.
SOURCE = r"""
#include "covey_device.h"

extern "C" __global__ void act(covey_device_window *window, int peer, int waits, volatile int *pointer)
{
    if (waits == 1) {
        covey_device_signal_wait(window, 0, 1, COVEY_DEVICE_THREAD);
    }
    while (waits == 2 && *(volatile int *)covey_device_window_local(window, 0) == 0) {
    }
    if (waits == 3) {
        *pointer = 1;
    }
    covey_device_put_value(window, peer, 4, 7, 4);
}
"""
PREPARE = """
import numpy as np
kept = covey.zeros(4, "int32", comm.device)
kept.copy_from(np.arange(4) + comm.rank)
window = comm.window(4, "int32", comm.device)
act.load(comm.device)
"""
real = pytest.mark.parametrize("shared_pool", ["real"], indirect=True)
pytestmark = pytest.mark.timeout(300)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture(scope="module", params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def shared_pool(request):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (simulator_environment() if request.param == "simulated" else {}).items():
            patch.setenv(name, value)
        made = covey.Pool(2, device="cuda", timeout=200)
    made.is_real = request.param == "real"
    with made:
        yield made


@pytest.fixture
def pool(shared_pool):
    shared_pool["act"] = covey.Kernel(SOURCE, "act")
    shared_pool.run(PREPARE)
    return shared_pool


def assert_whole(pool):
    assert [each.tolist() for each in pool["kept"]] == [[0, 1, 2, 3], [1, 2, 3, 4]]
    assert [each.tolist() for each in pool["comm.all_gather(kept[:1])"]] == [[0, 1]] * 2


def interrupt(pool, source, folder):
    return interrupting.interrupt(pool, f"{source}\nopen(f'{folder}/{{comm.rank}}', 'w').close()", folder)


def test_gpu_arrays_come_back_on_the_host_however_deep_they_lie(pool):
    [first, second] = pool["{'rows': [kept[1:3]]}"]
    assert isinstance(first["rows"][0], np.ndarray)
    assert (first["rows"][0].tolist(), second["rows"][0].tolist()) == ([1, 2], [2, 3])


def test_a_checked_kernels_fault_is_raised_by_the_cell_that_launched_it(pool):
    with pytest.raises(ValueError, match="covey_device_put_value with rank 2"):
        pool.run("act.launch(window, 2 * comm.rank, 0, None)")
    assert_whole(pool)


@pytest.mark.parametrize("wait", ["act.launch(window, 0, 1, None)", "comm.all_gather(kept)"])
def test_an_exception_frees_a_gpu_that_waits(pool, wait):
    assert_whole(pool)
    pool.run("act.launch(window, 0, 0, None)")
    with pytest.raises(AssertionError):
        pool.run(f"assert comm.rank\n{wait}")
    assert_whole(pool)


def test_an_interrupt_ends_kernels_that_wait(pool, tmp_path):
    interrupt(pool, "act.launch(window, 0, 1, None)", tmp_path)
    assert_whole(pool)


@pytest.mark.slow
def test_a_kernel_that_never_ends_costs_the_state(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("covey._pool.supervision._UNTIL_RESTART", 3.0)
    old = pool.pids
    assert "state is lost" in str(interrupt(pool, "act.launch(window, 0, 2, None)", tmp_path))
    assert_gone(old)
    pool.send(act=covey.Kernel(SOURCE, "act"))
    pool.run(PREPARE)
    assert_whole(pool)


def test_a_fatal_error_restarts_the_pool(pool):
    """The simulator ends the process instead."""
    old = pool.pids
    kind, words = (covey.CudaError, "rank 1 had a fatal CUDA error") if pool.is_real else (covey.Error, "rank 1")
    with pytest.raises(kind, match=f"{words}.*state is lost"):
        pool.run("act.launch(window, 0, 3 * comm.rank, None)")
    assert_gone(old)
    assert pool["'kept' in globals()"] == [False] * 2
    pool.send(act=covey.Kernel(SOURCE, "act"))
    pool.run(PREPARE)
    assert_whole(pool)


@pytest.mark.gpu
@real
def test_a_kernels_printf_is_the_cells_output(shared_pool, capsys):
    source = 'extern "C" __global__ void greet(int rank) { printf("kernel of %d\\n", rank); }'
    shared_pool.run(lambda comm: covey.Kernel(source, "greet").launch(comm.rank, device=comm.device))
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] kernel of 0", "[rank 1] kernel of 1"]


@pytest.mark.gpu
@real
@needs("torch")
@needs("cupy")
def test_frameworks_arrays_come_back_and_their_fatal_errors_restart(shared_pool):
    shared_pool.run("import cupy, torch; x = comm.all_reduce(torch.full((2,), comm.rank + 1.0, device=comm.device))")
    tensor, array, layer = shared_pool.fetch("x, cupy.arange(3), torch.nn.Linear(2, 2).cuda()", 1)
    assert (tensor.device.type, tensor.tolist(), type(array), array.tolist()) == ("cpu", [3, 3], np.ndarray, [0, 1, 2])
    assert layer(tensor).requires_grad and len(list(layer.parameters())) == 2
    with pytest.raises(covey.CudaError, match=r"rank 0 had a fatal CUDA error: device-side assert.*state is lost"):
        shared_pool.run("x[torch.tensor([5 - 5 * comm.rank], device=x.device)].item(); comm.barrier()")
    assert shared_pool["comm.all_reduce(1)"] == [2, 2]
