"""One generation of a pool's processes, and the threads that listen to them."""

import codecs
import contextlib
import os
import queue
import signal
import socket
import threading
from collections.abc import Iterable, Mapping
from multiprocessing.connection import wait

from covey import _job, _rank_process
from covey._pool import rank as rank_program
from covey._pool.messages import Abort, Display, Displayed, Line, Quit, Reply
from covey._pool.transcript import Transcript

_PIPE_BYTES = 1 << 20  # as much as one can hold, so that one read empties it


class _Output:
    """A rank's stdout or stderr. It is a pipe, so it carries what C code and the driver print too."""

    def __init__(self, name: str, rank: int, transcript: Transcript, stack: contextlib.ExitStack) -> None:
        self._name, self._rank, self._transcript = name, rank, transcript
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._ours, self.theirs = os.pipe()
        stack.callback(os.close, self._ours)
        stack.callback(os.close, self.theirs)  # kept until then, so that the pipe never reads as ended
        os.set_blocking(self._ours, False)

    def fileno(self) -> int:
        return self._ours

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._transcript.add(self._name, self._rank, self._decoder.decode(os.read(self._ours, _PIPE_BYTES)))


def _torch_variables(rank: int, size: int, port: int) -> dict[str, str]:
    """What torchrun would set, so that init_process_group needs only a backend."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}


class Crew:
    """The thread that makes it must outlive it, and alone uses it."""

    def __init__(self, size: int, transcript: Transcript, inherited: Mapping[str, str]) -> None:
        self._transcript = transcript
        self._replies: queue.SimpleQueue[tuple[int, Reply | None]] = queue.SimpleQueue()
        self._lines: list[Line] = []
        self._hung_up: set[int] = set()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as ending:
            self._job = ending.enter_context(_job.Job())
            self._port_holder = stack.enter_context(contextlib.ExitStack())
            port = self.reserve_port()
            for rank, environment in enumerate(_job.environments(size, inherited)):
                environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
                # By default a process group whose GPU work was aborted ends its process, and so would cost the state.
                environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
                self._start(rank, environment | (_torch_variables(rank, size, port) if port else {}), stack)
            stack.push(ending.pop_all())  # the processes end first, so that their last words are read
            self._stack = stack.pop_all()
        self.processes = self._job.processes

    def reserve_port(self) -> int | None:
        """In place of the last. Nothing listens there, and the system gives it to none but who asks for its number."""
        self._port_holder.close()
        try:
            holder = self._port_holder.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        except OSError:  # there is no loopback
            return None
        return int(holder.getsockname()[1])

    def _start(self, rank: int, environment: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        outputs = [_Output(name, rank, self._transcript, stack) for name in ("stdout", "stderr")]
        descriptors = {1: outputs[0].theirs, 2: outputs[1].theirs}
        line = Line(stack.enter_context(_rank_process.start(self._job, rank_program.main, environment, descriptors)))
        reader = threading.Thread(target=self._read, args=(rank, line, outputs), name="covey pool reader", daemon=True)
        reader.start()
        stack.callback(reader.join)
        stack.callback(line.hang_up)
        self._lines.append(line)

    def _read(self, rank: int, line: Line, outputs: list[_Output]) -> None:
        message: object = ()
        while message is not None:
            has_message = line.channel in wait([line.channel, *(output.fileno() for output in outputs)])
            message = line.receive() if has_message else ()
            for output in outputs:  # after the message, to get all that was printed before it
                output.drain()
            if isinstance(message, Display):
                self._transcript.add("stdout", rank, message.shown)
                line.send(Displayed(message.number))
            elif isinstance(message, Reply | None):
                self._replies.put((rank, message))
                message = message and ()  # a result may be large

    @property
    def ranks(self) -> range:
        return range(len(self._lines))

    def send(self, ranks: Iterable[int], message: object) -> None:
        for rank in ranks:
            self._lines[rank].send(message)

    def abort(self, names: Iterable[str] | None = None) -> None:
        self.send(self.ranks, Abort(None if names is None else frozenset(names)))

    def interrupt(self, ranks: Iterable[int]) -> None:
        for rank in set(ranks) - set(self._job.codes):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.processes[rank], signal.SIGINT)

    def interrupt_all(self) -> None:
        """As Ctrl-C does: also the processes that the ranks have started."""
        self._job.send_signal(signal.SIGINT)

    def receive(self, seconds: float) -> tuple[int, Reply] | None:
        with contextlib.suppress(queue.Empty):
            rank, reply = self._replies.get(timeout=seconds)
            if reply is not None:
                return rank, reply
            self._hung_up.add(rank)
        return None

    def losses(self) -> dict[int, str]:
        """What became of the ranks that are gone, the first to go first."""
        self._job.poll()
        if self._hung_up and not self._job.codes:
            _rank_process.await_exit(self._job, 2.0, self._hung_up)
        ended = {rank: _job.describe_exit(code) for rank, code in self._job.codes.items()}
        return ended or dict.fromkeys(sorted(self._hung_up), "closed the descriptor that leads to the pool")

    def end(self, seconds: float) -> None:
        """The ranks have that long to exit by themselves."""
        with self._stack:
            self.send(self.ranks, Quit())
            _rank_process.await_exit(self._job, seconds)
