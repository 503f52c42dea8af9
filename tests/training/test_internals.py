"""What launcher assumes of torch and torchmetrics beyond their documentation. A new version must pass these."""

import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import CatMetric, MaxMetric, MeanMetric, PearsonCorrCoef

from launcher.core import torch_internals
from launcher.job.data.loading import loading
from launcher.job.validation import torchmetrics_internals


def test_the_check_scales_and_finds_what_is_not_finite():
    values, is_bad = [torch.ones(2)], torch.zeros(())
    torch_internals.scale_and_check(values, torch.tensor(0.5), is_bad)
    assert (values[0].tolist(), is_bad) == ([0.5, 0.5], 0)
    torch_internals.scale_and_check([torch.tensor([torch.nan])], torch.ones(()), is_bad)
    assert is_bad == 1


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_skips_its_update_when_told(kind):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad, optimizer = torch.ones(1), kind([weight], lr=1, fused=True)
    for skip, expected, steps in ((1.0, 0, 0), (0.0, -1, 1)):
        torch_internals.skip_update_if(optimizer, torch.tensor(skip))
        optimizer.step()
        assert (weight.item(), optimizer.state[weight]["step"]) == (pytest.approx(expected), steps)


@pytest.mark.filterwarnings("error")
def test_a_quick_step_updates_and_is_seen_by_schedules_hooks_and_profilers():
    weight, seen = nn.Parameter(torch.zeros(1)), []
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
    torch_internals.step_quickly(optimizer)
    schedule.step()
    with optimizer.register_step_post_hook(lambda *_: seen.append(weight.item())):
        torch_internals.step_quickly(optimizer)
    with torch.autograd.profiler.profile() as profile:
        torch_internals.step_quickly(optimizer)
    assert (seen, weight.item()) == ([-3], -5)
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


def test_lists_of_tensors_are_copied_and_blended():
    targets = [torch.zeros(1), torch.zeros(1, dtype=torch.bfloat16)]
    torch_internals.copy_all(targets, [torch.ones(1), torch.ones(1)])
    torch_internals.lerp_all(targets[:1], [torch.tensor([5.0])], 0.25)
    assert [target.item() for target in targets] == [2, 1]


def test_saved_buffers_are_those_of_the_state_dict():
    net = nn.Sequential(nn.BatchNorm1d(1, affine=False))
    net.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_internals.saved_buffers(net).keys() == net.state_dict().keys()


def test_ddp_leaves_constant_tables_out_of_its_broadcast():
    net = nn.Sequential(nn.BatchNorm1d(1))
    net[0].register_buffer("mask", torch.ones(32, 32, dtype=torch.bool), persistent=False)
    net[0].register_buffer("level", torch.ones(32, 32), persistent=False)
    torch_internals.keep_from_ddp(net, torch_internals.constant_tables(net))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sent = DistributedDataParallel(net).named_module_buffers
    finally:
        dist.destroy_process_group()
    assert sent.keys() == dict(net.named_buffers()).keys() - {"0.mask"}


def test_registries_grow_and_shrink_with_a_module():
    net = nn.ModuleList([nn.Linear(1, 1)])
    registries = torch_internals.registries(net)
    net.insert(0, nn.Identity())
    assert sum(map(len, registries)) == 4
    del net[1].bias
    assert sum(map(len, registries)) == 3


def test_a_sparse_gradient_gives_its_values():
    table = nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert torch_internals.stored_values(table.weight.grad).tolist() == [[1], [1]]


def test_ddp_tells_whether_it_has_reduced_every_gradient():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        net = nn.Linear(1, 1)
        ddp = DistributedDataParallel(net)
        ddp(torch.ones(1)).backward()
        assert torch_internals.has_reduced_all(ddp)
        ddp(torch.ones(1))
        net.bias.sum().backward()
        assert not torch_internals.has_reduced_all(ddp)
    finally:
        dist.destroy_process_group()


def test_busy_workers_that_ignore_term_are_ended():
    others = set(multiprocessing.active_children())
    with loading(time.sleep, [0, 3600, 3600], 2, torch.device("cpu")) as batches:
        next(batches)
        workers = set(multiprocessing.active_children()) - others
    for worker in workers:
        type(worker).join(worker)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("kind", [MeanMetric, MaxMetric, CatMetric, PearsonCorrCoef])
def test_merged_states_give_the_result_of_all_samples(kind):
    whole, first, second = kind(), kind(), kind()
    x, y = torch.tensor([1.0, 2, 4, 8, 3]), torch.tensor([2.0, 1, 5, 7, 7])
    for metric, part in ((whole, slice(5)), (first, slice(2)), (second, slice(2, 5))):
        metric.update(*((x[part], y[part]) if kind is PearsonCorrCoef else (x[part],)))
    first.compute()
    assert torchmetrics_internals.is_metric(first) and not torchmetrics_internals.is_metric(nn.Identity())
    torchmetrics_internals.merge_states(first, [second.metric_state])
    torch.testing.assert_close(first.compute(), whole.compute())


def test_a_metric_can_be_kept_from_syncing():
    def refuse(*arguments, **options):
        raise ConnectionError

    metric = MeanMetric(dist_sync_fn=refuse, distributed_available_fn=lambda: True)
    metric.update(2.0)
    with pytest.raises(ConnectionError):
        metric.compute()
    torchmetrics_internals.never_sync(metric)
    assert metric.compute() == 2
