"""covey.Pool."""

import functools
import itertools
import keyword
import operator
import os
import pickle
import textwrap
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from covey import _connect, _core, _devices
from covey._pool import blame, magic, naming, views
from covey._pool.cells import Cell
from covey._pool.conductor import Conductor, Plan, packed
from covey._pool.session import Session
from covey._pool.supervision import Errand
from covey._pool.transcript import Transcript

if TYPE_CHECKING:
    from typing_extensions import Self

    from covey._pool.benchmarks import Benchmark
    from covey._pool.traces import Trace

_BETWEEN_UPDATES = 0.5  # seconds
_NOTEBOOK_OUTPUT = 200_000  # characters of all ranks
_LEAST_OUTPUT = 4000
_TERMINAL_OUTPUT = 1 << 22

_sources = itertools.count(1)


def _output_limit(wanted: int | None, size: int) -> int:
    if wanted is None:
        return max(_LEAST_OUTPUT, _NOTEBOOK_OUTPUT // size) if views.in_notebook() else _TERMINAL_OUTPUT
    if not hasattr(wanted, "__index__"):
        raise TypeError(f"output_limit must be a number of characters, not {type(wanted).__name__}")
    if wanted < 1:
        raise ValueError(f"output_limit is {wanted}, but must be positive")
    return operator.index(wanted)


def _cell(source: str) -> Cell:
    cell = Cell(f"<pool source {next(_sources)}>", textwrap.dedent(source))
    cell.compile()  # so that bad syntax is refused here
    return cell


class Pool:
    """`n` local ranks that stay alive, each a process with variables of its own, among them `comm`.

    In IPython, `%%covey` runs a cell on the latest pool. `device`, `timeout` and `connect_timeout` are as in spawn.
    With `checked`, kernels link the checked device library unless they say otherwise. `output_limit` is how many
    characters of a rank's stdout, and of its stderr, are held until they are shown.
    """

    __module__ = "covey"

    def __init__(
        self,
        n: int,
        *,
        device: _devices.Device | Sequence[_devices.Device] = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        checked: bool = True,
        output_limit: int | None = None,
    ) -> None:
        self._size = _connect.checked_size(n)
        _core.Config(timeout=timeout, connect_timeout=connect_timeout)  # refuses bad values before anything starts
        options = {"timeout": timeout, "connect_timeout": connect_timeout}
        self._plan = Plan(_devices.of_ranks(device, self._size), options, bool(checked))
        self._transcript = Transcript(self._size, _output_limit(output_limit, self._size))
        self._conductor = Conductor(self._plan, self._transcript)
        weakref.finalize(self, self._conductor.close).atexit = False
        try:
            self.restart()
        except BaseException:
            self.close()
            raise
        self.activate()

    def __repr__(self) -> str:
        return f"<covey.Pool of {self._size} rank{'s' * (self._size > 1)}{', closed' * self.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a pool belongs to the process that made it, and cannot be pickled, copied or sent to its ranks"
        )

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size(self) -> int:
        return self._size

    @property
    def pids(self) -> list[int]:
        """Each rank's process, as `covey status` takes it."""
        return self._conductor.processes

    @property
    def closed(self) -> bool:
        return self._conductor.closing is not None

    def _attend(self, errand: Errand) -> None:
        """Shows the output until the errand is done. Whatever is raised here meanwhile interrupts it."""
        view, began = views.for_here(self._transcript), time.monotonic()
        raised = None
        while True:
            try:  # around the loop, since an interrupt can also strike between its turns
                while not errand.is_done and (errand.has_begun or not errand.interrupts):  # or it waits for its turn
                    if not errand.wait(_BETWEEN_UPDATES) and raised is None:
                        view.update(errand, time.monotonic() - began)
                break
            except BaseException as error:
                errand.interrupts.append(time.monotonic())
                raised = raised if isinstance(error, KeyboardInterrupt) else error
        view.finish(errand)
        if raised is not None or (raised := blame.error_of(errand)) is not None:
            try:
                raise raised
            finally:
                del raised  # or a cycle would hold the pool

    def _do(self, work: Callable[[Errand], None]) -> Errand:
        errand = Errand()
        try:
            self._conductor.submit(work, errand)
            self._attend(errand)
        finally:
            if not errand.is_done:  # an interrupt came outside the wait, and the work must not go on unwatched
                errand.interrupts.append(time.monotonic())
        return errand

    def _call(self, ranks: naming.Ranks, function: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        """Calls it with each rank's session."""
        chosen, call = naming.chosen(ranks, self._size), packed(function, *arguments)
        work = functools.partial(self._conductor.run, call=call, ranks=chosen, shows_figures=views.in_notebook())
        replies = self._do(work).replies
        return {rank: pickle.loads(replies.pop(rank).result or b"") for rank in chosen}

    def run(
        self, code: Callable[..., Any] | str, /, *args: Any, ranks: naming.Ranks = None, **kwargs: Any
    ) -> list[Any]:
        """Calls code(comm, *args, **kwargs) on all ranks, or on `ranks`, and returns their results.

        Source runs among the ranks' variables instead, and its result is its last expression, if it ends in one.
        GPU arrays come back in host memory.
        """
        if isinstance(code, str):
            if args or kwargs:
                raise TypeError("source takes no arguments; give the ranks its values with send() first")
            return list(self._call(ranks, Session.evaluate, _cell(code)).values())
        if not callable(code):
            raise TypeError(f"run takes a function or source, not {type(code).__name__}")
        return list(self._call(ranks, Session.call, code, args, kwargs).values())

    def send(self, /, *, ranks: naming.Ranks = None, **variables: Any) -> None:
        """Gives all ranks, or `ranks`, a copy of each variable."""
        self._assign(variables, ranks)

    def _assign(self, variables: dict[str, Any], ranks: naming.Ranks) -> None:
        for name in variables:
            if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"{name!r} cannot be the name of a variable")
        self._call(ranks, Session.assign, variables)

    def fetch(self, expression: str, rank: int | None = None) -> Any:
        """A list of each rank's value of a variable or an expression, or with `rank` the value there."""
        if not isinstance(expression, str):
            raise TypeError(f"fetch takes a variable's name or an expression as a str, not {type(expression).__name__}")
        if rank is not None and not hasattr(rank, "__index__"):
            raise TypeError(f"rank must be an integer, not {type(rank).__name__}")
        cell = _cell(expression)
        if cell.compile()[1] is None:
            raise ValueError(f"{expression!r} is no expression, so it has no value to fetch")
        values = list(self._call(rank, Session.evaluate, cell).values())
        return values if rank is None else values[0]

    def __getitem__(self, expression: str) -> list[Any]:
        values: list[Any] = self.fetch(expression)
        return values

    def __setitem__(self, name: str, value: Any) -> None:
        self._assign({name: value}, None)

    def trace(self) -> "Trace":
        """A `with` block in which the ranks' calls are recorded. Afterwards it displays as the report."""
        from covey._pool.traces import Trace

        return Trace(self)

    def bench(self, arguments: str = "--quick") -> "Benchmark":
        """Runs `covey bench` with these arguments, by default for as many ranks as the pool has and on their memory."""
        from covey._pool import benchmarks

        return benchmarks.of_command(self, arguments)

    def compare(self, *all_reduces: str, sizes: str = "1K,64K,1M") -> "Benchmark":
        """Times functions of the ranks' that sum a float32 array in place, beside comm.all_reduce, and checks them."""
        from covey._pool import benchmarks

        return benchmarks.of_functions(self, all_reduces, sizes)

    def activate(self) -> None:
        """Makes this the pool that %%covey uses, as making it did."""
        magic.activate(self)

    def restart(self) -> None:
        """Replaces the processes, and so drops their variables. The new ones get this one's present environment."""
        environment = os.environ | ({"MPLBACKEND": "module://covey._pool.figures"} if views.in_notebook() else {})
        self._do(functools.partial(self._conductor.restart, environment=environment))

    def close(self) -> None:
        """Ends the ranks and all that they have started. Closing twice does nothing."""
        was_closed = self.closed
        if (errand := self._conductor.close()) and not was_closed:
            self._attend(errand)
