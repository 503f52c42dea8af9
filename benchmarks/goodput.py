"""The same job under the same real preemptions: with launcher, with stock submitit saving each epoch, with Lightning.

Each step sleeps, as the host does while a GPU works, and notes its number in a diary. All three are judged from
their diaries and from SLURM's own record of their allocations.
"""

import os
import sys
import tempfile
import time
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import submitit
import torch
from torch.utils.data import DataLoader, TensorDataset

import launcher
from benchmarks.measure import print_table
from tests.support.cluster import Cluster
from tests.support.waiting import wait_until

STEP_SECONDS = 0.1
EPOCH_STEPS = 300
EPOCHS = 3
PREEMPT_AFTER_SECONDS = (25, 45, 20)  # of each allocation


def data():
    return TensorDataset(torch.randn(EPOCH_STEPS * 8, 4))


def loss_of(model, batch, step):
    time.sleep(STEP_SECONDS)
    with open(os.environ["GOODPUT_DIARY"], "a") as diary:
        print(step, file=diary)
    return model(batch[0]).square().mean()


class Ours(launcher.Job):
    def __init__(self, params):
        super().__init__(params)
        self.model = torch.nn.Linear(4, 1)

    def train_data(self):
        return data()

    def forward(self, batch):
        return launcher.Output({"size": loss_of(self.model, batch, self.progress.step)})


class Stock(submitit.helpers.Checkpointable):
    def __call__(self, folder):
        model = torch.nn.Linear(4, 1)
        optimizer, path, done = torch.optim.AdamW(model.parameters()), folder / "last.pt", 0
        if path.exists():
            weights, moments, done = torch.load(path, weights_only=True)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for epoch in range(done, EPOCHS):
            for step, batch in enumerate(DataLoader(data(), 8, shuffle=True), epoch * EPOCH_STEPS):
                optimizer.zero_grad()
                loss_of(model, batch, step).backward()
                optimizer.step()
            torch.save((model.state_dict(), optimizer.state_dict(), epoch + 1), path)


def with_lightning(folder):
    """As its SLURM guide has it: auto-requeue on USR1, a checkpoint each epoch, and a resume from the last one."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return loss_of(self.model, batch, self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accelerator": "cpu", "default_root_dir": folder, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[ModelCheckpoint(folder, save_last=True)], **options)
    trainer.fit(Module(), DataLoader(data(), 8, shuffle=True), ckpt_path="last")


def start(name, cluster, folder):
    if name == "launcher":
        (folder / "job.yaml").write_text(f"job: benchmarks.goodput:Ours\ntrain: {{batch_size: 8, epochs: {EPOCHS}}}")
        return launcher.status(launcher.submit(folder / "job.yaml", run_dir=folder / "run"))["job_id"]
    if name == "stock submitit":
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(time=60)
        return executor.submit(Stock(), folder).job_id
    options = (
        "--parsable",
        "--requeue",
        "--signal=USR1@90",
        "--time=60",
        f"--output={folder}/log",
        "--ntasks-per-node=1",
    )
    return cluster("sbatch", *options, f"--wrap=srun {sys.executable} -m benchmarks.goodput {folder}")


def measure(name, cluster, folder):
    os.environ["GOODPUT_DIARY"] = str(diary := folder / "diary")
    job, allocated = start(name, cluster, folder), 0.0
    for seconds in (*PREEMPT_AFTER_SECONDS, None):
        wait_until(lambda: cluster.job(job, "JobState") == "RUNNING", "a start", pause=0.2)
        started = datetime.fromisoformat(cluster.job(job, "StartTime")).timestamp()
        if seconds:
            time.sleep(max(0, started + seconds - time.time()))
            cluster.preempt()
        wait_until(lambda: cluster.job(job, "JobState") not in ("RUNNING", "COMPLETING"), "an end", 600, 0.2)
        allocated += time.time() - started
    steps = diary.read_text().split()
    assert cluster.job(job, "JobState") == "COMPLETED" and len(set(steps)) == EPOCHS * EPOCH_STEPS, name
    return name, len(steps) - len(set(steps)), f"{allocated:.0f}", f"{len(set(steps)) * STEP_SECONDS / allocated:.0%}"


def main():
    names = ["launcher", "stock submitit", *(["Lightning"] if find_spec("lightning") else [])]
    with Cluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(cluster.environment, OMP_NUM_THREADS="1")
        rows = [measure(name, cluster, Path(tempfile.mkdtemp(dir=scratch))) for name in names]
    title = f"Goodput: {EPOCHS * EPOCH_STEPS} steps, {len(PREEMPT_AFTER_SECONDS)} preemptions without grace"
    print_table(title, ("trainer", "steps lost", "seconds allocated", "share on kept steps"), rows)


if __name__ == "__main__":
    with_lightning(sys.argv[1]) if len(sys.argv) > 1 else main()
