"""What a resumed Lightning fit has seen, beside an undisturbed one."""

import argparse
import os
import signal

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import launcher
from launcher.integrations.lightning import LauncherCallback
from tests.contract.commands import checkpoint_steps, results
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.runs import attempts, metrics
from tests.support.steering import change

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
QUIET |= {"enable_progress_bar": False, "enable_model_summary": False}


class Numbers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([float(index)])


class Module(L.LightningModule):
    """Keeps a diary of its batches and hooks in its checkpoints."""

    def __init__(self, settings, stop_at):
        super().__init__()
        self.save_hyperparameters("settings")
        self.network = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.stop_at, self.diary = stop_at, {"batches": [], "hooks": []}

    def training_step(self, batch, batch_idx):
        self.diary["batches"].append(batch.flatten().int().tolist())
        if len(self.diary["batches"]) == self.stop_at and self.global_rank == self.trainer.world_size - 1:
            term()
        self.log("train/loss", loss := (self.network(batch) - 1).square().mean())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", 1.0)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.diary["hooks"].append(f"validation at {self.global_step}")

    def on_train_epoch_end(self):
        self.diary["hooks"].append(f"epoch {self.current_epoch} ended at {self.global_step}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["diary"] = self.diary

    def on_load_checkpoint(self, checkpoint):
        self.diary = checkpoint["diary"]


def fit(kind=DataLoader, stop_at=None, shuffle=False, batch_size=2, callbacks=(), **options):
    torch.manual_seed(0)
    module = Module(argparse.Namespace(unsafe=object), stop_at)
    options = {"max_epochs": 3, "devices": int(os.environ.get("WORLD_SIZE", 1))} | QUIET | options
    trainer = L.Trainer(callbacks=[LauncherCallback(), *callbacks], **options)
    loader = kind(Numbers(), batch_size, shuffle=shuffle, generator=torch.Generator().manual_seed(1))
    trainer.fit(module, loader, DataLoader(Numbers(), 8, generator=torch.Generator()))
    weights = torch.cat([parameter.flatten() for parameter in module.parameters()]).tolist()
    return module.diary | {"weights": weights, "lr": trainer.optimizers[0].param_groups[0]["lr"]}


def resumed(run, stops, *arguments, **options):
    for stop in stops:
        assert attempt(run, fit, *arguments, stop_at=stop, **options) == STOPPED
    return attempt(run, fit, *arguments, **options)


def sharded(data, batch_size, shuffle, generator):
    """As Lightning makes it under DDP."""
    return StatefulDataLoader(data, batch_size, sampler=DistributedSampler(data, 1, 0), generator=generator)


def wrapped(data, batch_size, shuffle, generator):
    """As Lightning makes it under DDP of any other sampler."""
    return StatefulDataLoader(data, batch_size, sampler=DistributedSamplerWrapper(RandomSampler(data), 1, 0))


@pytest.mark.parametrize("kind", [StatefulDataLoader, sharded, wrapped])
def test_a_shuffled_stateful_loader_keeps_its_order(run, kind):
    assert resumed(run, [2, 4, 7], kind, shuffle=True) == fit(kind, shuffle=True)


def test_a_plain_loader_goes_on_inside_an_epoch(run):
    result, epoch = resumed(run, [7]), [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert result["batches"] == epoch * 3
    assert result["hooks"] == fit()["hooks"] and attempts(run) == [(0, 7, "signal"), (7, 12, "completed")]
    assert not any(each["notes"] for each in launcher.status(run)["attempts"])
    assert [line["step"] for line in metrics(run) if {"train/loss", "val/loss"} <= line.keys()] == [4, 8, 12]
    assert launcher.status(run)["total_steps"] == 12


def test_a_plain_loader_stopped_between_epochs_gives_the_same_bits(run):
    assert resumed(new_run(run, checkpoint={"every_epochs": 2}), [4], shuffle=True) == fit(shuffle=True)
    assert checkpoint_steps(run) == [4, 8, 12]


def test_a_save_waits_for_the_accumulated_update(run):
    options = {"accumulate_grad_batches": 2}
    assert resumed(run, [1], StatefulDataLoader, **options) == fit(StatefulDataLoader, **options)
    assert attempts(run) == [(0, 1, "signal"), (1, 6, "completed")]


def test_a_fit_that_has_stopped_early_stays_stopped(run):
    for _ in range(2):
        assert len(attempt(run, fit, callbacks=[EarlyStopping("val/loss", patience=1)])["batches"]) == 8


def test_ours_is_later_than_the_checkpoint_that_the_script_starts_from(tmp_path, run):
    def warm_start(stop_at=None):
        trainer = L.Trainer(max_epochs=3, callbacks=[LauncherCallback()], **QUIET)
        loaders = DataLoader(Numbers(), 2), DataLoader(Numbers(), 8)
        trainer.fit(Module(None, stop_at), *loaders, ckpt_path=tmp_path / "first.ckpt")

    first = L.Trainer(max_epochs=1, **QUIET)
    first.fit(Module(None, None), DataLoader(Numbers(), 2), DataLoader(Numbers(), 8))
    first.save_checkpoint(tmp_path / "first.ckpt")
    assert (attempt(run, warm_start, 6), attempt(run, warm_start)) == (STOPPED, None)
    assert attempts(run) == [(4, 6, "signal"), (6, 12, "completed")]


def test_the_tuner_and_a_test_around_the_fit(monkeypatch, tmp_path, run):
    class Tuned(Module):
        lr = 0.1

        def test_step(self, batch):
            self.log("test/score", 2.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    def script(epochs, callbacks=()):
        trainer = L.Trainer(
            max_epochs=epochs, callbacks=[LauncherCallback(), *callbacks], default_root_dir=tmp_path, **QUIET
        )
        module, loader = Tuned(None, None), DataLoader(Numbers())
        if not callbacks:
            Tuner(trainer).lr_find(module, loader, num_training=3, update_attr=False)
        trainer.fit(module, loader)
        trainer.test(module, loader)

    attempt(run, script, 1), attempt(run, script, 2)
    assert attempts(run) == [(0, 8, "completed"), (8, 16, "completed")] and results(run)["test/score"] == 2
    monkeypatch.setattr("sys.argv", ["train.py", "--find-rate-in-fit"])
    attempt(run, script, 3, [LearningRateFinder(num_training_steps=3, update_attr=False)])
    assert attempts(run)[-1] == (16, 24, "completed")


def test_lightnings_own_handlers_stay_out(run, monkeypatch):
    class Look(L.Callback):
        def on_train_batch_start(self, *arguments):
            assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL  # Lightning's would call `scontrol requeue`

    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert attempt(run, fit, stop_at=1, callbacks=[Look()], plugins=[SLURMEnvironment()]) == STOPPED
    assert checkpoint_steps(run) == [1]


def test_it_is_a_callback_under_lightnings_other_name_too(run):
    import pytorch_lightning as pl

    class Small(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    attempt(run, pl.Trainer(max_epochs=1, callbacks=[LauncherCallback()], **QUIET).fit, Small(), DataLoader(Numbers()))
    assert attempts(run) == [(0, 8, "completed")]


def test_resume_changes_the_rate_once(run):
    assert attempt(run, fit, stop_at=2) == STOPPED
    change(run, "optimizers.default.lr=0.5")
    assert resumed(run, [10])["lr"] == pytest.approx(0.5 * fit()["lr"] / 0.05)  # the plateau's reductions stay


COUNTS = {"epochs": 0}


def hidden(folder, stop_at=None, loses=None):
    """It keeps state in all the places where no checkpoint of Lightning's looks."""
    COUNTS["epochs"], calls = 0, 0

    class Mined(Numbers):
        def __init__(self):
            self.order, self.transform = list(range(8)), abs

        def __getitem__(self, index):
            return super().__getitem__(self.transform(self.order[index]))

    class Hiding(Module):
        scale, extra = 1.0, None

        def training_step(self, batch, batch_idx):
            nonlocal calls
            calls, Hiding.scale, self.noise = calls + 1, Hiding.scale * 0.9, torch.distributions.Normal(0, 1)
            loss = super().training_step(batch, batch_idx) + self.noise.sample()
            return (self.extra(loss) if self.extra else loss) * (calls + COUNTS["epochs"] + Hiding.scale)

        def on_train_epoch_start(self):
            torch.save(self.state_dict(), folder / f"{self.current_epoch}.pt")
            with (folder / "epochs.txt").open("a") as file:
                print(self.current_epoch, file=file)

        def on_train_epoch_end(self):
            COUNTS["epochs"] += 1
            data.order.append(data.order.pop(0))
            if loses == "transform":
                data.transform = lambda number: -number
            elif loses == "extra":
                self.extra = torch.sqrt
            elif loses == "network.1":
                self.network[1] = nn.Dropout(0.1)

    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    module, data = Hiding(None, stop_at), Mined()
    trainer = L.Trainer(max_epochs=3, callbacks=[LauncherCallback()], **QUIET)
    trainer.fit(module, DataLoader(data, 2), DataLoader(Numbers(), 8))
    starts = [torch.load(folder / f"{epoch}.pt")["network.2.weight"].tolist() for epoch in range(3)]
    return module.diary["batches"], module.network[2].weight.tolist(), starts, (folder / "epochs.txt").read_text()


def test_globals_closures_classes_data_and_files_come_out_as_without_a_stop(run, tmp_path):
    for stop in (2, 6, 8):
        assert attempt(run, hidden, tmp_path / "own", stop) == STOPPED
    assert attempt(run, hidden, tmp_path / "own") == hidden(tmp_path / "plain")
    assert any(name.endswith("COUNTS") for name in launcher.status(run)["kept"])


@pytest.mark.parametrize("name", ["transform", "extra", "network.1"])
def test_an_object_that_a_resume_cannot_make_again_is_refused_by_name_when_it_is_used(run, tmp_path, name):
    assert attempt(run, hidden, tmp_path / "own", 6, name) == STOPPED
    with pytest.raises(launcher.UserError, match=f"{name} was assigned"):
        attempt(run, hidden, tmp_path / "own", None, name)
    assert checkpoint_steps(run) == [6]
