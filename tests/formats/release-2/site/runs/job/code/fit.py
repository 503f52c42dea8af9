import os
import signal
import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from launcher.integrations.lightning import LauncherCallback


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 1))

    def training_step(self, batch):
        self.log("loss", loss := (self.layers(batch[:, :3]) - batch[:, 3:]).square().mean())
        if str(self.global_step + 1) == os.environ.get("STOP_AFTER"):
            signal.raise_signal(signal.SIGTERM)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


if __name__ == "__main__":
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    data, module = torch.randn(16 * ranks, 4), Module()
    torch.manual_seed(rank)
    if sys.argv[1] == "stateful":
        loader = StatefulDataLoader(data, 4, sampler=DistributedSampler(data, ranks, rank))
    else:
        loader = DataLoader(data, 4, shuffle=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=3, accelerator="cpu", devices=ranks, callbacks=[LauncherCallback()], **quiet).fit(module, loader)
