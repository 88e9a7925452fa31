"""The process group.

It has three communicators, because PyTorch orders three kinds of call independently, and lets different threads make
them: collectives on the host, messages on the host, and calls on the GPU.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

import _covey_torch
from covey._communicator import Communicator
from covey.torch import _calls, _dispatch, _methods, _profiler, _rendezvous, _sparse
from covey.torch._channels import Channel, CudaChannel, Options
from covey.torch._compiler import LikeProcessGroup, untraced
from covey.torch._facade import Facade, anchor
from covey.torch._failures import Roster
from covey.torch._job import ForeignTensorError, Job
from covey.torch._mail import MessageChannel
from covey.torch._shortcuts import Shortcut
from covey.torch._work import DONE, JointWork, Work

_NO_TIME = timedelta()
_STRIDED = torch.strided


@untraced
class Group(dist.ProcessGroup, metaclass=LikeProcessGroup):  # type: ignore[misc]
    """Serves the kinds of device in `kinds`. Other backends may be registered with it for the rest."""

    def __init__(self, store: Any, roster: Roster, timeout: float, kinds: Sequence[str]) -> None:
        dist.ProcessGroup.__init__(self, roster.rank, roster.size)
        self.roster = roster
        self.kinds = tuple(kinds)
        self.companions: dict[str, Any] = {}  # the other backends, by kind of device
        self.make_child: Callable[..., Group] | None = None
        self._store = store
        self._name = self._description = ""
        self._timeout = timeout
        self._options: Options = {}
        self._sequence = 0
        self._batches: dict[int, list[tuple[Channel, Job]]] = {}  # of the threads that are coalescing
        host, messages, cuda = _rendezvous.connect(store, roster, timeout, ["cpu", "messages", "cuda"])
        self._host, self._messages, self._cuda = (
            Channel(host, roster),
            MessageChannel(messages, roster),
            CudaChannel(cuda, roster),
        )
        self.channels = (self._host, self._messages, self._cuda)
        self._by_kind = {kind: self._cuda if kind == "cuda" else self._host for kind in kinds}
        self._by_device: dict[Any, Channel] = {}
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        self._anchor = anchor(roster.rank, roster.size)
        for kind in kinds if self._anchor is not None else ():
            self._register_backend(torch.device(kind), dist.ProcessGroup.BackendType.CUSTOM, self._anchor)
        _dispatch.enrol(self)

    # Calls

    def channel_of(self, device: Any) -> Channel:
        channel = self._by_device.get(device)
        if channel is None:
            if device.type not in self._by_kind:
                raise ForeignTensorError(f"Covey serves this group's {' and '.join(self.kinds)} tensors, not {device}")
            channel = self._by_device[device] = self._by_kind[device.type]
        return channel

    def serve(self, call: str, arguments: Sequence[Any]) -> Work:
        """Makes a call whose arguments are in their usual form."""
        if profiler._is_profiler_enabled:
            return _profiler.record(call, arguments, functools.partial(_SERVERS[call], self, call, arguments))
        return _SERVERS[call](self, call, arguments)

    def try_shortcut(self, shortcut: Shortcut, arguments: Sequence[Any]) -> Work | None:
        """None means that nothing was sent. It has no helpers, since each would slow a small call down."""
        tensor: Any
        result, count = arguments[0], len(arguments)
        if count == 2:
            tensor = result = result[0] if type(result) is list and len(result) == 1 else None
        else:
            tensor = arguments[1]
            if type(result) is not Tensor or result.layout is not _STRIDED:
                return None
        if type(tensor) is not Tensor or tensor.layout is not _STRIDED:
            return None
        if self._batches or profiler._is_profiler_enabled or (count == 5 and len(arguments[2]) + len(arguments[3])):
            return None
        channel, given = self._by_device.get(tensor.device), arguments[-1]
        if channel is None:
            return None
        timeout = given.timeout
        options = {"timeout": timeout} if timeout > _NO_TIME else self._options
        work = channel.try_shortcut((shortcut, tensor, result, given), options, given.asyncOp)
        if work is not None:
            self._sequence += 1
        return work

    @property
    def default_options(self) -> Options:
        return self._options

    def _options_for(self, timeout: timedelta) -> Options:
        return {"timeout": timeout} if timeout > _NO_TIME else self._options

    def _collective(self, call: str, arguments: Sequence[Any]) -> Work:
        job, options = Job(), arguments[-1]
        self._sequence += 1
        if call == "allreduce" and (tensor := _calls.only(arguments[0])).is_sparse:
            channel = self.channel_of(tensor.device)
            return _sparse.all_reduce(channel, self._options_for(options.timeout), tensor, options.reduceOp)
        _methods.COLLECTIVES[call][0](job, self.roster, *arguments)
        if not job.steps:
            return DONE
        channel = self.channel_of(job.device)
        if self._batches and self._is_batched(channel, job):
            return DONE
        return channel.run(job, self._options_for(options.timeout), options.asyncOp)

    def _message(self, call: str, arguments: Sequence[Any]) -> Work:
        job = Job()
        (_calls.send if call == "send" else _calls.recv)(job, self.roster, *arguments)
        channel = self.channel_of(job.device)
        channel = self._messages if channel is self._host else channel
        if self._batches and self._is_batched(channel, job):
            return DONE
        return channel.start(job, self._options, None if call == "send" else arguments[1])

    def _message_from_any(self, call: str, arguments: Sequence[Any]) -> Work:
        job, (tensors, tag) = Job(), arguments
        target = job.write(_calls.only(tensors))
        if self.channel_of(job.device) is not self._host:
            raise ValueError("only a CPU tensor can be received from any source; pass src=")
        return self._messages.listen(job, target, tag, self._options, self._timeout)

    def _barrier(self, call: str, arguments: Sequence[Any]) -> Work:
        """Of the hosts' threads, once the streams are done."""
        options, job = arguments[0], Job()
        channel = self.channel_of(options.device)
        self._sequence += 1
        job.steps.append((Communicator.barrier, (), {}))
        if options.asyncOp:
            return JointWork([Channel.start(channel, job, self._options_for(options.timeout))], self._cuda.drain)
        self._cuda.drain()
        return Channel.run(channel, job, self._options_for(options.timeout), False)

    def barrier(self, *arguments: Any, **named: Any) -> Any:
        options: Any = named.get("opts", arguments[0] if arguments else None)
        if type(options) is not c10d.BarrierOptions:
            options, timeout = c10d.BarrierOptions(), named.get("timeout", options)
            options.timeout = options.timeout if timeout is None else timeout
        if options.device is None:
            options.device = torch.device("cuda" if options.device_ids or "cpu" not in self.kinds else "cpu")
        if options.device.type not in self.kinds:
            self._cuda.drain()
            return super().barrier(options)
        return self.serve("barrier", [options])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that do not come. This one puts that in Gloo's words too."""
        timeout = timedelta(seconds=self._timeout) if timeout is None else timeout
        if "cpu" in self.companions:
            self.companions["cpu"].monitored_barrier(timeout, wait_all_ranks)
            return
        if timeout <= _NO_TIME:
            raise dist.DistBackendError(f"Rank {self.roster.rank} timed out in monitoredBarrier, which had no time")
        options = SimpleNamespace(device=torch.device(self.kinds[0]), timeout=timeout, asyncOp=False)
        try:
            self.serve("barrier", [options])
        except dist.DistBackendError as error:
            if late := error.ranks if wait_all_ranks else error.ranks[:1]:
                who = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, late))}"
                error.args = (f"{who} failed to pass monitoredBarrier. {error}",)
            raise

    def _is_batched(self, channel: Channel, job: Job) -> bool:
        batch = self._batches.get(threading.get_ident())
        if batch is not None:
            batch.append((channel, job))
        return batch is not None

    def _start_coalescing(self, device: Any) -> None:
        if device.type in self.companions:
            self.companions[device.type]._start_coalescing()
        else:
            self._batches[threading.get_ident()] = []

    def _end_coalescing(self, device: Any) -> Any:
        if device.type in self.companions:
            return self.companions[device.type]._end_coalescing()
        batch = self._batches.pop(threading.get_ident(), None)
        if batch is None:
            raise RuntimeError("this thread has not started coalescing")
        jobs: dict[Channel, Job] = {}
        for channel, job in batch:
            jobs.setdefault(channel, Job()).absorb(job)
        works = [channel.run(job, self._options, True) for channel, job in jobs.items()]
        return works[0] if len(works) == 1 else JointWork(works)

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    # What PyTorch asks of a group

    # PyTorch's own two look for an override in each call, which takes microseconds, and FSDP2 asks often.
    def rank(self) -> int:
        return self.roster.rank

    def size(self) -> int:
        return self.roster.size

    def getBackendName(self) -> str:
        return _covey_torch.NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(kind) for kind in (*self.kinds, *self.companions)]

    def _get_backend(self, device: Any) -> Any:
        kind = torch.device(device).type
        if kind not in self.kinds:
            return super()._get_backend(device)
        return Facade(self, kind)

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _has_hooks(self) -> bool:
        return False

    def _wait_for_pending_works(self) -> None:
        self._cuda.drain()

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= _NO_TIME:
            raise ValueError(f"the timeout is {timeout}, but must be positive")
        self._timeout = timeout.total_seconds()
        self._options = {"timeout": self._timeout}
        for backend in self.companions.values():
            backend.set_timeout(timeout)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[Any] | None = None,
    ) -> "Group | None":
        """Only the ranks that are listed take part."""
        if not ranks or len(set(ranks)) != len(ranks) or not all(0 <= rank < self.roster.size for rank in ranks):
            raise ValueError(f"{list(ranks)} are not distinct ranks of a group of {self.roster.size}")
        if self.roster.rank not in ranks:
            return None
        assert self.make_child is not None
        label = ",".join(map(str, ranks))
        name = group_name or f"{self._name}:split:{label}"
        roster = Roster(
            name, list(ranks).index(self.roster.rank), tuple(self.roster.global_ranks[rank] for rank in ranks)
        )
        store = dist.PrefixStore(f"{name}/{label}/", self._store)
        child = self.make_child(store, roster, timeout or timedelta(seconds=self._timeout), device_types)
        child.setGroupName(name)
        child.setGroupDesc(group_desc or f"{self._description}:split")
        return child

    splitGroup = split_group

    def abort(self) -> None:
        """Closing is left to the last reference, since it waits for the kernels of groups that are aborted next."""
        for channel in self.channels:
            channel.abort()
        for backend in self.companions.values():
            backend.abort()
        _dispatch.withdraw(self)

    def shutdown(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(_dispatch.withdraw, self)
            for channel in self.channels:
                stack.callback(channel.close)
            for backend in self.companions.values():
                backend.shutdown()


_SERVERS: dict[str, Callable[[Group, str, Sequence[Any]], Work]] = {
    **dict.fromkeys(_methods.COLLECTIVES, Group._collective),
    "send": Group._message,
    "recv": Group._message,
    "recv_anysource": Group._message_from_any,
    "barrier": Group._barrier,
}


_methods.add_to(Group)


def served(group: Any) -> Group:
    """The group, or with None the default one, if it is Covey's."""
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError('there is no default process group; call torch.distributed.init_process_group("covey") first')
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"{group!r} is no process group, or this rank is not in it")
    if not isinstance(group, Group):
        raise ValueError(f'this group\'s backend is "{group.name()}"; make one with new_group(backend="covey")')
    return group


def communicator(group: Any = None, device: Any = None) -> Communicator:
    """The communicator that makes a group's collectives on `device`: by default CUDA's if there is a GPU, or the CPU's.

    It is the group's, and closes with it. No other thread may call the group during a call on it.
    """
    own = served(group)
    if device is None:
        device = "cuda" if "cuda" in own.kinds and torch.cuda.is_available() else own.kinds[0]
    try:
        return own.channel_of(torch.device(device)).comm
    except ForeignTensorError as error:
        raise ValueError(*error.args) from None
