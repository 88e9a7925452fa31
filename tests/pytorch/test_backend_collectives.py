"""Every collective in every form, against what one process computes."""

import functools

import pytest
from torch_ranks import dist, torch

SIZE = 3
OPS = {"SUM": "add", "PRODUCT": "mul", "MIN": "minimum", "MAX": "maximum"}
BITWISE = {"BAND": "bitwise_and", "BOR": "bitwise_or", "BXOR": "bitwise_xor"}


def data(me, rank, *shape, salt=0, dtype=None):
    """Small whole numbers, so that every type holds them and their sums."""
    numbers = torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(1000 * salt + rank))
    return numbers.to(me.device, dtype or torch.float32)


def total(me, *shape, **options):
    return sum(data(me, rank, *shape, **options) for rank in range(me.size))


def strided(tensor):
    """The same values, with gaps between them and the axes in another order."""
    spread = tensor.new_zeros((*reversed(tensor.shape), 2))[..., 0].permute(list(reversed(range(tensor.dim()))))
    return spread.copy_(tensor)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=False)


def in_all_ways(check):
    """Ranks need not agree on whether they wait, or on how their tensors lie in memory."""

    def work(me):
        for salt in range(4):
            is_async, is_strided = (salt + me.rank) % 2 == 1, (salt // 2 + me.rank) % 2 == 1

            def call(function, *arguments, is_async=is_async, **named):
                work = function(*arguments, **named, async_op=is_async)
                assert work.wait() if is_async else work is None

            def make(rank, *shape, salt=salt, is_strided=is_strided):
                tensor = data(me, rank, *shape, salt=salt)
                return strided(tensor) if is_strided else tensor

            check(me, call, make, range(me.size))

    return work


def all_reduce(me, call, make, everyone):
    for shape in (), (0, 3), (5, 7), (300, 1000):
        x = make(me.rank, *shape)
        call(dist.all_reduce, x)
        same(x, sum(make(rank, *shape) for rank in everyone))


def reduce(me, call, make, everyone):
    x = make(me.rank, 5, 7)
    call(dist.reduce, x, dst=1)
    same(x, sum(make(rank, 5, 7) for rank in everyone) if me.rank == 1 else make(me.rank, 5, 7))


def broadcast(me, call, make, everyone):
    x = make(me.rank, 5, 7)
    call(dist.broadcast, x, src=2)
    same(x, make(2, 5, 7))


def all_gather_list(me, call, make, everyone):
    for shapes in [(5, 7)] * SIZE, [(2, 3), (0, 3), (4,)], [()] * SIZE, [(300, 1000), (301, 1000), (302, 1000)]:
        outputs = [make(9, *shape) for shape in shapes]
        call(dist.all_gather, outputs, make(me.rank, *shapes[me.rank]))
        same(outputs, [make(rank, *shapes[rank]) for rank in everyone])


def all_gather_from_its_own_list(me, call, make, everyone):
    for shape in (5, 7), (300, 1000):
        outputs = [make(me.rank, *shape) for _ in everyone]
        call(dist.all_gather, outputs, outputs[0])
        same(outputs, [make(rank, *shape) for rank in everyone])


def all_gather_tensor(me, call, make, everyone):
    for shape in (SIZE, 5, 7), (SIZE * 5, 7), (SIZE * 35,):
        output = make(9, *shape)
        call(dist.all_gather_into_tensor, output, make(me.rank, 5, 7))
        same(output, torch.stack([make(rank, 5, 7) for rank in everyone]).reshape(shape))


def reduce_scatter_list(me, call, make, everyone):
    for shapes in [(5, 7)] * SIZE, [(2, 3), (0, 3), (4,)]:
        output = make(9, *shapes[me.rank])
        call(dist.reduce_scatter, output, [make(10 * me.rank + to, *shapes[to]) for to in everyone])
        same(output, sum(make(10 * rank + me.rank, *shapes[me.rank]) for rank in everyone))


def reduce_scatter_tensor(me, call, make, everyone):
    output = make(9, 5, 7)
    call(dist.reduce_scatter_tensor, output, make(me.rank, SIZE * 5, 7))
    same(output, sum(make(rank, SIZE * 5, 7) for rank in everyone).chunk(SIZE)[me.rank])


def gather(me, call, make, everyone):
    outputs = [make(9, 5, 7) for _ in everyone] if me.rank == 1 else None
    call(dist.gather, make(me.rank, 5, 7), outputs, dst=1)
    if outputs:
        same(outputs, [make(rank, 5, 7) for rank in everyone])
    if hasattr(dist, "gather_single"):
        output = make(9, SIZE, 5, 7) if me.rank == 2 else None
        call(dist.gather_single, make(me.rank, 5, 7), output, dst=2)
        if me.rank == 2:
            same(list(output), [make(rank, 5, 7) for rank in everyone])


def scatter(me, call, make, everyone):
    output = make(9, 5, 7)
    call(dist.scatter, output, [make(rank, 5, 7) for rank in everyone] if me.rank == 1 else None, src=1)
    same(output, make(me.rank, 5, 7))


def all_to_all_list(me, call, make, everyone):
    outputs = [make(9, rank * me.rank, 3) for rank in everyone]
    call(dist.all_to_all, outputs, [make(10 * me.rank + to, to * me.rank, 3) for to in everyone])
    same(outputs, [make(10 * rank + me.rank, rank * me.rank, 3) for rank in everyone])


def all_to_all_tensor(me, call, make, everyone):
    output = make(9, SIZE * 2, 7)
    call(dist.all_to_all_single, output, make(me.rank, SIZE * 2, 7))
    same(output, torch.cat([make(rank, SIZE * 2, 7).chunk(SIZE)[me.rank] for rank in everyone]))
    splits = [[rank + 2 * to for to in everyone] for rank in everyone]
    pieces = [make(rank, sum(splits[rank]), 7).split(splits[rank])[me.rank] for rank in everyone]
    output, x = make(9, sum(map(len, pieces)), 7), make(me.rank, sum(splits[me.rank]), 7)
    call(dist.all_to_all_single, output, x, list(map(len, pieces)), splits[me.rank])
    same(output, torch.cat(pieces))


def coalesced_lists(me, call, make, everyone):
    shapes = [(5, 7), (3,), (0,)]
    tensors = [make(me.rank, *shape) for shape in shapes]
    outputs = [[make(9, *shape) for shape in shapes] for _ in everyone]
    dist.all_gather_coalesced(outputs, tensors, async_op=True).wait()
    same(outputs, [[make(rank, *shape) for shape in shapes] for rank in everyone])
    dist.all_reduce_coalesced(tensors)
    same(tensors, [sum(make(rank, *shape) for rank in everyone) for shape in shapes])


def overlapping_tensors(me, call, make, everyone):
    """The piece is at the front, which is in place only for rank 0."""
    whole = make(me.rank, SIZE * 2, 7)
    call(dist.all_gather_into_tensor, whole, whole[:2])
    gathered = torch.cat([make(rank, SIZE * 2, 7)[:2] for rank in everyone])
    same(whole, gathered)
    call(dist.reduce_scatter_tensor, whole[:2], whole)
    same(whole[:2], SIZE * gathered.chunk(SIZE)[me.rank])
    x, splits = make(me.rank, SIZE + 1, 7), torch.ones(SIZE, dtype=torch.int64)
    call(dist.all_to_all_single, x[1:], x[:-1], splits, splits.numpy())
    same(x[1:], torch.stack([make(rank, SIZE + 1, 7)[me.rank] for rank in everyone]))


def coalescing_manager(me, call, make, everyone):
    for device in None, me.device:
        coalescing = functools.partial(dist._coalescing_manager, device=device)
        tensors, wholes = [make(me.rank, rows, 7) for rows in (1, 5)], [make(9, SIZE * rows, 7) for rows in (1, 5)]
        with coalescing(async_ops=True) as manager:
            for whole, x in zip(wholes, tensors, strict=True):
                dist.all_gather_into_tensor(whole, x)
        manager.wait()
        same(wholes, [torch.cat([make(rank, rows, 7) for rank in everyone]) for rows in (1, 5)])
        with coalescing():
            for whole, x in zip(wholes, tensors, strict=True):
                dist.reduce_scatter_tensor(x, whole)
        same(tensors, [SIZE * make(me.rank, rows, 7) for rows in (1, 5)])
        with coalescing():
            for x in tensors:
                dist.all_reduce(x)
        same(tensors, [SIZE * sum(make(rank, rows, 7) for rank in everyone) for rows in (1, 5)])
    tensors = [make(me.rank, 5, 7) for _ in everyone]
    with dist._coalescing_manager(device=me.device):
        for root in everyone:
            dist.broadcast(tensors[root], root)
    same(tensors, [make(rank, 5, 7) for rank in everyone])


@pytest.mark.parametrize(
    "check",
    [
        all_reduce,
        reduce,
        broadcast,
        all_gather_list,
        all_gather_from_its_own_list,
        all_gather_tensor,
        reduce_scatter_list,
        reduce_scatter_tensor,
        gather,
        scatter,
        all_to_all_list,
        all_to_all_tensor,
        overlapping_tensors,
        coalesced_lists,
        coalescing_manager,
    ],
)
def test_collective(ranks, device, check):
    ranks.run(in_all_ways(check), SIZE, device)


def test_objects(ranks, device):
    def work(me):
        values = [{"rank": rank, "text": "x" * 1000 * rank} for rank in range(SIZE)]
        gathered = [None] * SIZE
        dist.all_gather_object(gathered, values[me.rank])
        assert gathered == values
        gathered = [None] * SIZE if me.rank == 1 else None
        dist.gather_object(values[me.rank], gathered, dst=1)
        assert gathered == (values if me.rank == 1 else None)
        one = [values[me.rank]]
        dist.broadcast_object_list(one, src=2, device=me.device)
        assert one == values[2:]
        dist.scatter_object_list(one, values if me.rank == 0 else None)
        assert one == [values[me.rank]]

    ranks.run(work, SIZE, device)


def test_every_op_on_every_type(ranks, device):
    def work(me):
        integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
        floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
        cases = [(dtype, op) for dtype in [torch.bool, *integers] for op in OPS | BITWISE]
        cases += [(dtype, op) for dtype in floats for op in OPS]
        if device == "cuda":  # each pair has a kernel to compile
            cases = cases[::7]
        for salt, (dtype, op) in enumerate(cases):
            x = data(me, me.rank, 50, salt=salt, dtype=dtype)
            dist.all_reduce(x, getattr(dist.ReduceOp, op))
            wide = torch.float32 if dtype in floats else dtype
            inputs = [data(me, rank, 50, salt=salt, dtype=wide) for rank in range(SIZE)]
            same(x.double(), functools.reduce(getattr(torch, (OPS | BITWISE)[op]), inputs).to(dtype).double())

    ranks.run(work, SIZE, device)


def test_averages_and_premultiplied_sums(ranks, device):
    def work(me):
        x = 3 * data(me, me.rank, 50)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        same(x, total(me, 50))
        for factor in me.rank + 0.5, torch.tensor([me.rank + 0.5], device=me.device):
            x, out = data(me, me.rank, SIZE * 4), torch.empty(4, device=me.device)
            expected = sum((rank + 0.5) * data(me, rank, SIZE * 4) for rank in range(SIZE))
            dist.reduce_scatter_tensor(out, x, dist._make_nccl_premul_sum(factor), async_op=True).wait()
            same(out, expected.chunk(SIZE)[me.rank])
            dist.group.WORLD.allreduce(x, dist._make_nccl_premul_sum(factor)).wait()
            same(x, expected)

    ranks.run(work, SIZE, device)


def test_complex_and_lazy_tensors(ranks, device):
    def work(me):
        def make(rank):
            return torch.complex(data(me, rank, 9), data(me, rank, 9, salt=1))

        x = make(me.rank)
        dist.all_reduce(x)
        same(x, sum(map(make, range(SIZE))))
        x = make(me.rank).conj()
        dist.group.WORLD.allreduce([x], dist.AllreduceOptions()).wait()
        same(x, sum(map(make, range(SIZE))).conj())

    ranks.run(work, SIZE, device)


def test_types_that_covey_lacks_are_moved(ranks, device):
    def work(me):
        for dtype in torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.bits16:
            sent = [data(me, rank, 2 + 2 * rank, dtype=torch.uint8) for rank in range(SIZE)]
            outputs = [torch.zeros_like(each).view(dtype) for each in sent]
            dist.all_gather(outputs, sent[me.rank].view(dtype))
            same([each.view(torch.uint8) for each in outputs], sent)
            with pytest.raises(TypeError, match="cannot reduce"):
                dist.all_reduce(outputs[0])

    ranks.run(work, SIZE, device)


def test_sparse_all_reduce(ranks, device):
    def work(me):
        def make(rank):
            return data(me, rank, 6, 4, 2) * (data(me, rank, 6, 1, 1, salt=1) < 2 * rank)  # rank 0 has no entry

        for sparse_axes in 1, 2, 3:
            x = make(me.rank).to_sparse(sparse_axes)
            (result,) = dist.all_reduce(x, async_op=True).get_future().wait()
            assert x.is_coalesced()
            same([x.to_dense(), result.to_dense()], [sum(map(make, range(SIZE)))] * 2)
        with pytest.raises(dist.DistBackendError, match=r"global rank 2 at fault.*shape \[4\].*shape \[5\]"):
            dist.all_reduce(torch.ones(4 + me.rank // 2, device=me.device).to_sparse())

    ranks.run(work, SIZE, device)


def test_parameters_and_inference_tensors(ranks, device):
    def work(me):
        parameter = torch.nn.Parameter(strided(data(me, me.rank, 5, 7)))
        with torch.inference_mode():
            inferred = strided(data(me, me.rank, 5, 7))
        for x in parameter, inferred:
            dist.all_reduce(x, async_op=True).wait()
            same(x.detach(), total(me, 5, 7))
        assert parameter.is_leaf

    ranks.run(work, SIZE, device)


def test_autocast_changes_nothing(ranks):
    def work(me):
        x = data(me, me.rank, 5, dtype=torch.float16)
        with torch.autocast("cpu", torch.bfloat16):
            dist.reduce_scatter(x, [x.clone() for _ in range(SIZE)])
        same(x, total(me, 5, dtype=torch.float16))

    ranks.run(work, SIZE)


def test_tensors_at_odd_addresses(ranks):
    def work(me):
        x = torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1, count=100).copy_(data(me, me.rank, 100))
        dist.all_reduce(x)
        same(x, total(me, 100))
        dist.broadcast(x.copy_(data(me, me.rank, 100)), 1)
        same(x, data(me, 1, 100))

    ranks.run(work, SIZE)


def test_bad_arguments_cost_nothing(ranks, device):
    def work(me):
        x = data(me, me.rank, 6)
        refused = [
            ("must have 3 times", lambda: dist.all_gather_into_tensor(x.clone(), x)),
            ("must have 3 times", lambda: dist.reduce_scatter_tensor(x.clone(), x)),
            ("float64", lambda: dist.all_gather_into_tensor(x.repeat(3).double(), x)),
            ("each of the 3 ranks", lambda: dist.all_gather([x.clone()] * 2, x)),
            ("must have 6", lambda: dist.all_gather([x[:2].clone()] * 3, x)),
            ("must share 6 rows", lambda: dist.all_to_all_single(x.clone(), x, [2, 2, 2], [1, 1, 1])),
            ("do not divide", lambda: dist.all_to_all_single(x[:4].clone(), x[:4])),
            ("float32", lambda: dist.all_reduce(x, dist.ReduceOp.BAND, async_op=True)),
            ("share memory", lambda: dist.all_reduce(x[:1].expand(4))),
            ("sparse", lambda: dist.broadcast(x.to_sparse(), 0)),
            ("root", lambda: dist.broadcast(x, group_src=3)),
            ("peer", lambda: dist.isend(x, group_dst=3)),
        ]
        for pattern, call in refused[me.rank :: 2]:  # on some ranks alone
            with pytest.raises((ValueError, TypeError), match=pattern):
                call()
        dist.all_reduce(x)
        same(x, total(me, 6))

    ranks.run(work, SIZE, device)
