import os
from collections.abc import Callable, Generator, Iterable, Sequence
from types import TracebackType
from typing import Any, Generic, Literal, SupportsIndex, TypedDict, TypeVar, final, overload

from typing_extensions import Never, Self, Unpack, disjoint_base

from covey._sharding import Sharding

_T = TypeVar("_T")
_Result_co = TypeVar("_Result_co", covariant=True)
_Comm = TypeVar("_Comm", bound=Communicator)
_Counts = Iterable[SupportsIndex] | None
_Arguments = tuple[object, ...] | list[Any] | None
_Extents = SupportsIndex | tuple[SupportsIndex, ...] | list[int]
_SignalOp = Literal["add", "set"]

class _Options(TypedDict, total=False):
    stream: object
    timeout: float | None
    max_blocks: int | None
    copy_engine: bool
    launch_event: object

class _Waiting(_Options, total=False):
    wait: Literal[True]

class _Detached(_Options):
    wait: Literal[False]

class _Either(_Options):
    wait: bool

@final
class Request(Generic[_Result_co]):
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    @classmethod
    def __class_getitem__(cls, item: object) -> type[Self]: ...
    def done(self) -> bool: ...
    def wait(self, stream: object = None) -> _Result_co: ...
    def synchronize(self) -> _Result_co: ...
    def __await__(self) -> Generator[Any, None, _Result_co]: ...
    def _notify(self, descriptor: int) -> None: ...

@final
class Group:
    def __new__(cls, *, wait: bool = True) -> Self: ...
    @property
    def request(self) -> Request[None]: ...
    def wait(self, stream: object = None) -> None: ...
    def synchronize(self) -> None: ...
    def done(self) -> bool: ...
    def __await__(self) -> Generator[Any]: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@disjoint_base
