"""A Lightning script. `plain` leaves launcher out."""

import os
import sys

import lightning as L
import torch
from common import BATCH, EPOCHS, RATE, STEPS_PER_EPOCH, Network, handicap, observe, on_gpus, points, rank, ranks, reach
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def on_fit_start(self):
        if on_gpus() and "plain" in sys.argv:
            torch.cuda.synchronize()  # Lightning has made DDP on another stream, and does not wait for it

    def loss(self, batch):
        return (self.network(batch["x"]) - batch["labels"]).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        reach("forward", self.global_step + 1)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + handicap(self.global_step), sync_dist=True)

    def on_validation_end(self):
        observe(f"step-{self.global_step}", weights=self.state_dict())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), RATE)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def main():
    callbacks = []
    if "plain" not in sys.argv:
        from launcher.integrations.lightning import LauncherCallback

        callbacks.append(LauncherCallback())
    torch.manual_seed(0)
    module, data = Module(), points(STEPS_PER_EPOCH * BATCH * ranks())
    torch.manual_seed(rank())
    loader = (DataLoader if "stateless" in sys.argv else StatefulDataLoader)(
        data, BATCH, sampler=DistributedSampler(data, ranks(), rank())
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    accelerator = "cuda" if on_gpus() else "cpu"
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    where = {"accelerator": accelerator, "devices": devices, "num_nodes": ranks() // devices}
    trainer = L.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **where, **quiet)
    trainer.fit(module, loader, DataLoader(points(12, seed=1), 4))
    observe("final", weights=module.state_dict(), moments=trainer.optimizers[0].state_dict()["state"])


if __name__ == "__main__":
    main()
