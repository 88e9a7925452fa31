"""The ops on lists, and FSDP2 on them: training with fsdp_in_place has the bits of training without it."""

import contextlib

import pytest
from torch_ranks import Lazy, dist, torch

shared, toy = Lazy("covey.torch"), Lazy("toy_training")
LISTED = {"all_gather_list", "reduce_scatter_list"}


@pytest.fixture(autouse=True)
def preloaded(ranks):
    ranks.preload("toy_training")


def mixed(**types):
    types = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32, "output_dtype": torch.float32} | types
    return {"mp_policy": dist.fsdp.MixedPrecisionPolicy(**types)}


def make_model(me):
    """No layer's rows divide among the ranks, and one has fewer rows than there are ranks."""
    torch.manual_seed(0)
    width = toy.WIDTHS[me.device.type]
    return torch.nn.Sequential(*(toy.Block(width, hidden) for hidden in (4 * width + 1, 1, 67, 4 * width + 1))).to(
        me.device
    )


@contextlib.contextmanager
def calls_made():
    from unittest import mock

    from covey.torch import _channels

    made, submit = set(), _channels.Channel._submit

    def note(channel, job, *rest, **named):
        made.update(step[0].__name__ for step in job.steps)
        return submit(channel, job, *rest, **named)

    with mock.patch.object(_channels.Channel, "_submit", note):
        yield made


def usual_step(me, model, step):
    x, y = (each.chunk(me.size)[me.rank] for each in toy.make_batch(me, step))
    torch.nn.functional.mse_loss(model(x).float(), y).backward()


def compare(me, options=None, prepare=None, step=usual_step, mesh=None, served=LISTED, shard=None):
    mesh = mesh or toy.make_mesh(me)
    stock, ours = models = [(shard or toy.shard)(make_model(me), mesh, **options or {}) for _ in range(2)]
    assert shared.fsdp_in_place(ours) is shared.fsdp_in_place(ours) is ours
    for model in models:
        if prepare:
            prepare(model)
        optimizer = toy.make_optimizer(model)
        with calls_made() as made:
            for number in range(2):
                optimizer.zero_grad()
                step(me, model, number)
                optimizer.step()
        assert made & LISTED == (served if model is ours else set()), made
    for (name, one), other in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert one.to_local().isfinite().all(), name
        torch.testing.assert_close(one.to_local(), other.to_local(), rtol=0, atol=0, msg=lambda text: f"{name}: {text}")  # noqa: B023
    return ours


def each_block(method, *arguments):
    def prepare(model):
        for module in model, *model:
            getattr(module, method)(*arguments)

    return prepare


def prefetch(model):
    for index, block in enumerate(model):
        block.set_modules_to_forward_prefetch(list(model)[index + 1 : index + 3])
        block.set_modules_to_backward_prefetch(list(model)[max(0, index - 2) : index])


def accumulate(method):
    def step(me, model, number):
        for part in range(2):
            getattr(model, method)(part != 0)
            usual_step(me, model, 2 * number + part)

    return step


def unshard_by_hand(me, model, number):
    with torch.no_grad():
        model(toy.make_batch(me, number)[0])
    handle = model[0].unshard(async_op=True)
    model[1].unshard()
    handle.wait()
    usual_step(me, model, number)


def hold_up_the_compute_stream(model):
    """The host then runs ahead, so a gather that took memory too early would spoil a block that has yet to run."""

    def pause(*_):
        torch.cuda._sleep(3_000_000)

    for block in model if next(model.parameters()).is_cuda else ():
        block.up.register_forward_pre_hook(pause)
        block.down.register_full_backward_pre_hook(pause)


def freeze_and_transpose(model):
    model[2].up.weight.requires_grad_(False)
    model[0].up.register_forward_hook(lambda layer, x, y: y + layer.weight.t().contiguous().sum(0))


