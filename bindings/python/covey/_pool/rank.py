"""A rank of a pool: it takes orders, and interrupts them.

Orders run on the main thread, where SIGINT reaches even C code that holds the GIL and checks for signals. Another
thread listens to the parent, so it can abort communicators while the main one waits for the GPU. If C code does not
come back to take its KeyboardInterrupt, the listener answers for it and leaves it running, and a stand-in thread runs
the orders until it does.
"""

import _thread
import contextlib
import ctypes
import faulthandler
import itertools
import os
import pickle
import queue
import signal
import sys
import threading
from types import FrameType

from covey import _errors, _lifetime, _rank_process
from covey._pool import tracebacks, values
from covey._pool.messages import Abort, Display, Displayed, Line, Order, Quit, Reply, Shown, Stop
from covey._pool.session import Session

# The parent sends two stops a second.
_STOPS_UNTIL_LEAVING = 3  # a call that has not taken its interrupt
_STOPS_UNTIL_REPEATING = 8  # one that has been caught; so long may a cell's own clean-up take

_process = ctypes.CDLL(None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _process.fflush(None)  # the driver prints for kernels through C's stdout


def _reply_with(order: Order, result: object) -> Reply:
    try:
        return Reply(order.number, values.packed(result))
    except Exception as error:
        return Reply(order.number, unfetched=tracebacks.report(error))


class _Runner:
    """A thread that runs orders."""

    def __init__(self, rank: "_Rank") -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self.orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self.thread = threading.main_thread()
        self.number: int | None = None  # of its order
        self._stops = 0
        self._inside = False  # the part of an order where an exception is caught
        self._raised = False

    def give(self, order: Order) -> None:
        self.number, self._stops, self._raised = order.number, 0, False
        self.orders.put(order)

    def serve(self) -> None:
        process = os.getpid()
        while (order := self.orders.get()) is not None:
            reply = self._attempt(order)
            _flush()
            if os.getpid() != process:  # the order forked, and this is the child
                os._exit(reply.report is not None)
            self.number = None
            self._rank.line.send(reply)
            del order, reply

    def _attempt(self, order: Order) -> Reply:
        session = self._rank.session
        if self.thread is threading.main_thread():
            signal.signal(signal.SIGINT, self.on_signal)  # an earlier order may have taken it
        try:
            try:
                self._inside = True
                if self._stops:
                    self.on_signal()
                errors = _errors.made
                session.begin(order)
                function, arguments = pickle.loads(order.call)
                reply = _reply_with(order, function(session, *arguments))
                session.end()
                saw_error = _errors.made != errors
                health = session.health()._replace(saw_error=saw_error)
            finally:
                self._leave()  # where an interrupt may still strike, on top of the order's own exception
        except BaseException as error:
            self._leave()
            return Reply(order.number, report=tracebacks.report(error, stopped=self._raised or self._stops > 0))
        others = (runner for runner in self._rank.runners if runner is not self)
        return reply._replace(health=health._replace(busy=any(runner.number for runner in others)))

    def _leave(self) -> None:
        with self._lock:
            self._inside = False
            if self._stops:
                self._raise_unsignalled(None)

    def on_signal(self, _number: int = 0, _frame: FrameType | None = None) -> None:
        if self._inside and not self._raised:
            self._raised = True
            raise KeyboardInterrupt

    def _raise_unsignalled(self, kind: object) -> None:
        """At the thread's next Python instruction. None takes it back."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread.ident or 0), kind)

    def stop(self, number: int) -> None:
        repeats, step = divmod(self._stops, _STOPS_UNTIL_REPEATING)
        self._stops += 1
        if step == _STOPS_UNTIL_LEAVING and not self._raised:
            frame = sys._current_frames().get(self.thread.ident or 0)
            self._rank.line.send(Reply(number, report=tracebacks.left_running(frame)))
        if repeats and not step:
            self._raised = False
        is_main = self.thread is threading.main_thread()
        takes_signals = is_main and signal.getsignal(signal.SIGINT) == self.on_signal
        # A signal that comes just before a system call does not end it, so it is sent until it has been taken.
        if step and (self._raised or not takes_signals):
            return
        with self._lock:
            if not self._inside:
                return
            if takes_signals:
                _thread.interrupt_main()  # which holds even while C code ignores the signal, as system() does
                signal.pthread_kill(self.thread.ident or 0, signal.SIGINT)
            elif is_main and not repeats:
                self._raised = True  # the cell's own handler has had the parent's signal
            else:
                self._raise_unsignalled(ctypes.py_object(KeyboardInterrupt))


class _Rank:
    def __init__(self, line: Line) -> None:
        self.line = line
        self.session = Session(self._display)
        self.runners = [_Runner(self)]
        self._displays = itertools.count()
        self._awaited: dict[int, queue.SimpleQueue[None]] = {}  # unlike an Event, no interrupt can leave one locked
        self._process = os.getpid()

    def _display(self, shown: Shown) -> None:
        if os.getpid() != self._process:  # a forked child has no line
            return
        _flush()
        number = next(self._displays)
        answer = self._awaited.setdefault(number, queue.SimpleQueue())
        self.line.send(Display(number, shown))
        answer.get()

    def _idle_runner(self) -> _Runner:
        for runner in self.runners:
            if runner.number is None:
                return runner
        runner = _Runner(self)
        runner.thread = threading.Thread(target=runner.serve, name="covey pool stand-in", daemon=True)
        runner.thread.start()
        self.runners.append(runner)
        return runner

    def listen(self) -> None:
        while not isinstance(message := self.line.receive(), Quit | None):
            if isinstance(message, Order):
                self._idle_runner().give(message)
            elif isinstance(message, Stop):
                for runner in self.runners:
                    if runner.number == message.number:
                        runner.stop(message.number)
            elif isinstance(message, Abort):
                _abort(message.names)
            elif isinstance(message, Displayed):
                self._awaited.pop(message.number).put(None)
            del message
        self.runners[0].orders.put(None)


def _abort(names: frozenset[str] | None) -> None:
    for comm in _lifetime.open_communicators():
        with contextlib.suppress(*_errors.FAILURES):  # another thread may close it
            if names is None or comm.name in names:
                comm.abort()


def main() -> None:
    line = Line(_rank_process.attach())
    faulthandler.enable(all_threads=False)  # so that a crash shows the cell's line
    rank = _Rank(line)
    signal.signal(signal.SIGINT, rank.runners[0].on_signal)
    threading.Thread(target=rank.listen, name="covey pool listener", daemon=True).start()
    rank.runners[0].serve()
