"""What launcher costs on one GPU, beside a bare loop: in a step, and in the pause for a checkpoint.

The model is the demo's transformer in bf16, at two sizes: one whose steps wait for the host, and GPT-2's smallest. All
loops have the same data, fused AdamW, clipping, and otherwise their default settings. They take turns, each in a
process of its own, and the GPU is idle between two turns.
"""

import logging
import os
import statistics
import sys
import tempfile
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import launcher
from benchmarks import measure
from benchmarks.recovery import checkpoint_pause
from benchmarks.runs import make_run
from benchmarks.turns import ratio, take_turns, tick
from jobs.language_model.model import Transformer, initialise

VOCABULARY, BATCH, FOR_EVER = 50_304, 16, 10**6
SIZES = {"small": (64, 128, 4, 4), "GPT-2": (1024, 768, 12, 12)}  # context, width, depth and heads
TURN_STEPS, ROUNDS, STARTS = 20, 10, 1  # a turn has one of launcher's logging periods


class Model(Transformer):
    def __init__(self, size):
        super().__init__(VOCABULARY, *SIZES[size])
        self.apply(initialise)

    def forward(self, batch):
        tick()
        tokens = batch[0].cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            logits = super().forward(tokens[:, :-1])
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def windows(size):
    return TensorDataset(torch.randint(VOCABULARY, (10_000, SIZES[size][0] + 1)))


def loader_of(size):
    return DataLoader(windows(size), BATCH, shuffle=True, pin_memory=True)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, fused=True)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := model(batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def bare(size, folder):
    optimizer, loader = adamw(model := Model(size).cuda()), loader_of(size)
    while True:
        for batch in loader:
            update(model, optimizer, batch)


def with_session(size, folder):
    optimizer, loader = adamw(model := Model(size).cuda()), loader_of(size)
    os.environ["LAUNCHER_RUN"] = str(folder / "run")
    session = launcher.Session(model=model, optimizer=optimizer)
    for _ in session.epochs():
        for batch in session.batches(loader):
            session.log(loss=update(model, optimizer, batch))


class ModelJob(launcher.Job):
    class Params(launcher.Job.Params):
        size: str

    def __init__(self, params):
        super().__init__(params)
        self.model = Model(params.size)

    def train_data(self):
        return windows(self.params.size)

    def forward(self, batch):
        return launcher.Output({"next_token": self.model(batch)})


def with_job(size, folder):
    train = {"batch_size": BATCH, "steps": FOR_EVER, "device": "cuda", "clip_grad_norm": 1.0}
    launcher.Trainer(make_run(folder / "run", job="benchmarks.gpu:ModelJob", params={"size": size}, train=train))()


def with_lightning(size, folder, has_callback):
    import lightning

    from launcher.integrations.lightning import LauncherCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(size)

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch))
            return loss

        def configure_optimizers(self):
            return adamw(self)

    os.environ["LAUNCHER_RUN"] = str(folder / "run")
    options = {"devices": 1, "default_root_dir": folder, "enable_progress_bar": False, "gradient_clip_val": 1.0}
    trainer = lightning.Trainer(max_steps=FOR_EVER, callbacks=[LauncherCallback()] if has_callback else [], **options)
    trainer.fit(Module(), loader_of(size))


LOOPS = {
    "bare": bare,
    "bare, again": bare,  # shows what the method can resolve
    "Session": with_session,
    "Job": with_job,
    "Lightning": partial(with_lightning, has_callback=False),
    "Lightning with the callback": partial(with_lightning, has_callback=True),
}


def main(sizes):
    for name in ("launcher.integrations.lightning", "launcher.job.loop", "launcher.session", "torch._dynamo"):
        import_module(name)  # once, before the forks
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = []
    for size in sizes:
        turns = take_turns({name: partial(loop, size) for name, loop in LOOPS.items()}, 1, TURN_STEPS, ROUNDS, STARTS)
        wall = {name: [turn.wall for turn in own] for name, own in turns.items()}
        for name, own in wall.items():
            rows.append((size, name, f"{1e3 * statistics.median(own):.2f}", ratio(own, wall["bare"])))
    measure.print_table(f"A step on {torch.cuda.get_device_name()}", ("model", "loop", "ms", "of bare"), rows)
    with tempfile.TemporaryDirectory() as folder:
        (first, *pauses), (_, *writes) = checkpoint_pause(Path(folder), width=1000, device="cuda")
    row = f"{first:.3f}", f"{statistics.median(pauses):.3f}", measure.ratio(pauses, writes, digits=3)
    measure.print_table("The pause for 1.8 GB", ("first, seconds", "later", "of a synced torch.save"), [row])


if __name__ == "__main__":
    main(sys.argv[1:] or SIZES)
