"""All that Covey uses of JAX's private interfaces, and three places where it steps in. _starts.py has a fourth.

Calls keep their order through an ordered effect, for which JAX threads a token from call to call. The changes below
touch only programs that have that effect.
"""

import concurrent.futures
import functools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

TESTED = "0.10.2, 0.11.2 and 0.12.2"


class Order(jax.extend.core.Effect):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "CoveyOrder"


ORDER = Order()

try:
    from jax._src import config, core, dispatch, distributed, effects, source_info_util, traceback_util, util
    from jax._src.interpreters import mlir, partial_eval, pxla
    from jax._src.lax.control_flow import loops
    from jax._src.lib import xla_client

    for _allowed in (
        effects.ordered_effects,
        effects.shardable_ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        _allowed.add_type(Order)
    # Other programs pass through this file too. Their errors and profiles must still point at their own lines.
    traceback_util.register_exclusion(__file__)
    source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)
    custom_call = mlir.custom_call
    needs_devices = dispatch.prim_requires_devices_during_lowering.add
    _create_token = mlir.create_token
    _check_vma = config._check_vma
    _distributed = distributed.global_state
    _lower_program = pxla._cached_lowering_to_hlo
    dispatching = pxla
    in_queue = xla_client.execution_stream_id
    get_queue, set_queue = xla_client._xla.get_execution_stream_id, xla_client._xla.set_execution_stream_id
    _wait_for_effects = dispatch.RuntimeTokenSet.block_until_ready
    _remat_scan = partial_eval.partial_eval_jaxpr_custom_rules[loops.scan_p]
    _ = core.ShapedArray((), bool).mat.varying, mlir.ModuleContext.replace, partial_eval.move_binders_to_front
    _ = pxla.MeshExecutableFastpathData.const_args, pxla.ExecuteReplicated.keepalive, pxla.InputsHandler.handler
except (ImportError, AttributeError, KeyError) as error:
    raise ImportError(
        f"covey.jax needs a part of JAX that jax {jax.__version__} lacks ({error}); it is known to work with {TESTED}"
    ) from error


def tracks_varying() -> bool:
    """Whether the enclosing shard_map has check_vma."""
    return bool(_check_vma.value)


def varying_axes(x: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(x).mat.varying)


def invariant(aval: Any, axes: tuple[Any, ...]) -> Any:
    return aval.update(manual_axis_type=aval.mat.update(varying=aval.mat.varying - set(axes)))


def varying(aval: Any, axes: tuple[Any, ...]) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=aval.mat.varying | set(axes)))


def distributed_job() -> tuple[Any, int, int] | None:
    """The key-value store of jax.distributed, this process's index, and how many there are."""
    if _distributed.client is None:
        return None
    return _distributed.client, _distributed.process_id, _distributed.num_processes


def is_array(x: Any) -> bool:
    """One that the fast dispatch takes as it is, unlike NumPy's or a random key."""
    return type(x) is xla_client.ArrayImpl


def xla_layout(x: Any) -> Any:
    return x._pjrt_layout._xla_layout()


