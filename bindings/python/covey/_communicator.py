"""The communicator: the extension's calls, and those that need no speed."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from covey import _array, _core, _devices, _frameworks, _lifetime
from covey._errors import Error
from covey._memory_stats import MemoryStats
from covey._window import Registration, Window, describe

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")


def group(*, wait: bool = True) -> _core.Group:
    """A `with` block whose collectives and messages, on any communicators, run together when it ends."""
    return _core.Group(wait=wait)


def _pickled(value: object) -> Any:
    import cloudpickle
    import numpy

    return numpy.frombuffer(bytearray(cloudpickle.dumps(value)), numpy.uint8)


def _unpickled(data: Any) -> Any:
    import pickle

    return pickle.loads(data)


class Communicator(_core.Communicator):
    """One rank's end of a set of ranks. One thread at a time uses it.

    Every collective and message takes these options:
      wait=False     returns a Request at once
      stream=        orders a GPU call; by default the framework's current stream
      timeout=       in seconds
      max_blocks=    the most thread blocks that its kernels use
      copy_engine=   moves data with the GPU's copy engines, and no kernel of Covey's
      launch_event=  a CUDA event that fires once its thread blocks have started
    """

    __module__ = "covey"

    reshard = _core.reshard
    all_to_all_dynamic = _core.all_to_all_dynamic
    dispatch = _core.dispatch
    combine = _core.combine
    all_reduce_rms_norm = _core.all_reduce_rms_norm
    all_gather_list = _core.all_gather_list
    reduce_scatter_list = _core.reduce_scatter_list

    def __repr__(self) -> str:
        return f"<covey.Communicator rank {self.rank} of {self.size}, {'closed' if self.closed else repr(self.name)}>"

    def _repr_html_(self) -> str:
        from covey import _display

        return _display.of_communicator(self).html()

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its rank, and cannot be pickled or copied")

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        # Requests may wait for what this rank will now never do, and no later failure should hide the first.
        with contextlib.suppress(Error):
            if self in _core.communicators_with_requests() or (self._before_use and self._in_use):
                self.abort()
            self._close(unasked=True)

    def group(self, *, wait: bool = True) -> _core.Group:
        """As covey.group."""
        return group(wait=wait)

    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        share: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        max_blocks: int | None = None,
        copy_engine: bool = False,
    ) -> Any:
        """Collective. Ranks of one color get a new communicator, ordered by key and then by rank; None gets None.

        With `share` it borrows this one's GPU staging. What is left out is inherited.
        """
        config = _core.Config(
            share=share,
            name=name,
            timeout=timeout,
            connect_timeout=connect_timeout,
            max_blocks=max_blocks,
            copy_engine=copy_engine,
        )
        child = _core.split(self, color, key, config)
        return child and _lifetime.track(child)

    def revoke(self) -> None:
        """Ends every wait on all ranks with RevokedError, so that they can shrink. Any thread may call it."""
        _core.revoke(self)

    def shrink(
        self,
        exclude: Iterable[int] | None = None,
        *,
        agree: bool | None = None,
        minority: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        max_blocks: int | None = None,
    ) -> Any:
        """Collective among the ranks that stay. A new communicator without those in `exclude`, which get None.

        With `agree`, the default if there is no list, the survivors also leave out whoever they find gone. They must
        be a majority of the ranks that may be alive, unless `minority` is set. This one is revoked; close it.
        """
        if exclude is not None and not isinstance(exclude, Iterable):
            raise TypeError(f"exclude must be a list of ranks, not {type(exclude).__name__}")
        config = _core.Config(name=name, timeout=timeout, connect_timeout=connect_timeout, max_blocks=max_blocks)
        agrees = exclude is None if agree is None else agree
        shrunk = _core.shrink(self, () if exclude is None else exclude, agrees, minority, config)
        return shrunk and _lifetime.track(shrunk)

    def grow(
        self,
        address: str,
        count: int = 1,
        *,
        name: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        max_blocks: int | None = None,
    ) -> "Self":
        """Collective. A new communicator with `count` more ranks, which call covey.join(address).

        Rank 0 listens there. If they do not all come, this one stays usable; otherwise it is revoked, so close it.
        """
        config = _core.Config(name=name, timeout=timeout, connect_timeout=connect_timeout, max_blocks=max_blocks)
        return _lifetime.track(_core.grow(self, address, count, config))

    @property
    def old_ranks(self) -> list[int | None]:
        """Each rank's number in the communicator that this was split, shrunk or grown from; None for a newcomer."""
        return _core.old_ranks(self)

    @property
    def new_ranks(self) -> list[int | None]:
        """For each rank of the communicator that this was made from, its number here, or None."""
        return _core.new_ranks(self)

    def suspend(self) -> None:
        """Collective. Frees Covey's own GPU memory until resume(). Windows stay, and captured graphs stay valid."""
        _core.set_suspended(self, True)

    def resume(self) -> None:
        """Collective. Takes the GPU memory again. After an OutOfMemoryError it can be repeated."""
        _core.set_suspended(self, False)

    def memory_stats(self) -> MemoryStats:
        """The bytes that this rank holds for the communicator. Never waits; any thread may call it."""
        return MemoryStats(**_core.memory_stats(self))

    def broadcast_object(self, value: Any = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """The root's value, pickled. Unpickling runs code, so the ranks must trust each other."""
        import numpy

        _core.refuse_in_group("broadcast_object")
        data = _pickled(value) if root == self.rank else ()
        size = self.broadcast(len(data), root, timeout=timeout)
        if root == self.rank:
            self.broadcast(data, root, timeout=timeout)
            return value
        return _unpickled(self.broadcast(numpy.empty(size, numpy.uint8), root, timeout=timeout))

    def all_gather_object(self, value: _T, *, timeout: float | None = None) -> list[_T]:
        """Every rank's value, pickled, in rank order. Unpickling runs code, so the ranks must trust each other."""
        import numpy

        _core.refuse_in_group("all_gather_object")
        data = _pickled(value)
        sizes = self.all_gather(len(data), timeout=timeout)
        joined = self.all_gather(data, counts=sizes, timeout=timeout)
        return [_unpickled(piece) for piece in numpy.split(joined, numpy.cumsum(sizes)[:-1])]

    def window(self, shape: _array.Shape, dtype: Any = "float32", device: _devices.Device = None) -> Window:
        """Collective. Allocates a zeroed window, in host memory unless `device` names a GPU. Shapes may differ.

        Its arrays are tensors if `dtype` is PyTorch's, and otherwise NumPy arrays on the host or GpuArrays on a GPU.
        """
        _core.refuse_in_group("window")
        place = _devices.parse(device)
        extents, index, kind = _array.parse_layout(shape, dtype, place)
        if place == _frameworks.UNKNOWN_GPU:
            place = _devices.in_turn(self.local_rank) if self.device is None else self.device
        region = _core.allocate_window(self, extents, index, _array.byte_size(extents, index), place)
        return describe(self, region, (extents, index), kind)

    def register_window(self, x: Any) -> Window:
        """Collective. Makes a window of each rank's own array."""
        _core.refuse_in_group("register_window")
        region = _core.register(self, x, True)
        return describe(self, region, region.layout, _frameworks.classify(type(x)), x)

    def flow(
        self,
        protocol: Literal["bulk", "line16", "line128"] = "bulk",
        *,
        channels: int = 1,
        slots: int = 4,
        slot_bytes: int = 32768,
    ) -> _core.Flow:
        """Collective. Channels for kernels that stream data: each has a ring of slots between any two ranks."""
        _core.refuse_in_group("flow")
        return _core.create_flow(self, protocol, channels, slots, slot_bytes)

    def register(self, x: Any) -> Registration:
        """Lets calls use this rank's array where it lies. It is not collective."""
        return Registration(self, _core.register(self, x, False))
