"""The language model's tokens per second under launcher, in a bare loop, and under the Hugging Face Trainer.

They take turns of one step, on one thread, with the demo's model, stream, optimizer, schedule and clipping. All else is
at its defaults.
"""

import logging
import statistics
from importlib import import_module

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import launcher
from benchmarks.measure import print_table
from benchmarks.runs import make_run
from benchmarks.turns import ratio, take_turns, tick
from jobs.language_model import LanguageModel
from jobs.language_model.model import initialise

ROUNDS = 25
BATCH, STEPS, LR, DECAY = 32, 1000, 4e-3, 0.1


class Timed(LanguageModel):
    def val_data(self):
        return {}

    def forward(self, batch):
        tick()
        return super().forward(batch)


def new_job():
    return Timed(Timed.Params()).apply(initialise)


def bare(folder):
    job = new_job()
    optimizer = torch.optim.AdamW(job.parameters(), LR, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for batch in DataLoader(job.train_data(), BATCH):
        optimizer.zero_grad()
        job(batch).losses["next_token"].backward()
        torch.nn.utils.clip_grad_norm_(job.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def with_launcher(folder):
    settings = {
        "job": "benchmarks.language_model:Timed",
        "train": {"batch_size": BATCH, "steps": STEPS, "clip_grad_norm": 1.0, "device": "cpu"},
        "optimizers": {"default": {"lr": LR, "weight_decay": DECAY, "schedule": {"name": "cosine"}}},
    }
    logging.disable(logging.INFO)
    launcher.Trainer(make_run(folder / "run", **settings))()


def with_hugging_face(folder):
    class OfJobs(Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(inputs["batch"]).losses["next_token"]

    recipe = {"learning_rate": LR, "weight_decay": DECAY, "lr_scheduler_type": "cosine", "max_steps": STEPS}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        remove_unused_columns=False,
        disable_tqdm=True,
        **recipe,
    )
    job = new_job()
    OfJobs(job, arguments, lambda samples: {"batch": job.collate(samples)}, job.train_data()).train()


def main():
    import_module("launcher.job.loop")  # once, before the forks
    peer = "Hugging Face Trainer"
    turns = take_turns({"bare": bare, "launcher": with_launcher, peer: with_hugging_face}, 1, 1, ROUNDS)
    speeds = {name: [BATCH * Timed.Params().context / turn.cpu for turn in own] for name, own in turns.items()}
    rows = [
        (name, f"{statistics.median(own):.0f}", ratio(own, speeds["bare"]), ratio(own, speeds[peer]))
        for name, own in speeds.items()
    ]
    print_table(
        "Targets: 0.95 of bare, and over 1 of the peer", ("loop", "tokens a CPU second", "of bare", "of the peer"), rows
    )


if __name__ == "__main__":
    main()
