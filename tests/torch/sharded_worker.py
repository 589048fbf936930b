"""Four ranks, which give the names of the cases once all have passed."""

import copy
import datetime
import functools
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gradvar
import ranks
from gradvar.torch import Monitor, Report, _ranks
from gradvar.torch._report import ParameterReport
from torch_checks import (
    Model,
    as_if_large,
    assert_batches,
    assert_report,
    assert_sketches,
    looped,
    mlp,
    perturbed,
    preconditioned,
    squared_error,
)

RANKS = 4
rank = ranks.fork(RANKS)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
warnings.filterwarnings("ignore", "FSDP2-wrapped module|Full backward hook")
warnings.filterwarnings("error", ".*slow route|every rank has a Monitor")
GRID = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
SIZES = [[3, 1], [2, 4], [1, 0], [5, 2]]  # of each rank's micro-batches


class Block(nn.Sequential):
    def forward(self, x):  # the compiler starts at no frame of PyTorch's own
        return super().forward(x)


def language_model(through=lambda block, x: block(x)):
    """Its sizes leave shards unequal, and some empty. The table is tied, and one layer unused."""

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = x + through(block, x)
        return self.head(x)

    torch.manual_seed(0)
    blocks = [Block(nn.LayerNorm(6), nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6)) for _ in "ab"]
    table, head = nn.Embedding(11, 6), nn.Linear(6, 11)
    head.weight = table.weight
    members = {"table": table, "blocks": nn.ModuleList(blocks), "head": head}
    return perturbed(Model(forward, **members, unused=nn.Linear(2, 2)))


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def check(report, model, expected, own, variance, tolerance):
    """`own` are this rank's samples among all."""
    moments = dict.fromkeys(expected)
    for name, parameter in model.named_parameters() if variance else ():
        pair = report.parameters[name].mean, report.parameters[name].variance
        for each in pair:
            assert (each.placements, each.device_mesh) == (
                parameter.placements,
                parameter.device_mesh,
            )
            assert each.to_local().untyped_storage().nbytes() <= 16 * parameter.to_local().numel()
        moments[name] = [each.full_tensor() for each in pair]
    norms = gradvar.squared_norms(expected)
    norms[own] = report.squared_norms
    parameters = {
        n: ParameterReport(lambda p=p: p.snr, moments[n]) for n, p in report.parameters.items()
    }
    assert_report(Report(report.snr, norms, parameters), expected, variance, tolerance)


