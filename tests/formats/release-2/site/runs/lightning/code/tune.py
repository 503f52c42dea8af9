import os
import signal
import sys

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from launcher.integrations.transformers import LauncherCallback


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.3), nn.Linear(5, 1))

    def forward(self, x, labels):
        if str(trainer.state.global_step + 1) == os.environ.get("STOP_AFTER"):
            signal.raise_signal(signal.SIGTERM)
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


if __name__ == "__main__":
    torch.manual_seed(0)
    data = [{"x": row[:3], "labels": row[3]} for row in torch.randn(16, 4)]
    settings = {"per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_steps": 2, "save_strategy": "no"}
    arguments = TrainingArguments(sys.argv[1], use_cpu=True, disable_tqdm=True, report_to="none", **settings)
    trainer = Trainer(Model(), arguments, train_dataset=data)
    trainer.add_callback(LauncherCallback(trainer))
    trainer.train()