def shard_with_a_root_and_checkpoints(model, mesh, **options):
    """The root has tied parameters of its own, and one block runs twice."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[3].up.weight = model[0].up.weight
    blocks = [dist.fsdp.fully_shard(checkpoint_wrapper(model[index]), mesh=mesh, **options) for index in (1, 2)]
    return dist.fsdp.fully_shard(torch.nn.Sequential(model[0], *blocks, blocks[0], model[3]), mesh=mesh, **options)


def compile_blocks(model):
    for block in model:
        block.compile(backend="aot_eager")


def by_columns(parameter):
    return dist.tensor.Shard(1 if parameter.dim() == 2 and parameter.shape[1] % 2 == 0 else 0)


FORMS = {
    "mixed": lambda: {"options": mixed(), "prepare": hold_up_the_compute_stream},
    "accumulation": lambda: {"options": mixed(), "step": accumulate("set_requires_gradient_sync")},
    "prefetch": lambda: {"prepare": lambda model: (prefetch(model), hold_up_the_compute_stream(model))},
    "by-hand": lambda: {"options": mixed(reduce_dtype=torch.bfloat16), "step": unshard_by_hand},
    "root": lambda: {"options": mixed(output_dtype=None), "shard": shard_with_a_root_and_checkpoints},
    "compiled": lambda: {"prepare": compile_blocks},
    "asynchronous": lambda: {"prepare": lambda model: model._set_unshard_async_op(True)},
    "narrow-reduction": lambda: {"options": mixed(param_dtype=None, reduce_dtype=torch.bfloat16)},
    "kept": lambda: {"options": mixed() | {"reshard_after_forward": False}, "prepare": freeze_and_transpose},
    "factor": lambda: {"options": mixed(), "prepare": each_block("set_gradient_divide_factor", 3.0)},
    "sums": lambda: {"options": mixed(), "prepare": each_block("set_force_sum_reduction_for_comms", True)},
    "zero-copy": lambda: {"prepare": shared.zero_copy},
    "float16": lambda: {
        "options": mixed(param_dtype=torch.float16, reduce_dtype=torch.float16),
        "served": {"all_gather_list"},
    },
    "columns": lambda: {"options": {"shard_placement_fn": by_columns}, "served": {"reduce_scatter_list"}},
    "offload": lambda: {
        "options": {"offload_policy": dist.fsdp.CPUOffloadPolicy(pin_memory=False)},
        "served": {"reduce_scatter_list"},
    },
}
QUICK = ["mixed", "accumulation", "by-hand", "root", "columns"]
ON_GPU = ["mixed", "accumulation", "prefetch", "by-hand", "asynchronous"]


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        *(pytest.param(form, "cpu", marks=[pytest.mark.slow] * (form not in QUICK)) for form in FORMS),
        *(pytest.param(form, "cuda", marks=pytest.mark.gpu) for form in ON_GPU),
    ],
)
def test_training_keeps_its_bits(ranks, form, kind):
    make = FORMS[form]
    assert ranks.run(lambda me: compare(me, **make()) is not None, 2, kind) == [True] * 2


def test_hybrid_sharding_keeps_its_bits(ranks):
    def work(me):
        compare(me, mixed(), step=accumulate("set_requires_all_reduce"), mesh=toy.make_mesh(me, 2, 2))

    ranks.run(work, 4)


@pytest.mark.slow
def test_tensor_parallelism_and_a_smaller_mesh_after_forward(ranks):
    def work(me):
        mesh = toy.make_mesh(me, 2, 2)
        compare(me, mixed() | {"reshard_after_forward": 2})
        stock, ours = (toy.shard(toy.split(toy.make_model(me), mesh["inner"]), mesh["outer"]) for _ in range(2))
        with calls_made() as made:
            for model in stock, shared.fsdp_in_place(ours):
                toy.train(me, model, range(2), (me.rank // 2, 2))
        assert made >= LISTED
        toy.assert_same_parameters(ours, stock)

    ranks.run(work, 4)


def test_unsharded_memory_is_freed_even_after_a_prefetch_that_nothing_used(ranks, device):
    def work(me):
        model = shared.fsdp_in_place(toy.shard(make_model(me), toy.make_mesh(me)))
        unsharded = []
        for block in model:
            block.up.register_forward_pre_hook(lambda layer, _: unsharded.append(layer.weight))
        model[0].set_modules_to_backward_prefetch([model[3]])
        usual_step(me, model, 0)
        return [each.untyped_storage().size() for each in unsharded]

    assert ranks.run(work, 2, device) == [[0] * 4] * 2


@contextlib.contextmanager
def streams_modelled():
    """Makes PyTorch's streams for CPUs keep order: `after(stream)` is the set of notes that its next work follows."""
    from unittest import mock

    def after(holder):
        return vars(holder).setdefault("notes", set())

    def wait(stream, other):
        after(stream).update(after(other))

    def record(event, stream=None):
        wait(event, stream or torch.cpu.current_stream())
        return event

    methods = {"wait_stream": wait, "wait_event": wait, "record_event": lambda self: record(torch.cpu.Event(), self)}
    with mock.patch.multiple(torch.cpu.Stream, **methods), mock.patch.object(torch.cpu.Event, "record", record):
        yield after


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_gather_follows_the_readers_of_its_memory_and_overlaps_the_last_block(ranks, prefetches):
    """As on a GPU, memory belongs to the stream that allocated it, and once freed may go to that stream's next user."""

    def work(me):
        from unittest import mock

        from covey.torch import _fsdp_gather, _lists

        model = toy.shard(make_model(me), toy.make_mesh(me))
        for block in model:
            shared.fsdp_in_place(block)
        if prefetches:
            prefetch(model)
        allocate, gather = _fsdp_gather._allocate, _lists.gather
        live, lives, reads, overlaps = {}, [], [], []

        def allocated(*arguments):
            for life in live.values():
                life["is_freed"] = not life["memory"].nbytes()
            outputs = allocate(*arguments)
            memory = outputs[0].untyped_storage()
            live[memory._cdata] = {"memory": memory, "pool": torch.cpu.current_stream(), "uses": set()}
            lives.append(live[memory._cdata])
            return outputs

        def gathered(*arguments):
            notes, new = after(torch.cpu.current_stream()), lives[-1]
            for life in lives:
                assert not (life.get("is_freed") and life["pool"] is new["pool"]) or life["uses"] <= notes
            overlaps.append(bool(reads) and reads[-1] not in notes)
            use(new)
            return gather(*arguments)

        def use(life):
            note = object()
            life["uses"].add(note)
            after(torch.cpu.current_stream()).add(note)
            return note

        def read(layer, *_):
            life = live[layer.weight.untyped_storage()._cdata]
            assert life["uses"] <= after(torch.cpu.current_stream())
            reads.append(use(life))

        for block in model:
            block.up.register_forward_pre_hook(read)
            block.up.register_full_backward_pre_hook(read)
        with (
            streams_modelled() as after,
            mock.patch.object(_fsdp_gather, "_allocate", allocated),
            mock.patch.object(_lists, "gather", gathered),
        ):
            for number in range(2):
                usual_step(me, model, number)
        assert len({life["pool"] for life in lives}) == 2, "more would each keep a block's memory"
        return overlaps

    for overlaps in ranks.run(work, 2):
        assert len(overlaps) == 16
        assert prefetches or overlaps[1:4] == overlaps[9:12] == [True] * 3


