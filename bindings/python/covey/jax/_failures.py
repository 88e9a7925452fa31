"""From XLA's errors, which are only text, back to Covey's exceptions."""

import contextlib
import re
from collections.abc import Iterator

import jax

from covey import _errors
from covey.jax import _registry
from covey.jax._native import library

_STATUSES = {library.covey_status_name(status).decode(): status for status in range(2, 16)}
_FORM = re.compile(rf"\b({'|'.join(_STATUSES)}): (.*)", re.DOTALL)
_SYSTEM = 12
of_creations: dict[tuple[int, int], BaseException] = {}  # by a mesh's key and a device's ordinal


def status_of(error: BaseException) -> int:
    return next((status for status, kind in _errors._CLASSES.items() if type(error) is kind), _SYSTEM)


def _failures() -> list[BaseException]:
    """Those that only pass another on, from one axis to the next, come last."""
    found = list(of_creations.values())
    for comm in _registry.communicators():
        try:
            comm.check()
        except _errors.Error as error:
            found.append(error)
    return sorted(found, key=lambda error: _FORM.search(str(error)) is not None)


def _translate(text: str) -> BaseException | None:
    match = _FORM.search(text)
    if not match:
        return None
    status, reason = _STATUSES[match[1]], match[2]
    for error in _failures():
        if (line := str(error).partition("\n")[0][:1000]) and line in match[0]:
            return error
    return _errors.from_status(status, reason, [])


@contextlib.contextmanager
def errors() -> Iterator[None]:
    """Inside this, a program that a call has ended raises the covey.Error itself, and not JAX's error with its text.

    It is also a decorator.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # jit's fast path raises the second
        original = _translate(str(error))
        if original is None:
            raise
        raise original from error


def synchronize() -> None:
    """Waits for all programs that make calls, on the GPU too, and raises the failure of any open communicator."""
    _registry.wait_for_programs()
    if failures := _failures():
        raise failures[0]
