"""Hears of each program with calls before XLA queues it on the CPU, on the thread that starts it.

jit's fast dispatch is C++, and has no hook there. But it puts questions to objects that belong to the program, so
these programs get a bell: an object whose answer first calls a listener. No other program is changed. A trial finds
which bell this JAX rings, and a program that can have none is dispatched in Python, which is slower and as safe.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy

from covey.jax import _private

Listener = Callable[[], None]
_FLOAT32 = numpy.dtype(numpy.float32)


@dataclasses.dataclass(frozen=True)
class _Uses:
    key: int


class _Constant(numpy.float32):
    """Before 0.12, JAX asks a program's constant arguments for their dtype, unused ones too."""

    __slots__ = ("listener",)
    listener: Listener

    @property
    def dtype(self) -> Any:
        self.listener()
        return _FLOAT32

    @classmethod
    def add(cls, fast: Any, program: "_Program") -> Any:
        bell = cls(0)
        bell.listener = program.listener
        return fast._replace(const_args=[bell, *fast.const_args], kept_var_bitvec=[False, *fast.kept_var_bitvec])


@dataclasses.dataclass
class _Layout:
    """If an argument is an array of JAX's and the program wants a layout for it, JAX asks which."""

    listener: Listener
    present: Any

    def _to_xla_layout(self, _: Any) -> Any:
        self.listener()
        return self.present

    @classmethod
    def add(cls, fast: Any, program: "_Program") -> Any:
        index, present = getattr(program.latest, "array", None) or (None, None)
        layouts = list(fast.in_device_local_layouts)
        if index is None or layouts[index] is not None:
            return None
        layouts[index] = cls(program.listener, present)
        return fast._replace(in_device_local_layouts=layouts)


class _Program:
    def __init__(self, listener: Listener, bell: Any) -> None:
        self.listener, self.bell = listener, bell
        self.latest = threading.local()  # of the dispatch in Python, whose like JAX will dispatch fast from then on

    def start_in_python(self, place: Callable[[Any], Any], arguments: Any) -> Any:
        self.listener()
        placed = place(arguments)
        if self.bell is _Layout:
            self.latest.array = next(
                (
                    (index, _private.xla_layout(x))
                    for index, (x, there) in enumerate(zip(arguments, placed, strict=True))
                    if _private.is_array(x) and x.sharding.num_devices == there.sharding.num_devices
                ),
                None,
            )
        return placed


# By the id of XLA's executable, which whatever holds the value holds too.
_programs: "weakref.WeakValueDictionary[int, _Program]" = weakref.WeakValueDictionary()


def note_communicator(context: Any, key: int) -> None:
    """The note stays with the program when that is compiled, found in the cache, or pickled."""
    if "cpu" in context.module_context.platforms:
        context.module_context.add_keepalive(_Uses(key))
        _working_bell()  # now, so that running the program compiles nothing


def _watch(call: Any, listener: Listener, bell: Any) -> None:
    program = _programs.setdefault(id(call.xla_executable), _Program(listener, bell))
    call.in_handler.handler = functools.partial(program.start_in_python, call.in_handler.handler)


def _rings(bell: Any) -> bool:
    x = jax.device_put(numpy.int32(0), jax.local_devices(backend="cpu")[0])
    starts: list[None] = []
    with jax.disable_jit(False), jax.no_tracing(False):
        trial = jax.jit(lambda x: jax.lax.neg(x)).lower(x).compile()
        _watch(trial._executable.unsafe_call, lambda: starts.append(None), bell)
        trial(x), trial(x)
    return len(starts) == 2


@functools.cache
def _working_bell() -> Any:
    return _private.outside_contexts(lambda: next(filter(_rings, (_Constant, _Layout)), None))


def listen(listener_for: Callable[[frozenset[int], Any], Listener]) -> None:
    """For each program with one device in this process, `listener_for` gets its communicators' keys and that device."""
    prepare_slow = _private.dispatching.ExecuteReplicated.__init__
    describe_fast = _private.dispatching.MeshExecutableFastpathData

    def prepare(call: Any, *args: Any, **kwargs: Any) -> None:
        prepare_slow(call, *args, **kwargs)
        keys = frozenset(each.key for each in call.keepalive or () if isinstance(each, _Uses))
        if keys and len(devices := call.xla_executable.local_devices()) == 1:
            _watch(call, listener_for(keys, devices[0]), _working_bell())

    def describe(*args: Any, **kwargs: Any) -> Any:
        fast = describe_fast(*args, **kwargs)
        program = _programs.get(id(fast.xla_executable))
        return fast if program is None else program.bell and program.bell.add(fast, program)

    _private.dispatching.ExecuteReplicated.__init__ = prepare
    _private.dispatching.MeshExecutableFastpathData = describe
