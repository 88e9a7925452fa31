"""Bad arguments and failures, on a communicator of three processes."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covey
import covey.jax as cj


def check_a_bad_argument_costs_nothing(comm):
    x = jnp.ones((4, 2))
    for kind, message, call in [
        (TypeError, "either a communicator or axis_name", lambda: cj.all_reduce(x)),
        (TypeError, "not both", lambda: cj.all_reduce(x, comm, axis_name="a")),
        (TypeError, "for an axis, pass axis_name=", lambda: cj.all_reduce(x, "a")),
        (ValueError, "and there is none", lambda: cj.all_reduce(x, axis_name="a")),
        (ValueError, "op is 'mean'.*'avg'", lambda: cj.all_reduce(x, comm, "mean")),
        (ValueError, "does not apply to float32", lambda: cj.all_reduce(x, comm, "xor")),
        (TypeError, "no option 'out'", lambda: cj.all_reduce(x, comm, out=x)),
        (ValueError, "timeout is -1", lambda: cj.barrier(comm, timeout=-1)),
        (TypeError, "no element type int4", lambda: cj.broadcast(np.zeros(2, jnp.int4), comm)),
        (TypeError, "cannot combine random keys", lambda: cj.all_reduce(jax.random.key(0), comm)),
        (ValueError, "root is 3", lambda: cj.broadcast(x, comm, 3)),
        (TypeError, "static argument", lambda: jax.jit(lambda root: cj.broadcast(x, comm, root))(0)),
        (ValueError, "4 rows, which 3 ranks cannot share", lambda: cj.reduce_scatter(x, comm)),
        (ValueError, "a scalar lacks", lambda: cj.all_to_all(1.0, comm)),
        (ValueError, "counts call for 6", lambda: cj.scatter(x, comm, counts=[1, 2, 3])),
        (ValueError, "one count for each", lambda: cj.all_gather(x, comm, counts=[4])),
        (ValueError, "both send_counts and", lambda: cj.all_to_all(x, comm, send_counts=[1, 1, 2])),
        (TypeError, "peer must be an integer", lambda: cj.send(x, comm)),
        (ValueError, "repeats a source", lambda: cj.permute(x, comm, [(0, 1), (2, 1)])),
        (NotImplementedError, "no derivative", lambda: jax.grad(cj.all_reduce)(1.0, comm, "product")),
    ]:
        with pytest.raises(kind, match=message):
            call()
    with pytest.raises(covey.StateError, match="cannot be in a Covey group"), comm.group():
        cj.all_reduce(x, comm)
    assert cj.all_reduce(x, comm)[0, 0] == 3


def check_a_wrong_shape_names_its_rank(comm):
    """The odd one is the last, since it is blamed in a tie too, as when another rank is late."""
    x = np.ones(5 if comm.rank == 2 else 4, np.float32)
    program = jax.jit(lambda x: cj.all_reduce(x, comm)).lower(x).compile()
    comm.barrier()
    with pytest.raises(covey.MismatchError, match="rank 2 passed 5 float32") as raised, cj.errors():
        result = program(x).block_until_ready()
        assert np.isnan(result).all()  # a GPU fails after the launch
        cj.synchronize()
    assert raised.value.ranks == [2]
    with pytest.raises(Exception, match="rank 2 passed 5 float32"):
        program(x).block_until_ready()
    with pytest.raises(covey.MismatchError):
        cj.all_reduce(x, comm).block_until_ready()


def check_a_timeout_names_the_absent_rank(comm):
    child = comm.split(0 if comm.rank < 2 else None)
    if child:
        cj.barrier(child)
        child.synchronize()
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(covey.TimeoutError) as raised:
            cj.barrier(child, timeout=0.2)
            child.synchronize()
        assert raised.value.ranks == [1]
    comm.barrier()
    if child:
        with contextlib.suppress(covey.TimeoutError):  # rank 1 learns of it here
            child.close()


def check_a_closed_communicator(comm):
    child = comm.split(0)
    program, x = jax.jit(lambda x: cj.all_reduce(x, child)), jnp.ones(2)
    assert program(x)[0] == 3
    child.close()
    with pytest.raises(covey.StateError, match="closed"), cj.errors():
        program(x).block_until_ready()
    with comm.split(0) as other:  # which may get the same address
        assert cj.all_reduce(x, other)[0] == 3
        with pytest.raises(covey.StateError, match="closed"), cj.errors():
            program(x).block_until_ready()
    with pytest.raises(covey.StateError, match="closed"):
        cj.all_reduce(x, child)


def survive_a_death(comm):
    program = jax.jit(cj.all_reduce, static_argnums=1)
    x = jnp.ones(2)
    assert program(x, comm)[0] == 3
    comm.barrier()
    if comm.rank == 1:
        os._exit(1)
    with pytest.raises(covey.PeerLostError, match="rank 1") as raised, cj.errors():
        program(x, comm).block_until_ready()
        cj.synchronize()
    assert (raised.value.ranks, raised.value.cause) == ([1], "died")
    with comm, comm.shrink() as survivors:
        assert program(x, survivors)[0] == 2
