"""A Lightning script made of parts that real ones have. Each part is a word."""

import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from launcher.integrations.lightning import LauncherCallback
from tests.support.attempts import term

LOADERS = ["shuffled", "workers", "persistent", "stateful", "stream", "stateful-stream", "reloaded", "two", "mined"]
OTHERS = ["accumulate", "often", "limited", "max-steps", "plateau", "finetune", "schedules", "ema", "best", "early"]


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


class Noisy(Dataset):
    def __init__(self, length=8, level=0):
        self.length, self.level, self.generator = length * ranks(), level, np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index + self.level + torch.rand(()).item() + random.random() + self.generator.random()])


class Stream(IterableDataset):
    def __iter__(self):
        assert not get_worker_info()
        return (torch.tensor([index + int(os.environ.get("RANK", 0)) / 2]) for index in range(8))


class Meter:
    def __init__(self):
        self.mean = 0.0


class Module(L.LightningModule):
    def __init__(self, parts, at_batch):
        super().__init__()
        self.parts, self.at_batch = parts, at_batch
        self.backbone = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.head, self.pretrained = nn.Linear(4, 1), nn.Dropout(0.5).eval()
        self.register_buffer("recent", torch.zeros(()), persistent=False)
        self.error, self.criterion, self.meter = torchmetrics.MeanMetric(), torch.square, Meter()
        self.temperature, self.diary, self.noise = 1.0, [], torch.Generator().manual_seed(3)
        self.is_set_up, self.helper = False, None
        self.data = Noisy()
        self.sampler = WeightedRandomSampler(torch.ones(8), 8 * ranks())
        self.automatic_optimization = "manual" not in parts

    def train_dataloader(self):
        parts = self.parts
        if {"stream", "stateful-stream"} & parts:
            return (DataLoader if "stream" in parts else StatefulDataLoader)(Stream(), 2)
        if "reloaded" in parts:
            return DataLoader(Noisy(level=self.current_epoch + random.random()), 2, shuffle=True)
        if "two" in parts:
            return [DataLoader(self.data, 2, shuffle=True), DataLoader(Noisy(6), 2, shuffle=True)]
        if "mined" in parts:
            return DataLoader(self.data, 2, sampler=self.sampler)
        workers = {"num_workers": 2, "persistent_workers": "persistent" in parts}
        kind = StatefulDataLoader if "stateful" in parts else DataLoader
        return kind(self.data, batch_size=2, shuffle=True, **workers if {"workers", "persistent"} & parts else {})

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True} if "persistent" in self.parts else {}
        return DataLoader(Noisy(4, self.current_epoch), 2, **workers)

    def loss(self, batch):
        batch = sum(batch) if isinstance(batch, list) else batch
        return self.criterion(self.head(self.pretrained(self.backbone(batch))) - self.temperature).mean()

    def training_step(self, batch, index):
        if not self.is_set_up:
            self.is_set_up, self.helper = True, lambda loss: loss * (1 + self.meter.mean / 100 + self.recent / 100)
        loss = self.helper(self.loss(batch)) * (1 + torch.rand((), generator=self.noise))
        self.meter.mean, self.recent = (self.meter.mean + loss.item()) / 2, loss.detach()
        self.error(loss.detach())
        self.log("error", self.error, on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=2, sync_dist=True)
        self.at_batch(self.trainer)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers()[: 1 + (index % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()
        return None

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + 10 * self.current_epoch, batch_size=2, sync_dist=True)

    def on_train_epoch_start(self):
        self.diary.append(f"epoch {self.current_epoch} starts at {self.global_step}, {random.random()}")
        if "mined" in self.parts:
            self.sampler.weights = self.head.weight.detach().flatten().repeat(2).softmax(0)
        if "schedules" in self.parts:
            self.temperature *= 0.9
            self.data.level += 1
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8
            if self.current_epoch == 1:
                self.criterion, self.backbone[2].p = torch.abs, 0.4

    def on_train_epoch_end(self):
        metrics = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        self.diary.append(f"epoch {self.current_epoch} ends at {self.global_step}, {sorted(metrics.items())}")
        if "schedules" in self.parts and self.current_epoch == 1:
            self.backbone[1].eval()

    def on_train_end(self):
        self.diary.append("the end")

    def configure_optimizers(self):
        if "manual" in self.parts:
            return [torch.optim.Adam(each.parameters(), 0.05) for each in (self.head, self.backbone)]
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.05)
        if "plateau" not in self.parts:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


class Finetuning(builtin.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


def fit(words, folder, stop=None, crash_at=None):
    """The last rank gets a signal once `stop` steps are done."""

    def at_batch(trainer):
        if trainer.global_step == crash_at:
            raise MemoryError
        if stop is not None and trainer.global_step >= stop and trainer.global_rank == trainer.world_size - 1:
            term()

    parts = set(words.split())
    L.seed_everything(0, verbose=False)
    module = Module(parts, at_batch)
    L.seed_everything(int(os.environ.get("RANK", 0)), verbose=False)
    callbacks = {
        "finetune": Finetuning(),
        "ema": builtin.EMAWeightAveraging(decay=0.5),
        "swa": builtin.StochasticWeightAveraging(0.01, swa_epoch_start=2),
        "best": builtin.ModelCheckpoint(monitor="val_loss", save_last=True, save_top_k=2),
        "early": builtin.EarlyStopping("val_loss", patience=2),
        "growing": builtin.GradientAccumulationScheduler({1: 2}),
    }
    options = {
        "accumulate": {"accumulate_grad_batches": 2},
        "often": {"val_check_interval": 2},
        "limited": {"limit_train_batches": 3},
        "max-steps": {"max_steps": 6},
        "reloaded": {"reload_dataloaders_every_n_epochs": 2},
    }
    trainer = L.Trainer(
        max_epochs=4,
        accelerator="cpu",
        devices=ranks(),
        callbacks=[LauncherCallback(), *(each for name, each in callbacks.items() if name in parts)],
        logger="best" in parts and CSVLogger(folder),
        enable_checkpointing="best" in parts,
        enable_progress_bar="best" in parts,
        enable_model_summary=False,
        **{name: value for part in parts & options.keys() for name, value in options[part].items()},
    )
    trainer.fit(module)
    result = {name: each.tolist() for name, each in module.state_dict().items()} | {"diary": module.diary}
    if "best" in parts:
        best = Path(callbacks["best"].best_model_path)
        result |= {"best": best.name, "files": sorted(each.name for each in best.parent.iterdir())}
        result["best weights"] = torch.load(best, weights_only=True)["state_dict"]["head.weight"].tolist()
    return result