def trained(whole, shard, monitoring, before_pass, tolerance):
    """The shards of the weights after some steps, whose reports are checked."""
    whole, model = copy.deepcopy(whole), copy.deepcopy(whole)
    monitor = monitoring and Monitor(
        model, every=2, sketch=24, **monitoring
    )  # before it is sharded
    shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    for step in range(3):
        tokens = torch.randint(11, (sum(map(sum, SIZES)), 7))
        first = sum(map(sum, SIZES[:rank]))
        own = slice(first, first + sum(SIZES[rank]))
        optimizer.zero_grad()
        for number, batch in enumerate(tokens[own].split(SIZES[rank])):
            before_pass(model, number)
            outputs = model(batch).float()
            (squared_error(outputs).mean() if len(batch) else outputs.sum()).div(2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        report = monitor and monitor.step(loss_scale=1 / 2)
        assert bool(report) == bool(monitor and step % 2 == 0)
        if report:
            assert set(monitor.routes.values()) <= {"factors", "fused"}
            whole.load_state_dict({n: t.full_tensor() for n, t in model.state_dict().items()})
            expected = looped(whole, tokens)
            check(report, model, expected, own, monitoring["variance"], tolerance)
            assert_sketches(report.sketches, {n: g[own] for n, g in expected.items()}, tolerance)
        optimizer.step()
    return [parameter.to_local() for parameter in model.parameters()]


def compare(shard=sharded, whole=None, before_pass=lambda *_: None, tolerance=1e-4):
    whole = whole or language_model()
    plain = trained(whole, shard, None, before_pass, tolerance)
    for variance in (False, True):
        weights = trained(whole, shard, {"variance": variance}, before_pass, tolerance)
        torch.testing.assert_close(weights, plain, rtol=0, atol=0)


def refused(monitor, message):
    with pytest.raises(RuntimeError, match=message):
        monitor.step()


def case_unequal_batches_and_accumulation():
    compare()
    with as_if_large():
        compare()


def case_accumulation_without_reduction():
    compare(before_pass=lambda model, number: model.set_requires_gradient_sync(number == 1))

    def without_any_wait(model, number):
        model.set_requires_gradient_sync(number == 1)
        model.set_reshard_after_backward(number == 1)

    compare(lambda model: sharded(model, reshard_after_forward=False), None, without_any_wait)


def case_replicas_and_other_axes():
    options = {"mesh": GRID, "reshard_after_forward": True}
    along_columns = lambda p: Shard(1) if p.shape[1:] == (6,) else None  # noqa: E731
    compare(lambda model: sharded(model, **options, shard_placement_fn=along_columns))


def case_bfloat16():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    compare(lambda model: sharded(model, mp_policy=policy), tolerance=5e-2)


def case_checkpoints():
    def through(is_reentrant, block, x):
        is_oracle = x.dtype == torch.float64  # whose autograd.grad cannot pass a reentrant one
        return block(x) if is_oracle else checkpoint(block, x, use_reentrant=is_reentrant)

    for is_reentrant in (False, True):
        compare(whole=language_model(functools.partial(through, is_reentrant)))


def case_compiled_blocks():
    def shard(model):
        for block in model.blocks:
            block.compile(backend="aot_eager")
        sharded(model)

    compare(shard)
    graphs = counters["aot_autograd"]["ok"]
    torch.compiler.reset()
    compare(lambda model: sharded(model).compile(backend="aot_eager"))
    assert 0 < graphs < counters["aot_autograd"]["ok"]


def case_compiled_replicas():
    """The compiler splits the graph where DistributedDataParallel has its buckets."""
    torch.manual_seed(0)
    whole = Block(nn.Linear(5, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2))
    inputs, own = torch.randn(2 * RANKS, 5), slice(2 * rank, 2 * rank + 2)
    replica = nn.parallel.DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1)
    compiled, graphs = torch.compile(replica, backend="aot_eager"), counters["aot_autograd"]["ok"]
    with Monitor(replica.module) as monitor:
        for _ in range(2):
            squared_error(compiled(inputs[own])).mean().backward()
            check(monitor.step(), whole, looped(whole, inputs), own, False, 1e-4)
    assert counters["aot_autograd"]["ok"] > graphs + 1


def case_an_optimizer_and_whole_batches():
    """Sharded, and then replicated."""
    for spread in (
        sharded,
        lambda m: nn.parallel.DistributedDataParallel(m, find_unused_parameters=True),
    ):
        whole, model, sizes = language_model(), language_model(), [3, 1, 2, 4]
        called, optimizer = spread(model), torch.optim.Adam(model.parameters(), eps=1e-3)
        by_samples = Monitor(model, optimizer=optimizer, variance=spread is sharded)
        by_batches = Monitor(model, optimizer=optimizer, unit="batch", sketch=24)
        own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        for step in range(2):
            tokens = torch.randint(11, (sum(sizes), 7))
            optimizer.zero_grad()
            squared_error(called(tokens[own])).mean().backward()
            reports = by_samples.step(), by_batches.step()
            if not step:
                assert reports == (None, None)
                optimizer.step()
        weights = model.state_dict().items()
        whole.load_state_dict({n: t.full_tensor() if spread is sharded else t for n, t in weights})
        expected = preconditioned(looped(whole, tokens), model, optimizer)
        check(reports[0], model, expected, own, spread is sharded, 1e-4)
        means = {n: torch.stack([p.mean(0) for p in g.split(sizes)]) for n, g in expected.items()}
        assert_batches(reports[1], means, sizes, False)
        plain = looped(whole, tokens[own])
        assert_sketches(reports[1].sketches, {n: g.mean(0)[None] for n, g in plain.items()})


