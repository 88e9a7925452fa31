"""Usage: with_jax.py GPUS. JAX's own collectives, on a mesh of one device in each process."""

import functools
import os
import sys

import jax
import numpy as np
from client import RANK, SIZE, numbered, report, stacked
from jax._src.lib import xla_client

# JAX starts Gloo for any job of several processes, by default on the host's own address.
native = xla_client._xla
native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")

gpus = int(sys.argv[1])
address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(
    address,
    SIZE,
    RANK,
    local_device_ids=[RANK % gpus] if gpus else None,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
assert [device.process_index for device in jax.devices()] == list(range(SIZE))
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("ranks",))
ROWS = jax.sharding.PartitionSpec("ranks")


@jax.jit
@functools.partial(jax.shard_map, mesh=mesh, in_specs=ROWS, out_specs=ROWS)
def collectives(x):
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    return jax.lax.psum(x, "ranks"), jax.lax.all_gather(x, "ranks", tiled=True), jax.lax.ppermute(x, "ranks", ring)


for step, count in enumerate([64, 64, 500_000]):
    everyone = stacked(step, count)
    x = jax.make_array_from_process_local_data(jax.sharding.NamedSharding(mesh, ROWS), numbered(RANK, step, count))
    total, gathered, shifted = (np.asarray(each.addressable_data(0)) for each in collectives(x))
    np.testing.assert_array_equal(total, everyone.sum(0))
    np.testing.assert_array_equal(gathered, everyone.flatten())
    np.testing.assert_array_equal(shifted, everyone[RANK - 1])
jax.distributed.shutdown()
assert "covey" not in sys.modules
report()
