"""The rest of JAX works as it does without Covey."""

import traceback

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import covey.jax as cj


def check_programs_and_errors_point_at_the_users_lines(comm):
    def plain(x):
        return jax.lax.scan(lambda carry, _: (jnp.cumsum(carry * jnp.sin(x)), None), x, length=2)[0].sum()

    for function in (plain, jax.checkpoint(plain), lambda x: cj.all_reduce(x, comm).sum()):
        text = jax.jit(jax.grad(function)).lower(np.ones(2, np.float32)).as_text(debug_info=True)
        assert __file__ in text and cj.__path__[0] not in text

    unknown = jax.extend.core.Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    with pytest.raises(NotImplementedError) as raised:
        jax.jit(unknown.bind)(1.0)
    assert cj.__path__[0] not in "".join(traceback.format_tb(raised.tb))


def check_waiting_with_jit_disabled(comm):
    with jax.disable_jit():
        assert cj.all_reduce(2.0, comm) == 2
        jax.effects_barrier()
        comm.barrier()


def check_waiting_after_every_array_is_deleted(comm):
    cj.barrier(comm)
    for array in jax.live_arrays():
        if array.shape == () and array.dtype == np.int32 and array.committed:  # spares those that JAX has cached
            array.delete()
    jax.effects_barrier()
    comm.barrier()