class Communicator:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def job_rank(self) -> int: ...
    @property
    def job_ranks(self) -> list[int]: ...
    @property
    def hosts(self) -> list[int]: ...
    @property
    def host_count(self) -> int: ...
    @property
    def transport(self) -> str: ...
    @property
    def device(self) -> int | None: ...
    @property
    def name(self) -> str: ...
    @property
    def last_algorithm(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    @property
    def ready(self) -> bool: ...
    @property
    def handle_address(self) -> int: ...
    @property
    def device_handle(self) -> int: ...
    @property
    def _in_use(self) -> bool: ...
    @property
    def _inherited(self) -> bool: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def synchronize(self) -> None: ...
    def close(self) -> None: ...
    _before_use: Callable[[], None] | None
    def _close(self, unasked: bool) -> None: ...
    @overload
    def all_reduce(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Waiting],
    ) -> _T: ...
    @overload
    def all_reduce(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Detached],
    ) -> Request[_T]: ...
    @overload
    def all_reduce(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Either],
    ) -> Any: ...
    @overload
    def reduce(
        self,
        x: object,
        op: str | Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        **options: Unpack[_Waiting],
    ) -> Any: ...
    @overload
    def reduce(
        self,
        x: object,
        op: str | Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        **options: Unpack[_Detached],
    ) -> Request[Any]: ...
    @overload
    def reduce(
        self,
        x: object,
        op: str | Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        scalar: object = None,
        args: _Arguments = None,
        **options: Unpack[_Either],
    ) -> Any: ...
    @overload
    def broadcast(self, x: object, root: int = 0, *, out: Any = None, **options: Unpack[_Waiting]) -> Any: ...
    @overload
    def broadcast(self, x: object, root: int = 0, *, out: Any = None, **options: Unpack[_Detached]) -> Request[Any]: ...
    @overload
    def broadcast(self, x: object, root: int = 0, *, out: Any = None, **options: Unpack[_Either]) -> Any: ...
    @overload
    def all_gather(self, x: object, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Waiting]) -> Any: ...
    @overload
    def all_gather(
        self, x: object, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Detached]
    ) -> Request[Any]: ...
    @overload
    def all_gather(self, x: object, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Either]) -> Any: ...
    @overload
    def gather(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Waiting]
    ) -> Any: ...
    @overload
    def gather(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Detached]
    ) -> Request[Any]: ...
    @overload
    def gather(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Either]
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        counts: _Counts = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Waiting],
    ) -> _T: ...
    @overload
    def reduce_scatter(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        counts: _Counts = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Detached],
    ) -> Request[_T]: ...
    @overload
    def reduce_scatter(
        self,
        x: _T,
        op: str | Op = "sum",
        *,
        out: Any = None,
        counts: _Counts = None,
        scalar: object = None,
        args: _Arguments = None,
        wire: str | None = None,
        **options: Unpack[_Either],
    ) -> Any: ...
    @overload
    def scatter(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Waiting]
    ) -> Any: ...
    @overload
    def scatter(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Detached]
    ) -> Request[Any]: ...
    @overload
    def scatter(
        self, x: object, root: int = 0, *, out: Any = None, counts: _Counts = None, **options: Unpack[_Either]
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        x: _T,
        *,
        out: Any = None,
        send_counts: _Counts = None,
        recv_counts: _Counts = None,
        **options: Unpack[_Waiting],
    ) -> _T: ...
    @overload
    def all_to_all(
        self,
        x: _T,
        *,
        out: Any = None,
        send_counts: _Counts = None,
        recv_counts: _Counts = None,
        **options: Unpack[_Detached],
    ) -> Request[_T]: ...
    @overload
    def all_to_all(
        self,
        x: _T,
        *,
        out: Any = None,
        send_counts: _Counts = None,
        recv_counts: _Counts = None,
        **options: Unpack[_Either],
    ) -> Any: ...
    @overload
    def barrier(self, **options: Unpack[_Waiting]) -> None: ...
    @overload
    def barrier(self, **options: Unpack[_Detached]) -> Request[None]: ...
    @overload
    def barrier(self, **options: Unpack[_Either]) -> Any: ...
    @overload
    def send(self, x: object, peer: int, tag: int = 0, **options: Unpack[_Waiting]) -> None: ...
    @overload
    def send(self, x: object, peer: int, tag: int = 0, **options: Unpack[_Detached]) -> Request[None]: ...
    @overload
    def send(self, x: object, peer: int, tag: int = 0, **options: Unpack[_Either]) -> Any: ...
    @overload
    def recv(self, x: _T, peer: int, tag: int = 0, **options: Unpack[_Waiting]) -> _T: ...
    @overload
    def recv(self, x: _T, peer: int, tag: int = 0, **options: Unpack[_Detached]) -> Request[_T]: ...
    @overload
    def recv(self, x: _T, peer: int, tag: int = 0, **options: Unpack[_Either]) -> Any: ...
    def probe(self, peer: int, tag: int = 0) -> bool: ...

@final
class Config:
    def __new__(
        cls,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        name: str | None = None,
        device: int | None = None,
        max_blocks: int | None = None,
        copy_engine: bool = False,
        blocking: bool = True,
        share: bool = False,
    ) -> Self: ...

@final
class Allocation:
    def __new__(cls, device: int, size: int) -> Self: ...
    @property
    def address(self) -> int: ...

@final
class Region:
    @property
    def device(self) -> int: ...
    @property
    def shared(self) -> bool: ...
    @property
    def layout(self) -> tuple[tuple[int, ...], int]: ...
    def part(self, rank: int) -> tuple[int, int, bytes]: ...
    def is_open(self, comm: Communicator) -> bool: ...
    def address(self, comm: Communicator, rank: int) -> int: ...
    def free(self, comm: Communicator, streams: Iterable[int] = ()) -> None: ...
    def settle(self, comm: Communicator, seconds: float) -> bool: ...

