"""covey.jax in whole programs: importing, exit, the compilation cache, and many devices in a process."""

import importlib.util
import json
import re
import subprocess
from pathlib import Path

import pytest
from xla_jobs import FOLDER, ROOT, needs_jax, run_python

pytestmark = needs_jax
slow_or_gpu = pytest.mark.parametrize(
    "platform", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)


def succeeds(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_the_declarations_agree_with_jaxlib():
    theirs = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0]) / "include"
    ours = ROOT / "bindings/python/xla"
    command = ["c++", "-x", "c++", "-fsyntax-only", "-D_Static_assert=static_assert", f"-I{ours}", f"-I{theirs}"]
    subprocess.run([*command, FOLDER / "xla_layout.inc"], check=True, timeout=100)


@pytest.mark.slow
def test_importing_says_what_is_missing():
    program = """if True:
        import sys, pytest, covey
        assert "jax" not in sys.modules
        sys.modules["jax"] = None
        with pytest.raises(ImportError, match=r"pip install .covey.jax"):
            import covey.jax
        del sys.modules["jax"]
        from jax._src import effects, xla_bridge
        kept = vars(effects).pop("shardable_ordered_effects")
        with pytest.raises(ImportError, match=r"jax [0-9.]+ lacks.*shardable_ordered_effects.*known to work with"):
            import covey.jax
        effects.shardable_ordered_effects = kept
        import covey.jax
        assert not xla_bridge.backends_are_initialized()
    """
    succeeds("-c", program)


def test_more_devices_than_cores_beside_the_collectives_of_xla():
    program = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, pytest, covey, covey.jax as cj
        from xla_reference import data, slowly

        def body(x):
            odd = jax.lax.axis_index("a") % 2
            mine, theirs = (jax.lax.cond(odd == each, lambda y: slowly(y, 5), lambda y: y, x) for each in (0, 1))
            return cj.all_reduce(mine, axis_name=("a", "b")), jax.lax.psum(theirs, ("a", "b"))

        mesh = jax.make_mesh((4, 2), ("a", "b"))
        program = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P(("a", "b")), out_specs=jax.P()))
        for iteration in range(10):
            x = data(8, 5000, seed=iteration)
            for result in program(jax.device_put(x, jax.NamedSharding(mesh, jax.P(("a", "b"))))):
                np.testing.assert_array_equal(np.asarray(result)[0], x.sum(0))

        comm, (first, second, *_) = covey.init(), jax.devices()
        assert cj.all_reduce(jax.device_put(1.0, second), comm).device == second
        cj.barrier(comm)
        with pytest.raises(ValueError, match="the communicator's programs run on"):
            cj.all_reduce(jax.device_put(1.0, first), comm)
    """
    succeeds("-c", program, devices=8)


@slow_or_gpu
def test_exit_waits_for_programs(platform):
    program = """if True:
        import jax, numpy as np, covey.jax as cj
        from xla_reference import slowly
        comm = cj.init()
        x = np.arange(50_000, dtype=np.float32)
        if comm.rank == 0:
            jax.jit(lambda x: cj.send(slowly(x, 2000), comm, 1))(x)
        else:
            print("received", np.array_equal(cj.recv(x * 0, comm, 0), x))
    """
    output = succeeds("-c", program, ranks=2, platform=platform)
    assert "received True" in output and "Traceback" not in output, output


@pytest.mark.slow
def test_an_exception_reaches_the_peers_before_jax_waits_for_them():
    program = """if True:
        import jax, covey, covey.jax as cj
        from xla_reference import keep_gloo_on_loopback
        keep_gloo_on_loopback()
        comm = covey.init()
        cj.init_distributed(comm)
        mesh = jax.make_mesh((2,), ("a",))
        body = jax.shard_map(lambda: cj.all_reduce(1, axis_name="a"), mesh=mesh, in_specs=(), out_specs=jax.P())
        program = jax.jit(body)
        assert program().item() == 2
        comm.barrier()
        if comm.rank == 1:
            raise KeyError("planted")
        try:
            with cj.errors():
                program().block_until_ready()
        except covey.AbortedError as error:
            print("blamed", error.ranks)
    """
    output = run_python("-c", program, ranks=2).stdout
    assert "blamed [1]" in output, output


@pytest.mark.slow
def test_a_cached_program_runs_in_another_process(tmp_path):
    program = """if True:
        import jax, numpy as np, covey.jax as cj
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        comm = cj.init()
        program = jax.jit(lambda x: cj.all_reduce(x, comm)).lower(np.float32(0))
        events.clear()
        total = program.compile()(np.float32(comm.rank + 1)).item()
        print("sum", total, "hit" if "/jax/compilation_cache/cache_hits" in events else "miss")
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert "sum 3.0 miss" in succeeds("-c", program, ranks=2, **cache)
    assert succeeds("-c", program, ranks=2, **cache).count("sum 3.0 hit") == 2


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    options = "--ranks", 2, "--sizes", 2, "--seconds", 0.01, "--json", tmp_path / "times.json"
    page, before = tmp_path / "jax.md", (ROOT / "docs/jax.md").read_text()
    page.write_text(before)
    output = succeeds(ROOT / "bench/jax_all_reduce.py", *options, "--settings", "synchronous", "pinned", "--page", page)
    table = re.search(r"\| Processes .*Geometric mean[^\n]*", output, re.DOTALL)[0]
    head, tail = page.read_text().split(table)
    assert before.startswith(head) and before.endswith(tail) and "## Limits" in tail and "Geometric mean" not in tail
    cells = json.loads((tmp_path / "times.json").read_text())
    assert len(cells) == 4 and all(cell["gloo"] > 0 and cell["covey"] > 0 for cell in cells)


@pytest.mark.slow
def test_the_example_as_a_command():
    def curve(*options, **launch):
        output = succeeds(ROOT / "examples/jax/data_parallel.py", "--steps", 8, *options, **launch)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    alone = curve()
    assert len(alone) == 8
    assert curve(ranks=2) == pytest.approx(alone, rel=1e-3)
    assert curve("--mesh", devices=2) == pytest.approx(alone, rel=1e-3)
