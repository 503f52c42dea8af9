"""A Lightning script. `plain` leaves launcher out."""

import os
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader
from witness import BATCH, EPOCHS, ON_GPUS, RANK, RANKS, Network, Points, finish, observe, reach, seed_all


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.total = Network(), 0.0

    def on_fit_start(self):
        if ON_GPUS and "plain" in sys.argv:
            torch.cuda.synchronize()  # Lightning has made DDP on another stream, and does not wait for it

    def loss(self, batch):
        return (self.network(batch["x"]) - batch["labels"]).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        self.total += loss.item()
        return loss

    def on_train_batch_end(self, *_):
        reach("update")
        finish(self.global_step)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)]


def main():
    callbacks = []
    if "plain" not in sys.argv:
        from launcher.integrations.lightning import LauncherCallback

        callbacks.append(LauncherCallback())
    seed_all(0)
    module = Module()
    seed_all(RANK)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    where = {"accelerator": os.environ["DEVICE"], "strategy": "ddp", "num_nodes": RANKS // devices, "devices": devices}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **where, **quiet)
    trainer.fit(module, DataLoader(Points(), BATCH, shuffle=True, num_workers=1), DataLoader(Points(12, noise=0), 3))
    observe(weights=module.state_dict(), moments=trainer.optimizers[0].state_dict()["state"], total=module.total)


if __name__ == "__main__":
    main()
