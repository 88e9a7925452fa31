"""The cell magic %%covey. Nothing here imports IPython unless that already runs."""

import argparse
import contextlib
import gc
import itertools
import os
import shlex
import textwrap
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from covey._pool import naming, views
from covey._pool.cells import Cell
from covey._pool.session import Session

if TYPE_CHECKING:
    from covey._pool.pool import Pool

__tracebackhide__ = True  # IPython then leaves this file's frames out

_pools: list["weakref.ref[Pool]"] = []  # the latest last
_held: list["Pool"] = []  # that one, which in IPython needs no name
_names: set[str] = set()  # of cells


def _refuse(message: str) -> NoReturn:
    from IPython.core.error import UsageError

    raise UsageError(message) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse(f"{message}\n{self.format_usage().strip()}")


def _listed(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(map(str.isidentifier, names)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of variables, such as x,y")
    return names


def _parser() -> _Parser:
    about = "Runs the cell on the ranks of a covey.Pool, each with its own variables and its end of `comm`."
    parser = _Parser(prog="%%covey", description=about, add_help=False)
    lists: dict[str, Any] = {"type": _listed, "action": "extend", "default": [], "metavar": "NAMES"}
    parser.add_argument("-r", "--ranks", help="only on these, as in 0 or 0-2,5")
    parser.add_argument("-s", "--send", help="first copy these variables of the notebook's to the ranks", **lists)
    parser.add_argument("-f", "--fetch", help="then copy these back, each as a list of the ranks' values", **lists)
    parser.add_argument("-t", "--trace", action="store_true", help="record the cell's calls, and show the report")
    parser.add_argument("-p", "--pool", metavar="NAME", help="the variable that holds the pool; by default the latest")
    return parser


def _pool_of(shell: Any, name: str | None) -> "Pool":
    from covey._pool.pool import Pool

    if name is not None:
        if not isinstance(pool := shell.user_ns.get(name), Pool):
            _refuse(f"{name} is not a variable that holds a covey.Pool")
        return pool
    for reference in reversed(_pools):
        if (latest := reference()) is not None and not latest.closed:
            return latest
    _refuse("there is no open pool; first run a cell with: import covey; pool = covey.Pool(4)")


def _cell_of(shell: Any, line: str, source: str) -> Cell:
    """Its lines are numbered as the notebook shows them, with the magic's first."""
    history = getattr(shell.history_manager, "input_hist_raw", ())
    number = max(1, len(history) - 1)
    names = (f"<%%covey cell {number}{f', run {run}' * (run > 1)}>" for run in itertools.count(1))
    if source.lstrip("\n").startswith((" ", "\t")):  # as pasted from a function's body, which IPython also takes
        source = textwrap.dedent(source)
    cell = Cell(next(name for name in names if name not in _names), f"# %%covey {line}\n{source}")
    _names.add(cell.name)
    try:
        cell.compile()
    except SyntaxError as error:
        if (error.text or "").lstrip().startswith(("%", "!")):
            error.msg = "the ranks run plain Python, without IPython's % and ! commands"
        raise error.with_traceback(None) from None
    return cell


def _run(shell: Any, line: str, source: str) -> None:
    try:
        options = _parser().parse_args(shlex.split(line, comments=True))
        pool = _pool_of(shell, options.pool)
        ranks = naming.chosen(options.ranks, pool.size)
    except ValueError as error:
        _refuse(str(error))
    if missing := [name for name in options.send if name not in shell.user_ns]:
        _refuse(f"the notebook has no variable {missing[0]} to send")
    cell = _cell_of(shell, line, source)
    if options.send:
        pool._assign({name: shell.user_ns[name] for name in options.send}, ranks)
    with pool.trace() if options.trace else contextlib.nullcontext() as trace:
        values = pool._call(ranks, Session.show, cell)
    views.for_here(pool._transcript).write("stdout", {rank: [values[rank]] for rank in sorted(values) if values[rank]})
    for name in options.fetch:
        shell.user_ns[name] = pool.run(name, ranks=ranks)
    if trace:
        from IPython.display import display

        trace.title = cell.name.strip("<>")
        display(trace)


def register(shell: Any) -> None:
    from IPython.core.magic import no_var_expand

    def covey(line: str, cell: str) -> None:
        _run(shell, line, cell)

    covey.__doc__ = _parser().format_help()
    shell.register_magic_function(no_var_expand(covey), "cell")


def _release(pools: "list[Pool]") -> None:
    """IPython keeps the frames of errors, which would keep a pool that has been replaced, and its GPU memory."""
    for frame in gc.get_referrers(*pools) if pools else ():
        if type(frame) is FrameType and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
            with contextlib.suppress(RuntimeError):  # it still runs
                frame.clear()
                _ = frame.f_locals  # which renews the copy that the error's display has made


def activate(pool: "Pool") -> None:
    _pools[:] = [*(reference for reference in _pools if reference() not in (None, pool)), weakref.ref(pool)]
    if shell := views.shell():
        _held[:] = [pool]
        _release([other for reference in _pools[:-1] if (other := reference()) is not None])
        register(shell)
