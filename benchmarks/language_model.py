"""The language model's tokens per second under launcher, in a bare loop, and under the Hugging Face Trainer.

The three take turns on one thread, with the same model, stream, optimizer and clipping. Steps are timed in CPU seconds.
"""

import contextlib
import io
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import launcher
from jobs.language_model import LanguageModel
from jobs.language_model.model import initialise

ROUNDS, STEPS, WARM_UP, BATCH = 7, 25, 5, 32


class Timed(LanguageModel):
    """Notes when each training step's forward pass starts."""

    def __init__(self, params):
        super().__init__(params)
        self.starts = []

    def val_data(self):
        return {}

    def forward(self, batch):
        self.starts.append(time.process_time())
        if len(self.starts) == STEPS:
            seconds = (self.starts[-1] - self.starts[WARM_UP]) / (STEPS - 1 - WARM_UP)
            Path("tokens_per_second").write_text(str(batch[0].numel() / seconds))
        return super().forward(batch)


def new_job():
    job = Timed(Timed.Params()).apply(initialise)
    return job, torch.optim.AdamW(job.parameters(), 4e-3, fused=True)


def bare(folder):
    job, optimizer = new_job()
    for batch in islice(DataLoader(job.train_data(), BATCH), STEPS):
        optimizer.zero_grad()
        job(batch).losses["next_token"].backward()
        torch.nn.utils.clip_grad_norm_(job.parameters(), 1.0)
        optimizer.step()


def with_launcher(folder):
    settings = {"job": f"{__file__}:Timed", "train.steps": STEPS}
    launcher.Trainer(launcher.create("language_model/demo", settings, run_dir=folder / "run"))()


def with_hugging_face(folder):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(inputs["batch"]).losses["next_token"]

    job, optimizer = new_job()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        save_strategy="no",
        remove_unused_columns=False,
        report_to=[],
        disable_tqdm=True,
    )
    collate = lambda samples: {"batch": job.collate(samples)}  # noqa: E731
    Trainer(job, arguments, collate, job.train_data(), optimizers=(optimizer, None)).train()


def main():
    torch.set_num_threads(1)
    speeds = {way: [] for way in (bare, with_launcher, with_hugging_face)}
    for _ in range(ROUNDS):
        for way, measured in speeds.items():
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.chdir(folder),
            ):
                way(Path(folder))
                measured.append(float(Path(folder, "tokens_per_second").read_text()))
    for way, measured in speeds.items():
        ratios = sorted(speed / reference for speed, reference in zip(measured, speeds[bare], strict=True))
        print(
            f"{way.__name__:18} {statistics.median(measured):6.0f} tokens/s, "
            f"{statistics.median(ratios):.2f} of bare ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