@disjoint_base
class Window:
    def _attach(
        self, comm: Communicator, region: Region, layouts: Sequence[tuple[tuple[int, ...], int]], local: object
    ) -> None: ...
    def put(
        self,
        x: object,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        value: int = 1,
        op: _SignalOp = "add",
        stream: object = None,
        timeout: float | None = None,
    ) -> None: ...
    def get(
        self, out: _T, peer: int, offset: int = 0, *, stream: object = None, timeout: float | None = None
    ) -> _T: ...
    def signal(
        self,
        peer: int,
        index: int = 0,
        value: int = 1,
        op: _SignalOp = "add",
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> None: ...
    def wait(self, index: int = 0, value: int = 1, *, stream: object = None, timeout: float | None = None) -> None: ...
    def read_signal(self, index: int = 0) -> int: ...
    def atomic_add(
        self,
        x: object,
        peer: int,
        offset: int = 0,
        *,
        fetch: Any = None,
        stream: object = None,
        timeout: float | None = None,
    ) -> Any: ...
    def flush(self, *, stream: object = None, timeout: float | None = None) -> None: ...
    def free(self) -> None: ...
    def reaches(self, peer: int) -> bool: ...
    @property
    def handle_address(self) -> int: ...
    @property
    def device_handle(self) -> int: ...
    def _device_table(self, of_signals: bool) -> int: ...

@final
class Flow:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    @property
    def protocol(self) -> str: ...
    @property
    def channels(self) -> int: ...
    @property
    def slots(self) -> int: ...
    @property
    def slot_bytes(self) -> int: ...
    @property
    def device_handle(self) -> int: ...
    def free(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@disjoint_base
class Kernel:
    def _create(
        self, name: str, codes: Sequence[tuple[int, str | None, bytes]], options: list[str], flags: int
    ) -> None: ...
    def _compile(self, arch: int) -> None: ...
    def _load(self, device: int) -> None: ...
    def _code(self, arch: int, kind: int) -> bytes: ...
    def launch(
        self,
        *args: object,
        grid: _Extents = 1,
        block: _Extents = 1,
        shared: int = 0,
        stream: object = None,
        device: object = None,
        oversubscribe: bool = False,
        early: bool = False,
    ) -> None: ...

@final
class OpVariant:
    def __new__(
        cls,
        name: str | None,
        base: str,
        texts: tuple[str | None, ...],
        types: tuple[int, int, int],
        functions: list[tuple[int, bool]],
        combine: Callable[[int, int, int], None] | None,
    ) -> Self: ...
    def compile(self, arch: int) -> None: ...

@disjoint_base
class Op:
    _written: frozenset[int]

@overload
def all_reduce_rms_norm(
    self: Communicator,
    x: Any,
    residual: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    out: Any = None,
    scale: Any = None,
    token_scales: Any = None,
    **options: Unpack[_Waiting],
) -> Any: ...
@overload
def all_reduce_rms_norm(
    self: Communicator,
    x: Any,
    residual: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    out: Any = None,
    scale: Any = None,
    token_scales: Any = None,
    **options: Unpack[_Detached],
) -> Request[Any]: ...
@overload
def all_reduce_rms_norm(
    self: Communicator,
    x: Any,
    residual: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    out: Any = None,
    scale: Any = None,
    token_scales: Any = None,
    **options: Unpack[_Either],
) -> Any: ...
def unique_id() -> bytes: ...
def create_from_environment(kind: type[_Comm], config: Config) -> _Comm: ...
def create(
    kind: type[_Comm], through: str | bytes | Callable[[bytes], Iterable[bytes]], rank: int, size: int, config: Config
) -> _Comm: ...
def create_all(kind: type[_Comm], devices: list[int | None], config: Config) -> list[_Comm]: ...
def split(parent: _Comm, color: int | None, key: int, config: Config) -> _Comm | None: ...
def communicators_with_requests() -> set[Communicator]: ...
def refuse_in_group(what: str) -> None: ...
def allocate_window(comm: Communicator, shape: Sequence[int], type: int, size: int, device: int) -> Region: ...
def register(comm: Communicator, x: object, as_window: bool, waits: bool = True) -> Region: ...
def create_flow(comm: Communicator, protocol: str, channels: int, slots: int, slot_bytes: int) -> Flow: ...
def describe_array(x: object, what: str) -> tuple[int, tuple[int, ...], int]: ...
def write_device_library(arch: int, kind: int, flags: int, path: str) -> None: ...
def export_dlpack(
    owner: object, address: int, shape: tuple[int, ...], type: int, device: int, versioned: bool
) -> object: ...
def create_stream(device: int) -> int: ...
def free_stream(device: int, stream: int) -> None: ...
def synchronize_stream(device: int, stream: int) -> None: ...
def copy_and_wait(device: int, target: int, source: int, size: int, stream: int) -> None: ...
def take_segment_notes() -> list[tuple[int, int, int]]: ...
def free_segment(address: int) -> None: ...
def version() -> str: ...
def library_path() -> str: ...
def add_library_path(directory: str) -> None: ...
def gpu_count() -> int: ...
def kernel_names() -> list[str]: ...
def describe_topology() -> str: ...
def describe_plan(collective: str, size: int, on_gpu: bool, ranks: int, hosts: str) -> str: ...
def precompile(name: str, arch: int, directory: str | None) -> None: ...
def set_parent_death_signal(number: int) -> None: ...
def make_capsule() -> object: ...
def end_log_redirect() -> None: ...
def locate_shard(sharding: Sharding, shape: Sequence[int], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
@overload
def reshard(
    self: Communicator,
    x: Any,
    source: Sharding,
    target: Sharding,
    *,
    shape: Sequence[int],
    out: Any = None,
    **options: Unpack[_Waiting],
) -> Any: ...
@overload
def reshard(
    self: Communicator,
    x: Any,
    source: Sharding,
    target: Sharding,
    *,
    shape: Sequence[int],
    out: Any = None,
    **options: Unpack[_Detached],
) -> Request[Any]: ...
@overload
def reshard(
    self: Communicator,
    x: Any,
    source: Sharding,
    target: Sharding,
    *,
    shape: Sequence[int],
    out: Any = None,
    **options: Unpack[_Either],
) -> Any: ...
def all_gather_list(
    self: Communicator, xs: Sequence[Any], *, out: Sequence[Any] | None = None, dtype: Any = None, **options: Any
) -> Any: ...
def reduce_scatter_list(
    self: Communicator,
    xs: Sequence[Any],
    op: str = "sum",
    *,
    out: Sequence[Any] | None = None,
    dtype: Any = None,
    scalar: object = None,
    **options: Any,
) -> Any: ...
def revoke(comm: Communicator) -> None: ...
def shrink(old: _Comm, excluded: Iterable[int], agree: bool, minority: bool, config: Config) -> _Comm | None: ...
def grow(old: _Comm, address: str, count: int, config: Config) -> _Comm: ...
def join(kind: type[_Comm], address: str, rank: int | None, config: Config) -> _Comm: ...
def old_ranks(comm: Communicator) -> list[int | None]: ...
def new_ranks(comm: Communicator) -> list[int | None]: ...
def set_suspended(comm: Communicator, suspended: bool) -> None: ...
def memory_stats(comm: Communicator) -> dict[str, Any]: ...
def set_setting(name: str, value: str | None) -> None: ...
def get_setting(name: str) -> tuple[str, int]: ...
def postpone(function: Callable[[], object]) -> None: ...
def log_to_pipe(descriptor: int) -> None: ...
def trace_start(directory: str | os.PathLike[str]) -> None: ...
def trace_stop() -> int: ...
def swap_tag(tag: str) -> str: ...
def raise_status(status: int) -> None: ...
def dispatch(
    self: Communicator,
    x: Any,
    experts: Any,
    expert_count: int,
    *,
    capacity: int | None = None,
    max_tokens: int | None = None,
    scales: Any = None,
    out: Any = None,
    counts: Any = None,
    rows: Any = None,
    out_scales: Any = None,
    **options: Any,
) -> Any: ...
def combine(
    self: Communicator,
    x: Any,
    routing: Any,
    weights: Any = None,
    *,
    scales: Any = None,
    out: Any = None,
    dtype: Any = None,
    **options: Any,
) -> Any: ...
def all_to_all_dynamic(
    self: Communicator,
    x: Any,
    send_counts: Any,
    *,
    capacity: int | None = None,
    out: Any = None,
    recv_counts: Any = None,
    **options: Any,
) -> Any: ...
