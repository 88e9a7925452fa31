"""What a rank keeps between orders, and the orders themselves. Those are methods, which the parent names."""

import builtins
import contextlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import covey
from covey import _core, _devices, _driver, _kernel, _outcome, _rank_process
from covey._communicator import Communicator
from covey._errors import FAILURES, AbortedError, RevokedError, StateError
from covey._pool import tracebacks, values
from covey._pool.casualties import POOLS_NAME, Casualties, failure_of
from covey._pool.cells import Cell
from covey._pool.messages import Health, Order, Shown

in_this_process: list["Session"] = []  # one in a rank, and none in a process that a rank has started


class Session:
    comm: Communicator

    def __init__(self, display: Callable[[Shown], None]) -> None:
        in_this_process.append(self)
        self._display = display
        self._shows_figures = False
        self._casualties = Casualties()
        self._port = os.environ.get("MASTER_PORT")
        self._search_path = set(sys.path)
        # A module of that name, so that pickle finds the classes that cells define.
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        self.variables = vars(main)
        self.variables["covey"] = covey
        vars(builtins)["display"] = self.display

    def begin(self, order: Order) -> None:
        self._shows_figures = order.shows_figures
        added = [entry for entry in order.search_path if entry not in self._search_path]
        self._search_path.update(added)
        sys.path += added

    def end(self) -> None:
        self.variables.setdefault("comm", self.comm)
        if self._shows_figures:
            self.show_figures()

    def health(self) -> Health:
        for gpu in _driver.gpus_in_use():
            if fatal := _driver.fatal_error(gpu):
                return Health(fatal=fatal)
        if self.comm.closed:
            return Health(broken="it was closed")
        in_its_place = self.variables.get("comm")  # a cell may have split or shrunk it
        if (failure := failure_of(self.comm) or failure_of(in_its_place)) is None:
            return Health(has_casualties=bool(self._casualties.untold_communicators()))
        is_fault = not isinstance(failure, AbortedError | RevokedError | StateError)
        return Health(broken=str(failure), fault=tracebacks.report(failure) if is_fault else None)

    def display(self, *objects: object) -> None:
        """Shows values in the cell's output, as its last expression is."""
        for value in objects:
            self._display(values.shown(value))

    def show_figure(self, figure: Any) -> None:
        sys.modules["matplotlib.pyplot"].close(figure)
        if figure.axes or figure.images or figure.texts:
            self.display(figure)

    def show_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot and hasattr(pyplot, "get_fignums") else ():
            self.show_figure(sys.modules["matplotlib.pyplot"].figure(number))

    # ---- Orders ----

    def start(self, greeting: Any, devices: list[int], options: dict[str, Any], checked: bool) -> None:
        _rank_process.take_over(*greeting)
        _kernel.checked_by_default = checked
        rank = int(os.environ["COVEY_RANK"])
        self._seat = rank, len(devices)
        self.device = _devices.of_rank(devices[rank], rank)
        self._options: dict[str, Any] = options | {"device": self.device, "name": POOLS_NAME}
        self.comm = self.variables["comm"] = covey.init(**self._options)

    def settle(self) -> None:
        """Shows the figures that a failed cell has left. It must not fail, since its reply tells the health."""
        with contextlib.suppress(Exception):
            self.end()
        self._shows_figures = False

    def mend(self, unique_id: bytes | None, port: int | None) -> list[str]:
        """With an id it replaces the communicator. It names what else has ended since it last did so."""
        # In the next init_process_group a quick rank must not reach the store that a slow one is about to end.
        if port and os.environ.get("MASTER_PORT") == self._port:
            os.environ["MASTER_PORT"] = self._port = str(port)
        if unique_id:
            self._renew(unique_id)
        return self._casualties.tell(self.variables)

    def _renew(self, unique_id: bytes) -> None:
        old = self.comm
        with contextlib.suppress(*FAILURES):  # it has failed, or a call that was left running still has it
            old.abort()
            old.close()
        self.comm = covey.connect(unique_id, *self._seat, **self._options)
        for name, value in list(self.variables.items()):
            if value is old or (name == "comm" and failure_of(value)):
                self.variables[name] = self.comm

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return _outcome.result_of(lambda: function(self.comm, *args, **keywords))

    def evaluate(self, cell: Cell) -> Any:
        return cell.run(self.variables)

    def show(self, cell: Cell) -> Shown | None:
        value = cell.run(self.variables)
        if value is None:
            return None
        shown = values.shown(value)
        if (pyplot := sys.modules.get("matplotlib.pyplot")) and isinstance(value, pyplot.Figure):
            pyplot.close(value)  # or it would be shown twice
        return shown

    def assign(self, variables: dict[str, Any]) -> None:
        self.variables.update(variables)

    def start_trace(self, folder: str) -> None:
        _core.trace_start(folder)

    def stop_trace(self) -> None:
        _core.trace_stop()
