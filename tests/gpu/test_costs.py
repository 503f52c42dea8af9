"""What launcher asks of a GPU beside a plain loop's work: waits of the host, kernels and pinned memory."""

import os
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from launcher import Job, Output
from tests.support.attempts import attempt_on
from tests.support.extras import Line
from tests.support.runs import EXTRAS, attempts
from tests.support.training import train

pytestmark = pytest.mark.gpu

MAX_ADDED_KERNELS = 40  # in a step of a model with 82 parameters

DEFAULTS = {"optimizers.default.name": "adamw", "log.every_steps": 100, "recovery.checkpoints": False}


class Deep(Job):
    def __init__(self, params):
        super().__init__(params)
        self.layers = nn.Sequential(nn.BatchNorm1d(130), *(nn.Linear(130, 130) for _ in range(40)))

    def train_data(self):
        return TensorDataset(torch.randn(64, 130, generator=torch.Generator().manual_seed(0)))

    def forward(self, batch):
        import cuda_standin

        cuda_standin.mark()
        hidden = self.layers(batch[0])
        return Output({"fit": hidden.square().mean()}, {"size": hidden.detach().mean()})


def plain_loop():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["RANK"])))
    dist.init_process_group("nccl", device_id=device)
    job = Deep(Deep.Params()).to(device)
    job.layers = nn.parallel.DistributedDataParallel(job.layers, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(job.parameters(), fused=True)
    for _ in range(8):
        optimizer.zero_grad()
        job([torch.randn(2, 130).to(device)]).losses["fit"].backward()
        optimizer.step()
    dist.destroy_process_group()


def steps_of(standin):
    """The kernels and the host's waits of each rank's steps, once the first few have set things up."""
    events, steps = standin.events("mark", "sync", "event-wait"), []
    for rank in sorted({event.rank for event in events}):
        own = [event for event in events if (event.rank, event.thread) == (rank, "MainThread")]
        marks = [index for index, event in enumerate(own) if event.kind == "mark"]
        steps += [(int(own[end].what) - int(own[at].what), own[at + 1 : end]) for at, end in pairwise(marks[-4:])]
    return steps


def test_a_default_step_makes_the_host_wait_at_most_once(run, standin, gpus):
    train(run, Deep, DEFAULTS, gpus)
    steps = steps_of(standin)
    assert len(steps) == 3 * gpus
    for _, waits in steps:
        assert len(waits) <= 1, "\n".join(map(str, waits))


def test_a_default_step_adds_few_kernels_however_many_parameters_there_are(run, standin):
    assert attempt_on(2, None, plain_loop) == [None] * 2
    [plain] = {kernels for kernels, _ in steps_of(standin)}
    standin.clear()
    train(run, Deep, DEFAULTS, ranks=2)
    assert max(kernels for kernels, _ in steps_of(standin)) - plain <= MAX_ADDED_KERNELS


def test_without_survivors_saves_torchs_own_check_finds_no_wait(run, gpus):
    settings = {"callbacks": [{"name": f"{EXTRAS}:ForbidSyncs", "first": 3, "last": 6}], "train.clip_grad_norm": 1}
    settings |= {"train.workers": 1, "recovery.survivors_save": gpus == 1, "validation.every_steps": 100}
    assert attempts(train(run, Line, DEFAULTS | settings, gpus)) == [(0, 8, "completed")]


class Awkward(Line):
    """Each of its tensors is a little over a power of two in size."""

    def __init__(self, params):
        super().__init__(params)
        self.tables = nn.ParameterList(torch.ones(2**16 + 1000) for _ in range(7))

    def forward(self, batch):
        return Output({"fit": self.weight + sum(table.mean() for table in self.tables)})


def test_the_pinned_copy_is_about_as_large_as_the_state(run, standin):
    train(run, Awkward, DEFAULTS | {"checkpoint.every_steps": 2})
    state = 3 * sum(table.nbytes for table in Awkward(Awkward.Params()).tables)  # with AdamW's two moments
    pinned = sum(int(event.what) for event in standin.events("pin"))
    assert state <= pinned <= 1.05 * state  # a block for each tensor would take twice the state


class Stacked(Line):
    def __init__(self, params):
        super().__init__(params)
        del self.weight
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, batch):
        hidden = batch[0][:, None].expand(-1, 4)
        for layer in self.layers:
            hidden = layer(hidden)
        return Output({"fit": hidden.square().mean()})


def test_a_sharded_save_sends_no_python_object_over_nccl(run, standin):
    train(run, Stacked, DEFAULTS | {"train.parallel": "fsdp", "checkpoint.every_steps": 2}, ranks=2, stops=[5])
    assert attempts(run) == [(0, 5, "signal"), (5, 8, "completed")]
    assert any("gather" in event.what for event in standin.events("collective"))
    assert not standin.events("pickle")