@pytest.mark.gpu
def test_a_graph_frees_what_was_gathered_before_it_and_gathers_again(ranks):
    def work(me):
        block = shared.fsdp_in_place(toy.shard(make_model(me), toy.make_mesh(me)))[0]
        shard, graph = block.up.weight.to_local().detach(), torch.cuda.CUDAGraph()
        block.unshard()
        expected = block.up.weight.detach() * 2
        with torch.cuda.graph(graph):
            block.reshard()
            block.unshard()
        shard.mul_(2)
        graph.replay()
        torch.testing.assert_close(block.up.weight.detach(), expected, rtol=0, atol=0)

    ranks.run(work, 2, "cuda")


def test_what_cannot_be_served_is_refused(ranks):
    def work(me):
        with pytest.raises(TypeError, match="no FSDP2 module in the Sequential"):
            shared.fsdp_in_place(make_model(me))
        mesh = dist.device_mesh.DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
        with pytest.raises(ValueError, match="Covey does not serve"):
            shared.fsdp_in_place(toy.shard(make_model(me), mesh))

    ranks.run(work, 2)


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_the_ops_compile_into_one_graph_and_replay(ranks, kind, compiler):
    def work(me):
        from covey.torch import all_gather_list, reduce_scatter_list

        def exchange(wholes):
            pieces = [whole.new_empty(-(-len(whole) // 2)) for whole in wholes]
            reduce_scatter_list(pieces, [whole * 2 for whole in wholes], "avg")
            again = [whole.new_empty(len(whole), dtype=narrow) for whole in wholes]
            all_gather_list(again, pieces)
            return [each + 0 for each in again]

        def inputs(step):
            return [toy.numbered(me, me.rank, step, count) for count in (5, 3000)]

        def check(results, step):
            expected = [toy.summed(me, step, count).to(narrow) for count in (5, 3000)]
            torch.testing.assert_close(results, expected, rtol=0, atol=0)

        narrow = torch.bfloat16
        compiled = torch.compile(exchange, backend=compiler, fullgraph=True)
        for step in range(2):
            check(compiled(inputs(step)), step)
        if kind == "cuda":
            graph, static = torch.cuda.CUDAGraph(), inputs(0)
            with torch.cuda.graph(graph):
                results = exchange(static)
            for step in 2, 3:
                torch._foreach_copy_(static, inputs(step))
                graph.replay()
                check(results, step)

    ranks.run(work, 2, kind)


@pytest.mark.slow
def test_inductor_keeps_the_call_of_a_rank_whose_pieces_are_empty(ranks):
    def work(me):
        from covey.torch import reduce_scatter_list

        def scatter(whole, given):
            made = torch.empty_like(given)
            reduce_scatter_list([made], [whole])
            reduce_scatter_list([given], [whole * 2])
            return made.sum() + 1

        whole, given = torch.full((1, 3), me.rank + 1.0), torch.empty(1 - me.rank, 3)
        total = torch.compile(scatter, fullgraph=True, dynamic=False)(whole, given)
        dist.barrier()
        return total.item(), given.tolist()

    assert ranks.run(work, 2) == [(10, [[6] * 3]), (1, [])]
