"""The trainer on GPUs."""

import json

import pytest
import torch

import launcher
from launcher.core.plain_state import StateCopier
from launcher.job.rescue.checksums import Checksums
from launcher.job.seeding import seed_all
from launcher.runs.directory import Run
from tests.support.extras import Line
from tests.support.runs import EXTRAS, LINE, TOY, assert_same_bits, attempts, last_checkpoint, metrics, train_here
from tests.support.training import named

pytestmark = pytest.mark.gpu

KINDS = torch.float32, torch.bfloat16, torch.bool


def stops(*steps):
    return [{"name": f"{EXTRAS}:StopAt", "steps": list(steps)}]


def on_gpus(run, settings, config=TOY, gpus=None):
    return launcher.submit(config, settings, local=True, gpus=gpus or min(3, torch.cuda.device_count()), run_dir=run)


@pytest.fixture
def all_adamw(tmp_path):
    """The toy with the default optimizer alone, which skips on the device. toy.yaml has SGD too."""
    config = {"job": f"{TOY.with_suffix('.py')}:Toy", "train": {"batch_size": 12, "steps": 12}}
    (path := tmp_path / "adamw.yaml").write_text(json.dumps(config | {"optimizers": {"body": {}, "head": {}}}))
    return path


@pytest.mark.parametrize("has_sgd", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nccl_starts_and_each_precision_resumes_exactly(tmp_path, all_adamw, precision, has_sgd):
    settings = {"train.precision": precision, "train.deterministic": True, "train.workers": 2}
    config = TOY if has_sgd else all_adamw
    run = on_gpus(tmp_path / "stopped", {**settings, "callbacks": stops(5)}, config)
    launcher.resume(run)
    assert [reason for *_, reason in attempts(run)] == ["signal", "completed"]
    assert "device cuda:0" in (run / "logs" / "rank-0.log").read_text()
    assert_same_bits(run, on_gpus(tmp_path / "straight", {**settings, "callbacks": stops()}, config))


def test_a_checkpoint_that_is_copied_beside_the_next_step_is_that_of_a_stop(tmp_path, all_adamw):
    settings = {"train.deterministic": True, "params.width": 4096, "checkpoint": {"every_steps": 1, "keep": 20}}
    stopped = last_checkpoint(on_gpus(tmp_path / "stopped", {**settings, "callbacks": stops(5)}, all_adamw, gpus=1))
    straight = on_gpus(tmp_path / "straight", {**settings, "callbacks": stops()}, all_adamw, gpus=1)
    periodic = torch.load(Run(straight).checkpoint(stopped["step"]), weights_only=True)
    for group in ("body", "head"):
        states = (each["optimizers"][group]["optimizer"]["state"] for each in (periodic, stopped))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_copy_waits_for_the_kernels_before_it():
    matrix, counter = torch.ones(4096, 4096, device="cuda"), torch.zeros(4, device="cuda")
    copier = StateCopier()
    copier.copy(counter)  # making its buffer would wait for the GPU
    for _ in range(50):
        counter += (matrix @ matrix)[0, :4] / 4096
    assert copier.copy(counter).tolist() == [50] * 4


class Recurrent(Line):
    def __init__(self, params):
        super().__init__(params)
        self.lstm = torch.nn.LSTM(1, 8, num_layers=2, dropout=0.5)

    def forward(self, batch):
        hidden, _ = self.lstm(batch[0].view(1, -1, 1))
        return launcher.Output({"fit": (hidden + self.weight - 1).square().mean()})


@pytest.mark.real_gpu("cuDNN")
def test_seeding_leaves_an_rnns_dropout_alone_and_repeats_all_other_draws():
    device, lstm = torch.device("cuda", 0), torch.nn.LSTM(1, 8, num_layers=2, dropout=0.5).cuda()
    lstm(inputs := torch.ones(3, 4, 1, device=device))
    torch.cuda.default_generators[0].manual_seed(7)
    expected = torch.rand(5, device=device)
    lstm(inputs)
    seed_all(7, device)
    lstm(inputs)  # rebuilding its state would draw a seed
    assert torch.cuda.initial_seed() == 7
    after_rnn = torch.cuda.default_generators[0].get_offset()
    seed_all(7, device)
    assert after_rnn == 0 and torch.equal(torch.rand(5, device=device), expected)


def test_an_rnn_with_dropout_resumes_exactly_in_deterministic_mode(tmp_path):
    settings = {"job": named(Recurrent), "train.deterministic": True}
    run = on_gpus(tmp_path / "stopped", {**settings, "callbacks": stops(3)}, LINE, gpus=1)
    launcher.resume(run)
    assert_same_bits(run, on_gpus(tmp_path / "straight", {**settings, "callbacks": stops()}, LINE, gpus=1))


def test_validation_on_gpus_equals_that_on_the_cpu(tmp_path):
    settings = {"job": f"{EXTRAS}:Census"}
    runs = (
        on_gpus(tmp_path / "gpu", settings, LINE),
        train_here(tmp_path / "cpu", {**settings, "train.device": "cpu"}, LINE),
    )
    on_gpu, on_cpu = (json.loads((run / "results.json").read_text()) for run in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)


def test_checksums_on_a_gpu_equal_those_on_the_cpu():
    checksums = Checksums([torch.rand(size, device="cuda").to(kind) for size in (9, 10**6) for kind in KINDS])
    assert checksums.match(checksums.take(), torch.Tensor.cpu)


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_ordinary_step_never_makes_the_host_wait(run, is_alone):
    settings = {"callbacks": [{"name": f"{EXTRAS}:ForbidSyncs", "first": 3, "last": 6}], "log.every_steps": 100}
    settings |= {"optimizers.default.name": "adamw", "validation.every_steps": 100, "train.clip_grad_norm": 1}
    settings |= {"train.workers": 1, "recovery": {"survivors_save": is_alone, "checkpoints": False}}
    assert attempts(on_gpus(run, settings, LINE, gpus=1 if is_alone else None)) == [(0, 8, "completed")]


def test_a_step_that_is_not_finite_is_skipped_on_the_device(run, orders, all_adamw):
    orders.give("step-1", "nan")
    on_gpus(run, {"train.steps": 4, "checkpoint": {"every_steps": 1, "keep": 20}}, all_adamw)
    before, after = (
        torch.load(run / "checkpoints" / f"step-{step:09}.pt", weights_only=True)["model"] for step in (1, 2)
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert sum(line.get("train/skipped_steps", 0) for line in metrics(run)) == 1
    assert all(value.isfinite().all() for value in last_checkpoint(run)["model"].values())


def test_a_gpu_run_goes_on_on_the_cpu(run):
    on_gpus(run, {"callbacks": stops(5)}, gpus=1)
    launcher.resume(run, procs=1)
    assert attempts(run)[-1][1:] == (12, "completed")