def case_no_rank_holds_all_the_variances():
    def held():
        tensors = (
            t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.float64
        )
        return sum(
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
        )

    blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(16))
    model = sharded(Model(lambda s, x: nn.Sequential(*s.blocks)(x), blocks=blocks))
    everything, sizes = 16 * sum(p.numel() for p in model.parameters()), []
    gc.collect()
    before = held()
    blocks[0].register_full_backward_pre_hook(lambda *_: sizes.append(held() - before))
    with Monitor(model, variance=True) as monitor:
        for _ in range(2):
            model(torch.randn(3, 5, 64)).square().mean().backward()
        report = monitor.step()
    sizes.append(held() - before)
    assert report.snr.count == 24
    assert everything / RANKS <= max(sizes) < 1.2 * everything / RANKS, sizes


def case_faults_on_one_rank_stop_all_and_hang_none():
    model, tokens = sharded(language_model()), torch.randint(11, (3, 7))
    declare = lambda tokens: len(tokens) // (rank != 2)  # noqa: E731
    with Monitor(model, variance=True, samples=declare) as monitor:
        model(tokens).sum().backward()
        refused(monitor, "samples= raised" if rank == 2 else "on some rank")
    with Monitor(model, variance=True) as monitor:
        (model(tokens).sum() * (torch.inf if rank == 1 else 1)).backward()
        assert monitor.step() is None
        with monitor.paused():
            model(tokens).sum().backward()
        model(tokens).sum().backward()
        assert monitor.step().snr.count == 12
    with Monitor(model, distributed=False) as monitor:
        model(tokens).sum().backward()
        refused(monitor, "process group of its whole mesh")
    with Monitor(model) as monitor:
        handle = model.blocks[0][1].register_full_backward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(tokens).sum().backward()
        handle.remove()
        refused(monitor, "failed after a part of its gradients had gone to their shards")


def case_a_frozen_table_with_as_many_samples_as_positions():
    whole = language_model()
    whole.table.requires_grad_(False)
    model, tokens = sharded(copy.deepcopy(whole)), torch.randint(11, (4 * RANKS, 4))
    with Monitor(model) as monitor:
        squared_error(model(tokens[4 * rank :][:4])).mean().backward()
        check(
            monitor.step(), model, looped(whole, tokens), slice(4 * rank, 4 * rank + 4), False, 1e-4
        )


def case_shares_of_one_mean_after_a_pass_that_is_thrown_away():
    whole, first = language_model(), sum(map(sum, SIZES[:rank]))
    model, tokens = sharded(copy.deepcopy(whole)), torch.randint(11, (sum(map(sum, SIZES)), 7))
    own = slice(first, first + sum(SIZES[rank]))
    with Monitor(model) as monitor:
        model(tokens).sum().backward()
        model.zero_grad()
        for batch in tokens[own].split(SIZES[rank]):
            losses = squared_error(model(batch)) if len(batch) else model(batch)
            (losses.sum() / len(tokens) * RANKS).backward()
        check(monitor.step(), model, looped(whole, tokens), own, False, 1e-4)


def case_tensor_parallelism():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for is_sharded_too in (False, True):
        model = parallelize_module(nn.Sequential(*mlp(), nn.Linear(2, 2)), GRID["inner"], plan)
        if is_sharded_too:
            fully_shard(model, mesh=GRID["outer"])
        for chosen in (None, "3.weight"):
            with Monitor(model, parameters=chosen) as monitor:
                model(torch.randn(3, 5)).sum().backward()
                refused(monitor, "tensor parallelism")


