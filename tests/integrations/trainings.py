"""A script for the Hugging Face Trainer, made of parts that real ones have. Each part is a word."""

import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from launcher.integrations.transformers import LauncherCallback
from tests.support.attempts import term

LOADERS = ["shuffled", "workers", "persistent", "stream"]
OTHERS = ["accumulate", "eval-first", "schedules", "early", "lora", "often"]


class Noisy(Dataset):
    def __len__(self):
        return 8 * int(os.environ.get("WORLD_SIZE", 1))

    def __getitem__(self, index):
        return {"x": torch.tensor([index + torch.rand(()).item()]), "labels": 1.0}


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": torch.tensor([float(index)]), "labels": 1.0} for index in range(len(Noisy())))


def masked(rows):
    batch = default_collate(rows)
    return batch | {"x": batch["x"] * random.random()}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.dropout, self.last = (
            nn.Linear(1, 4),
            nn.BatchNorm1d(4),
            nn.Dropout(0.3),
            nn.Linear(4, 1),
        )
        self.criterion, self.target = torch.square, 1.0

    def forward(self, x, labels):
        output = self.last(self.dropout(self.norm(self.first(x)))).flatten()
        return {"loss": self.criterion(output - self.target * labels.float()).mean()}


class Schedules(TrainerCallback):
    def __init__(self, model):
        self.model, self.epochs = model, 0

    def on_epoch_begin(self, args, state, control, **others):
        self.epochs += 1
        self.model.target *= 0.5 + random.random()
        if self.epochs == 2:
            self.model.criterion = torch.abs
            self.model.last.bias.data += 1

    def on_step_end(self, args, state, control, **others):
        if state.global_step == 3:
            self.model.dropout.p = 0.1


def train(words, folder, stop=None):
    """The last rank gets a signal once `stop` steps are done."""

    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **others):
            if stop is not None and state.global_step >= stop and args.process_index == args.world_size - 1:
                term()

    parts = set(words.split())
    set_seed(0)
    model = Model()
    callbacks = [
        Stop(),
        *[Schedules(model)] * ("schedules" in parts),
        *[EarlyStoppingCallback(2, 1e9)] * ("early" in parts),
    ]
    if "lora" in parts:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=1, target_modules=["first"]))
        model.base_model.model.last.requires_grad_(True)
    options = {"num_train_epochs": 4, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 3}
    for part, more in {
        "workers": {"dataloader_num_workers": 2},
        "persistent": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        "stream": {"max_steps": 10},
        "accumulate": {"gradient_accumulation_steps": 3},
        "eval-first": {"eval_on_start": True},
        "early": {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_strategy": "epoch"},
        "often": {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3},
    }.items():
        options |= more if part in parts else {}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "remove_unused_columns": False}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, learning_rate=0.05, label_names=["labels"], **quiet, **options
    )
    data = {"train_dataset": Stream() if "stream" in parts else Noisy(), "eval_dataset": Noisy()}
    trainer = Trainer(model, arguments, masked, callbacks=callbacks, **data)
    trainer.add_callback(LauncherCallback(trainer))
    output = trainer.train()
    history = [
        {name: value for name, value in line.items() if not name.endswith(("_runtime", "_per_second"))}
        for line in trainer.state.log_history
    ]
    best = trainer.state.best_model_checkpoint
    result = {"history": history, "loss": output.training_loss, "best": best and Path(best).name}
    return result | {name: each.tolist() for name, each in model.state_dict().items()}