def outside_contexts(function: Callable[[], Any]) -> Any:
    """Calls it on a new thread, which is inside none of JAX's. A pool would refuse once the main thread has ended."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()


# ---- Programs. JAX would pass the token from program to program too, in Python, which takes many times as long as a
# small collective. XLA's runtime already starts a thread's programs in order, as its own collectives need. So each
# program makes its own token, and shows JAX no effect.

_begin_p = jax.extend.core.Primitive("covey_begin")
_begin_p.multiple_results = True


def _begin(context: Any) -> list[Any]:
    module = context.module_context
    module.cached_primitive_lowerings[ORDER] = module.axis_context.device_assignment
    context.set_tokens_out(mlir.TokenSet(dict(context.tokens_in.items()) | {ORDER: _create_token()}))
    return []


mlir.register_lowering(_begin_p, _begin, cacheable=False)


def program_devices(context: Any) -> tuple[Any, ...]:
    """The devices of the program that is being lowered, in the order of its mesh."""
    return tuple(context.module_context.cached_primitive_lowerings[ORDER])


def _changed(program: Any, **changes: Any) -> Any:
    if isinstance(program, core.Jaxpr):
        return program.replace(**changes)
    constants = [] if "constvars" in changes else program.consts  # which a wrapper holds, before 0.11
    return type(program)(program.jaxpr.replace(**changes), constants)


def _mapped_depth(body: Any) -> int:
    """How many shard_maps lie around the innermost call."""
    return max(
        (
            (equation.primitive.name == "shard_map") + _mapped_depth(inner)
            for equation in body.eqns
            if ORDER in equation.effects
            for inner in core.jaxprs_in_params(equation.params)
        ),
        default=0,
    )


def _with_own_token(program: Any) -> Any:
    if jax.__version_info__ < (0, 11) and _mapped_depth(program) > 1:  # its XLA would abort the process
        raise ValueError("Covey's calls inside nested shard_maps need jax 0.11; use one shard_map over all the axes")
    begin = core.new_jaxpr_eqn([], [], _begin_p, {}, core.no_effects)
    return _changed(program, eqns=[begin, *program.eqns], effects=program.effects - {ORDER})


def step_in(finish_module: Callable[[Any], None], wait_for_calls: Callable[[], None]) -> None:
    """`finish_module` may change each lowered program, and `wait_for_calls` becomes part of jax.effects_barrier()."""
    with_own_token = util.weakref_lru_cache(_with_own_token)

    def lower_program(program: Any, *args: Any, **kwargs: Any) -> Any:
        if ORDER not in program.effects:
            return _lower_program(program, *args, **kwargs)
        lowered = _lower_program(with_own_token(program), *args, **kwargs)
        finish_module(lowered[0])
        return lowered

    def wait_for_effects(tokens: Any) -> None:
        wait_for_calls()
        _wait_for_effects(tokens)

    pxla._cached_lowering_to_hlo = functools.update_wrapper(lower_program, _lower_program, updated=())
    dispatch.RuntimeTokenSet.block_until_ready = wait_for_effects
    if hasattr(loops, "_scan_known_hoisting"):
        _keep_calls_in_loops(loops._scan_known_hoisting)


# ---- Loops. Before 0.12, differentiating a scan moves out of it whatever has the same operands in every iteration,
# effects too. A receive would run once.


def _keep_calls_in_loops(hoist: Callable[..., Any]) -> None:
    def hoist_unless_ordered(body: Any, constants: Any, residuals: int, *rest: Any) -> Any:
        if ORDER in body.effects:
            return body, list(constants), [False] * residuals, []
        return hoist(body, constants, residuals, *rest)

    def split_off_nothing(body: Any, unknown: list[bool], _: Any) -> Any:
        known = [not each for each in unknown]
        passed = [variable for variable, chosen in zip(body.invars, known, strict=True) if chosen]
        outside = _changed(body, constvars=[], invars=passed, outvars=passed, eqns=[], effects=core.no_effects)
        inside = partial_eval.move_binders_to_front(body, known)
        return outside, inside, [True] * len(body.out_avals), [each.aval for each in passed]

    # Under remat the hoisting is a step of a longer rule. This is that rule, with only that step replaced.
    steps = types.SimpleNamespace(**vars(partial_eval) | {"partial_eval_jaxpr_nounits": split_off_nothing})
    unhoisted = types.FunctionType(_remat_scan.__code__, _remat_scan.__globals__ | {"pe": steps})

    def remat_scan(policy: Any, unknown: Any, present: Any, equation: Any) -> Any:
        return (unhoisted if ORDER in equation.effects else _remat_scan)(policy, unknown, present, equation)

    loops._scan_known_hoisting = hoist_unless_ordered
    partial_eval.partial_eval_jaxpr_custom_rules[loops.scan_p] = remat_scan