def case_pipelines():
    torch.manual_seed(0)
    layers, inputs = nn.Sequential(*(nn.Linear(3, 3) for _ in range(RANKS))), torch.randn(4, 3)
    stage = pipelining.PipelineStage(layers[rank], rank, RANKS, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, lambda y, _: squared_error(y).mean())
    expected = {n: looped(layers, inputs)[f"{rank}.{n}"] for n in ("weight", "bias")}
    schedule.step(*[inputs][: rank == 0], target=inputs)  # which finds the shapes
    with Monitor(layers[rank]) as merged, Monitor(layers[rank], distributed=False) as alone:
        layers.zero_grad()
        schedule.step(*[inputs][: rank == 0], target=inputs)
        refused(merged, "stage of a pipeline")
        assert_report(alone.step(), expected, False)
    by_hand = nn.Linear(3, 1 + rank)
    with Monitor(by_hand) as monitor:
        by_hand(inputs).sum().backward()
        refused(monitor, "different shapes, as in a pipeline")


def case_the_first_fsdp():
    for original in (False, True):
        model = FullyShardedDataParallel(
            mlp(), device_id=torch.device("cpu"), use_orig_params=original
        )
        with Monitor(model) as monitor:
            model(torch.randn(3, 5)).sum().backward()
            refused(monitor, "FullyShardedDataParallel")


def case_dtensors_and_freed_tensors():
    model, gathered = sharded(language_model()), []
    model.blocks[0][1].register_forward_hook(lambda layer, *_: gathered.append(layer.weight))
    model(torch.randint(11, (3, 7))).sum().backward()
    weight = model.blocks[0][1].weight
    calls = [
        gradvar.snr,
        gradvar.squared_norms,
        gradvar.moments,
        gradvar.fwht,
        lambda x: gradvar.per_sample.dense(x, x),
        lambda x: gradvar.snr({"a": [x]}),
    ]
    for call in calls:
        for given in (weight, weight.grad):
            with pytest.raises(TypeError, match=r"DTensor.*full_tensor"):
                call(given)
    for call in calls:
        with pytest.raises(ValueError, match="freed"):
            call(gathered[0])
    with pytest.raises(TypeError, match="model is sharded"):
        gradvar.torch.per_sample_gradients(
            model, lambda y, _: y.sum((1, 2)), torch.ones(2, 2), None
        )
    with pytest.raises(TypeError, match="model is sharded"):
        gradvar.parity_variance(
            5, fully_shard(nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 1)))
        )


def case_a_monitor_on_one_rank_is_refused():
    model = sharded(language_model())
    Monitor(model).close()  # which the others must not wait for
    dist.barrier()
    monitor = Monitor(model) if rank == 0 else None
    with mock.patch.object(_ranks, "_WAIT_FOR_A_MONITOR", 0.1):
        squared_error(model(torch.randint(11, (2, 3)))).mean().backward()
    if monitor:
        with pytest.raises(RuntimeError, match=r"make a Monitor and call step\(\) on every rank"):
            monitor.step()
        monitor.close()
    dist.barrier()


def case_ranks_that_drop_their_monitors_at_different_times():
    model = sharded(language_model())
    monitor = Monitor(model)
    for step in range(3):
        squared_error(model(torch.randint(11, (2, 3)))).mean().backward()
        if step == 0:
            assert monitor.step().snr.count == 8
            monitor = None if rank == 1 else monitor
        assert any(type(each).__name__ == "_Hook" for _, each in model._forward_hooks.items()) == (
            step == 0
        )


def case_alike_gradients():
    model = fully_shard(nn.Linear(100, 90, bias=False))
    inputs = 1 + 1e-4 * torch.randn(RANKS, 4, 100, generator=torch.Generator().manual_seed(0))
    with Monitor(model) as monitor:
        found = []
        for _ in range(2):
            model(inputs[rank]).sum(1).mean().backward()
            found.append(monitor.step().snr)
    assert [each.resolved for each in found] == [False, True]
    assert found[1] == pytest.approx(gradvar.snr(inputs.flatten(0, 1)), rel=1e-3)


cases = {name: case for name, case in globals().items() if name.startswith("case_")}
for case in cases.values():
    case()
ranks.finish(list(cases))
dist.destroy_process_group()
