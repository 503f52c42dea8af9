"""A hand-written loop. Its arguments name the habits that it has, and `plain` leaves launcher out."""

import os
import random
import sys
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from common import BATCH, EPOCHS, RATE, STEPS_PER_EPOCH, Network, handicap, observe, on_gpus, points, rank, ranks, reach
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

HABITS = set(sys.argv[1:])


class NoSession:
    step = 0
    epochs = range

    def __init__(self, **objects):
        pass

    def batches(self, loader):
        for batch in loader:
            yield batch
            self.step += 1

    def steps(self, total):
        return self.batches(range(total))

    def log(self, **values):
        pass


class Augmented(Dataset):
    def __init__(self):
        self.points = points(STEPS_PER_EPOCH * BATCH * ranks())

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point["x"] + 0.1 * (torch.rand(8) + random.random() + np.random.rand()), point["labels"]


class Momentum(torch.optim.Optimizer):
    """Updates one parameter after another through `.data`, so a fault can come between two."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
                parameter.data -= group["lr"] * velocity.mul_(0.5).add_(parameter.grad)
                self.between()


def wrap(network):
    if "fsdp" in HABITS:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(os.environ["DEVICE"], (ranks(),))
        fully_shard(network.first, mesh=mesh)
        return fully_shard(network, mesh=mesh)
    if ranks() == 1:
        return network
    return DistributedDataParallel(network, gradient_as_bucket_view="views" in HABITS)


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus() else torch.device("cpu")
    if on_gpus():
        torch.cuda.set_device(device)
    if ranks() > 1:
        dist.init_process_group("nccl" if on_gpus() else "gloo")
    torch.manual_seed(0)
    network = Network(2**15 if "wide" in HABITS else 16).to(device)
    ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=False)
    model = wrap(network)
    if "two-optimizers" in HABITS:
        optimizer = torch.optim.AdamW([*network.first.parameters(), *network.middle.parameters()], RATE)
        optimizers = {"optimizer": optimizer, "head": torch.optim.SGD(network.last.parameters(), RATE, momentum=0.9)}
    elif "own-optimizer" in HABITS:
        optimizers = {"optimizer": (optimizer := Momentum(model.parameters(), RATE))}
        optimizer.between = lambda: reach("update", session.step + 1)
    else:
        optimizers = {"optimizer": (optimizer := torch.optim.AdamW(model.parameters(), RATE))}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device.type, growth_interval=3, enabled="scaler" in HABITS)
    sums = {"loss": 0.0, "batches": 0, "on_device": torch.zeros((), device=device), "history": []}
    torch.manual_seed(rank()), np.random.seed(rank()), random.seed(rank())

    data = Augmented()
    sampler = DistributedSampler(data, ranks(), rank())
    [start] = HABITS & {"fork", "spawn", "forkserver"} or [None]
    kind = DataLoader
    if "stateful" in HABITS:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    loader = kind(data, BATCH, sampler=sampler, num_workers=int(bool(start)), multiprocessing_context=start)
    held_out = torch.utils.data.default_collate(points(8, seed=1))

    objects = {"model": model, **optimizers, "scheduler": scheduler, "scaler": scaler, "sums": sums}
    objects |= {"ema": ema} if "ema" in HABITS else {}
    if "plain" in HABITS:
        session = NoSession(**objects)
    else:
        import launcher

        session = launcher.Session(**objects)

    def train(x, y):
        step = session.step + 1
        reach("start", step)
        if "counts-first" in HABITS:
            sums["batches"] += 1
        if "zero-first" in HABITS:
            model.zero_grad(set_to_none=False)
        updates = "accumulate" not in HABITS or step % 3 == 0
        with nullcontext() if updates or "no-sync" not in HABITS else model.no_sync():
            loss = (model(x.to(device)) - y.to(device)).square().mean()
            sums["loss"] += loss.item()
            session.log(loss=loss)
            reach("forward", step)
            scaler.scale(loss * (1e38 if "overflows" in HABITS and step == 2 else 1)).backward()
        reach("backward", step)
        if updates:
            if "clip" in HABITS:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for each in optimizers.values():
                if each is optimizer or "slow-head" not in HABITS or step % 3 == 0:
                    scaler.step(each)
                    reach("updated", step)
                    if "zero-first" not in HABITS:
                        each.zero_grad()
            scaler.update()
            scheduler.step()
            if "ema" in HABITS:
                ema.update_parameters(network)
        sums["on_device"] += loss.detach()
        sums["history"].append(loss.item())
        reach("end", step)

    def validate():
        model.eval()
        with torch.no_grad():
            loss = (model(held_out["x"].to(device)) - held_out["labels"].to(device)).square().mean()
        reach("validation", session.step)
        model.train()
        session.log(val_loss=loss + handicap(session.step))
        observe(f"step-{session.step}", weights=network.state_dict())

    if "steps" in HABITS:
        for _ in session.steps(EPOCHS * STEPS_PER_EPOCH):
            train(torch.randn(BATCH, 8), torch.randn(BATCH))
            if "break" in HABITS and len(sums["history"]) == 8:
                break
    else:
        for epoch in session.epochs(EPOCHS):
            sampler.set_epoch(epoch)
            for x, y in session.batches(loader):
                train(x, y)
            validate()
            if "break" in HABITS and epoch == 1:
                break

    observe(
        "final",
        weights=network.state_dict(),
        moments={name: each.state_dict()["state"] for name, each in optimizers.items()},
        others=[scheduler.last_epoch, scaler.get_scale(), random.random(), np.random.rand()],
        ema=ema.state_dict(),
        sums=sums,
        draw=torch.rand(2, device=device),
    )
    if ranks() > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
