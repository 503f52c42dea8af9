"""Lightning, with launcher's callback.

launcher run --nodes 2 -- python examples/lightning_trainer.py
python examples/lightning_trainer.py
"""

import argparse
import os
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from launcher.integrations.lightning import LauncherCallback

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--pause", type=float, default=0.0, help="seconds per step, to leave time for an interruption")
args = parser.parse_args()


class Regression(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        time.sleep(args.pause)
        loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", nn.functional.mse_loss(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def samples(count):
    points = torch.randn(count, 8)
    return TensorDataset(points, points[:, :3].sum(1, keepdim=True).sin())


L.seed_everything(0)
trainer = L.Trainer(
    max_epochs=args.epochs,
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    callbacks=[LauncherCallback()],
    default_root_dir=os.environ.get("LAUNCHER_RUN"),
    enable_progress_bar=False,
)
trainer.fit(Regression(lr=0.01), DataLoader(samples(512), 16, shuffle=True), DataLoader(samples(64), 16))
