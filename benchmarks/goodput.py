"""One two-rank job under the same real kills and preemptions: with launcher, with torchrun, and with Lightning.

Each step sleeps, as the host does while a GPU works, and each update is noted in a diary. All three are judged from
their diaries and from the time that SLURM has them running.
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

import launcher

STEP_SECONDS = 0.1
STEPS, BATCH, RANKS = 800, 8, 2
CHECKPOINT_STEPS = 100  # for the other two. launcher has its defaults, under which no regular one is due
FAULTS = {
    70: "kill",
    160: "preemption",
    230: "kill",
    350: "kill",
    480: "preemption",
    540: "kill",
    660: "kill",
    750: "kill",
}


class Update(NamedTuple):
    time: float
    rank: int
    pid: int
    step: int


class Outcome(NamedTuple):
    steps_lost: int
    restarts: tuple[float, ...]
    new_steps: tuple[float, ...]
    share: float


def data():
    return TensorDataset(torch.randn(CHECKPOINT_STEPS * BATCH, 4))


def loss_of(model, batch, step):
    def note_update(*_):
        hook.remove()
        with open(os.environ["GOODPUT_DIARY"], "a") as diary:
            diary.write(f"{time.time()} {dist.get_rank()} {os.getpid()} {step}\n")

    hook = register_optimizer_step_post_hook(note_update)
    time.sleep(STEP_SECONDS)
    return model(batch[0]).square().mean()


class Ours(launcher.Job):
    def __init__(self, params):
        super().__init__(params)
        self.model = torch.nn.Linear(4, 1)

    def train_data(self):
        return data()

    def forward(self, batch):
        return launcher.Output({"size": loss_of(self.model, batch, self.progress.step)})


def with_torchrun(folder):
    store, rank, ranks = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and the last start's addresses in it would fail this one.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer, path, done = torch.optim.AdamW(model.parameters()), folder / "last.pt", 0
    if path.exists():
        weights, moments, done = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for first in range(done, STEPS, CHECKPOINT_STEPS):
        for step, batch in enumerate(DataLoader(data(), BATCH, shuffle=True), first):
            optimizer.zero_grad()
            loss_of(model, batch, step).backward()
            optimizer.step()
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), first + CHECKPOINT_STEPS), folder / "partial")
            (folder / "partial").replace(path)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort an orderly exit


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

    options = {"accelerator": "cpu", "devices": RANKS, "default_root_dir": folder, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=[ModelCheckpoint(folder, save_last=True)], **options)
    trainer.fit(Module(), DataLoader(data(), BATCH // RANKS, shuffle=True), ckpt_path="last")


def start(name, cluster, folder):
    if name == "launcher":
        (folder / "job.yaml").write_text(
            f"job: benchmarks.goodput:Ours\ntrain: {{batch_size: {BATCH}, steps: {STEPS}}}"
        )
        settings = {"slurm.srun.cpu-bind": "none", "train.workers": 0}
        run = launcher.submit(folder / "job.yaml", settings, nodes=1, procs=RANKS, run_dir=folder / "run")
        return launcher.status(run)["job_id"]
    module, python = f"-m benchmarks.goodput {name} {folder}", sys.executable
    script = {
        "torchrun": f"{python} -m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
        f"--local-addr=127.0.0.1 --nproc-per-node={RANKS} --max-restarts={len(FAULTS)} {module}",
        # Lightning has no restart of its own.
        "Lightning": f"until srun --kill-on-bad-exit --cpu-bind=none {python} {module}; do :; done",
    }[name]
    options = ["--parsable", "--requeue", "--time=60", f"--output={folder}/log", f"--ntasks-per-node={RANKS}"]
    return cluster("sbatch", *options, "--nodes=1", "--signal=USR1@90", f"--wrap={script}")


def updates_in(diary):
    lines = diary.read_text().splitlines()
    return [Update(float(stamp), *map(int, rest)) for stamp, *rest in map(str.split, lines)]


def measure(name, cluster, folder):
    os.environ["GOODPUT_DIARY"] = str(diary := folder / "diary")
    diary.touch()
    job, dice, waiting = start(name, cluster, folder), random.Random(0), dict(FAULTS)
    kills, allocated, last_look = [], 0.0, time.time()
    while (state := cluster.job(job, "JobState")) != "COMPLETED":
        assert state in ("PENDING", "RUNNING", "COMPLETING"), f"{name} is {state}"
        allocated, last_look = allocated + (time.time() - last_look) * (state != "PENDING"), time.time()
        time.sleep(0.3 + dice.uniform(0, STEP_SECONDS))
        latest = {update.rank: update for update in updates_in(diary)}
        if waiting and len(latest) == RANKS and latest[0].step >= min(waiting):
            if waiting.pop(min(waiting)) == "preemption":
                cluster.preempt()
            else:
                victim = latest[len(kills) % RANKS]
                os.kill(victim.pid, signal.SIGKILL)
                kills.append((time.time(), {update.pid for update in latest.values()}))
    updates = [update for update in updates_in(diary) if update.rank == 0]
    assert len({update.step for update in updates}) == STEPS and not waiting, name
    restarts, new_steps = zip(*(seconds_after(*kill, updates) for kill in kills), strict=True)
    return Outcome(len(updates) - STEPS, restarts, new_steps, STEPS * STEP_SECONDS / allocated)


def seconds_after(moment, pids, updates):
    """Until a new process has finished any step, and until one that none had finished before."""
    furthest = max(update.step for update in updates if update.pid in pids)
    later = [update for update in updates if update.time > moment and update.pid not in pids]
    return later[0].time - moment, next(update.time for update in later if update.step > furthest) - moment


def spread(seconds):
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def row(name, outcome, torchrun):
    ratio = f"{statistics.median(outcome.restarts) / statistics.median(torchrun.restarts):.2f}" if torchrun else ""
    return name, outcome.steps_lost, spread(outcome.restarts), ratio, spread(outcome.new_steps), f"{outcome.share:.0%}"


def main():
    # Not at the top, where the ranks would pay for them at each start.
    from benchmarks.measure import print_table
    from tests.support.cluster import Cluster

    with Cluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(cluster.environment, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
        names = sys.argv[1:] or ("launcher", "torchrun", "Lightning")
        outcomes = {name: measure(name, cluster, Path(tempfile.mkdtemp(dir=scratch))) for name in names}
    rows = [row(name, outcome, outcomes.get("torchrun")) for name, outcome in outcomes.items()]
    kinds = list(FAULTS.values())
    title = (
        f"Goodput: {STEPS} steps, {kinds.count('kill')} kills, {kinds.count('preemption')} preemptions without grace"
    )
    columns = (
        "trainer",
        "steps lost",
        "seconds from a kill to a step",
        "of torchrun's",
        "to a new step",
        "share on kept steps",
    )
    print_table(title, columns, rows)


if __name__ == "__main__":
    if os.environ.get("GOODPUT_DIARY"):
        {"torchrun": with_torchrun, "Lightning": with_lightning}[sys.argv[1]](Path(sys.argv[2]))
    else:
        main()
