"""Windows and registered buffers: memory that calls use where it lies."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey import _array, _core, _types
from covey._errors import UnavailableError
from covey._frameworks import Kind

if TYPE_CHECKING:
    from typing_extensions import Self

    from covey._communicator import Communicator

Layout = tuple[tuple[int, ...], int]  # a shape and a covey_type


class Registration:
    """A registered array. Its communicator keeps it alive until free() or close()."""

    __module__ = "covey"

    def __init__(self, comm: "Communicator", region: _core.Region) -> None:
        self._comm = comm
        self._region = region

    @property
    def shared(self) -> bool:
        """False if the memory could not be shared, so that calls stage it."""
        return self._region.shared

    def free(self) -> None:
        """Ends it."""
        self._region.free(self._comm)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.free()


class Window(_core.Window, Registration):
    """Memory of each rank that the others can reach. Offsets count elements, in row-major order."""

    __module__ = "covey"

    def __init__(
        self,
        comm: "Communicator",
        region: _core.Region,
        layouts: Sequence[Layout],
        kind: Kind,
        local: object = None,
    ) -> None:
        Registration.__init__(self, comm, region)
        self._kind = kind
        self._layouts = tuple(layouts)
        self._element = layouts[comm.rank][1]
        self._tables: dict[bool, Any] = {}
        self._local: Any = self._view(comm.rank) if local is None else local
        self._attach(comm, region, self._layouts, self._local)

    def __reduce__(self) -> Any:
        raise TypeError("a window belongs to its rank, and cannot be pickled or copied")

    def __repr__(self) -> str:
        shape, index = self._layouts[self._comm.rank]
        return f"<covey.Window shape={shape} dtype={_types.TYPES[index].name} device={self.device}>"

    def _repr_html_(self) -> str:
        from covey import _display

        return _display.of_window(self).html()

    @property
    def local(self) -> Any:
        """This rank's array."""
        return self._local

    @property
    def device(self) -> int | None:
        """The CUDA ordinal, or None in host memory."""
        return self._region.device if self._region.device >= 0 else None

    @property
    def dtype(self) -> Any:
        """That of this rank's array."""
        return self._local.dtype if self._kind == Kind.TORCH else _types.to_numpy(self._element)

    def _table(self, of_signals: bool) -> Any:
        """A copy of the core's, which is used again once the window is freed."""
        self._region.address(self._comm, self._comm.rank)  # refuses a freed window
        if of_signals not in self._tables:
            source, device = self._device_table(of_signals), self._region.device
            shape, index = (self._comm.size,), _types.parse("int64")
            size = _array.byte_size(shape, index)
            memory, stream = _core.Allocation(device, size), _array.Stream(device)
            _core.copy_and_wait(device, memory.address, source, size, stream.handle)
            owners = self._region, memory
            self._tables[of_signals] = _array.wrap(owners, memory.address, shape, index, device, self._kind)
        return self._tables[of_signals]

    @property
    def pointers(self) -> Any:
        """For Triton and CuPy kernels: an int64 GPU array of the address of each rank's part, or 0 if out of reach."""
        return self._table(of_signals=False)

    @property
    def signal_pointers(self) -> Any:
        """As `pointers`, for each rank's signals, which are 64-bit counters."""
        return self._table(of_signals=True)

    def shape_of(self, rank: int) -> tuple[int, ...]:
        """The shape of that rank's part, whether or not this rank can map it."""
        self._region.address(self._comm, rank)
        return self._layouts[rank][0]

    def peer(self, rank: int) -> Any:
        """That rank's array, read and written where it lies. Order the accesses with a barrier or another call."""
        return self._view(rank)

    def _view(self, rank: int) -> Any:
        address = self._region.address(self._comm, rank)
        shape, index = self._layouts[rank]
        if not address and _array.byte_size(shape, index):
            raise UnavailableError(
                f"rank {self._comm.rank} cannot map rank {rank}'s window: it is on another host, on a GPU without peer "
                "access, or in memory that cannot be shared (comm.window and covey.zeros give memory that can)",
                [rank],
            )
        return _array.wrap(self._region, address, shape, index, self._region.device, self._kind)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the other ranks may never come, so the window is left to close().
        if kind is None:
            self.free()


def _layout_of(region: _core.Region, rank: int, own_type: int) -> Layout:
    """A rank of another language may state no shape, and a C rank no type either."""
    size, stated, label = region.part(rank)
    index = own_type if stated < 0 else stated
    count = size // _types.TYPES[index].bytes
    shape = tuple(map(int, re.findall(rb"\d+", label)))
    return shape if re.fullmatch(rb"[\d,]+", label) and math.prod(shape) == count else (count,), index


def describe(comm: "Communicator", region: _core.Region, own: Layout, kind: Kind, local: object = None) -> Window:
    """The window of a new region."""
    layouts = [own if rank == comm.rank else _layout_of(region, rank, own[1]) for rank in range(comm.size)]
    return Window(comm, region, layouts, kind, local)
