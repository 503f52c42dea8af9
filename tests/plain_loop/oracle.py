"""The plain PyTorch loop that launcher must agree with. It shares no code with launcher."""

import copy
from collections import defaultdict

import torch
from torch.optim import lr_scheduler

from tests.plain_loop.parts import IGNORED, trains_body

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.05, "eps": 1e-3}),  # a large eps, or rounding errors would become steps
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.01, "eps": 1e-3}),
}
SCHEDULES = {
    "constant": (lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0), {}),
    "cosine": (lr_scheduler.CosineAnnealingLR, {"T_max": 9}),
    "multi_step": (lr_scheduler.MultiStepLR, {"milestones": [1, 4]}),
    "exponential": (lr_scheduler.ExponentialLR, {"gamma": 0.8}),
}


def train_plainly(net, data, val_data, steps, settings):
    """`steps` has each step's passes, as (rank, seed, indices). Returns the weights, and the losses by step."""
    kind, arguments = OPTIMIZERS[settings.optimizer]
    optimizers = [kind(group, **arguments) for group in groups_of(net, settings)]
    kind, arguments = SCHEDULES[settings.schedule]
    schedules = [kind(optimizer, **arguments) for optimizer in optimizers]
    average, logged = {}, defaultdict(dict)
    train(net)
    start_averages(average, net)
    for step, passes in enumerate(steps, 1):
        net.before_step(step - 1)
        tokens = sum((data[indices][2] != IGNORED).sum().item() for _, _, indices in passes)
        random_states = [torch.Generator().manual_seed(seed).get_state() for _, seed, _ in passes]
        for group, optimizer in enumerate(optimizers if trains_body(step - 1) else optimizers[:1]):
            net.zero_grad()
            for number, (rank, _, indices) in enumerate(passes):
                statistics = copy.deepcopy(dict(net.named_buffers()))
                torch.set_rng_state(random_states[number])
                loss, count = net(*data[indices][1:])
                random_states[number] = torch.get_rng_state()
                if count:
                    (loss * count / tokens).backward()
                if count and group == 0:
                    logged["train/loss"][step] = logged["train/loss"].get(step, 0) + (loss * count / tokens).item()
                # Rank 0's running statistics are the ones that count, unless the whole step is left out.
                if rank > 0 or not (tokens or settings.own_step):
                    net.load_state_dict(statistics, strict=False)
            optimizer.param_groups[0]["params"] = parameters = groups_of(net, settings)[group]
            start_averages(average, net)
            if tokens:
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip or 1e9)
                optimizer.step()
        for schedule in schedules:
            schedule.step()
        net.after_step(step)
        start_averages(average, net)
        for weight, mean in average.items():
            mean.lerp_(weight.detach(), 1 - min(settings.ema, step / (step + 9)))
        if step % settings.validate_every == 0 or step == len(steps):
            logged["val/all/loss"][step] = averaged(net, average).eval()(*val_data.tensors[1:])[0].item()
    return net, averaged(net, average), logged


def groups_of(net, settings):
    return net.head_and_body() if settings.own_step else [list(net.parameters())]


def train(net):
    net.train()
    if net.recipe.norm == "batch in eval mode":
        net.norm.eval()


def start_averages(average, net):
    for weight in (*net.parameters(), *net.buffers()):
        if weight.is_floating_point() and weight not in average and not torch.nn.parameter.is_lazy(weight):
            average[weight] = weight.detach().clone()


def averaged(net, average):
    twin = copy.deepcopy(net)
    for own, weight in zip((*twin.parameters(), *twin.buffers()), (*net.parameters(), *net.buffers()), strict=True):
        own.data = average.get(weight, weight).detach().clone()
    return twin
