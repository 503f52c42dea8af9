"""A loop that is tuned for a GPU. Its arguments name the tunings, and `plain` leaves launcher out."""

import os
import sys

import torch
from common import BATCH, EPOCHS, RATE, STEPS_PER_EPOCH, observe, reach
from loop import NoSession
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

HABITS = set(sys.argv[1:])
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout(0.1))
        self.attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.lstm = nn.LSTM(32, 32, 2, dropout=0.3, batch_first=True) if "lstm" in HABITS else None
        self.head = nn.Linear(32, 1)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).mT
        tokens = self.lstm(tokens)[0] if self.lstm else tokens
        if "recomputed" in HABITS:
            return self.head(checkpoint(self.attention, tokens, use_reentrant=False).mean(1))[:, 0]
        return self.head(self.attention(tokens).mean(1))[:, 0]


class Prefetcher:
    """Copies the next batch on a stream of its own."""

    def __init__(self, loader):
        self.loader, self.stream = loader, torch.cuda.Stream()

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        ready = None
        for batch in self.loader:
            with torch.cuda.stream(self.stream):
                coming = [each.cuda(non_blocking=True) for each in batch]
            if ready:
                yield ready
            torch.cuda.current_stream().wait_stream(self.stream)
            for each in (ready := coming):
                each.record_stream(torch.cuda.current_stream())
        yield ready


def captured(update, *inputs):
    """The whole update as one CUDA graph, after the warm-up that a capture needs."""
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            update(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = update(*inputs)

    def replay(*batch):
        for static, value in zip(inputs, batch, strict=True):
            static.copy_(value)
        graph.replay()
        return loss

    return replay


def main():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    images = torch.randn(STEPS_PER_EPOCH * BATCH, 3, 8, 8)
    options = {"num_workers": 2, "persistent_workers": "persistent" in HABITS} if "workers" in HABITS else {}
    loader = DataLoader(TensorDataset(images, images.mean((1, 2, 3))), BATCH, True, pin_memory=True, **options)
    network = Network().to("cuda", memory_format=torch.channels_last)
    mode = "reduce-overhead" if "reduce-overhead" in HABITS else None
    model = torch.compile(network, mode=mode) if "compiled" in HABITS else network
    rate = torch.tensor(RATE / 8, device="cuda") if "graph" in HABITS else RATE / 8
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused="fused" in HABITS, capturable="graph" in HABITS)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(init_scale=64, growth_interval=3, enabled="fp16" in HABITS)
    [half] = [HALF[name] for name in HABITS & HALF.keys()] or [None]
    noise = torch.Generator("cuda").manual_seed(1)

    def update(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda", half, enabled=bool(half)):
            guess = model(x)
        scaler.scale(loss := (guess - y).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach(), guess.detach()

    if "graph" in HABITS:
        update = captured(update, *(each.cuda() for each in loader.dataset[:BATCH]))
    if "plain" in HABITS:
        session = NoSession()
    else:
        import launcher

        session = launcher.Session(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
    total, losses, kept = torch.zeros((), device="cuda"), [], {}
    for _ in session.epochs(EPOCHS):
        for x, y in session.batches(Prefetcher(loader) if "prefetched" in HABITS else loader):
            reach("forward", session.step + 1)
            x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
            loss, guess = update(x + 0.1 * torch.randn(x.shape, generator=noise, device="cuda"), y)
            reach("updated", session.step + 1)
            scheduler.step()
            total += guess.sum()
            losses.append(loss.clone())
            session.log(loss=loss)
            kept.setdefault("first", guess)  # the next call of a model with CUDA graphs takes its values away
    ends = {"total": total, "losses": torch.stack(losses), "draw": torch.rand(2, device="cuda")}
    observe("final", weights=network.state_dict(), moments=optimizer.state_dict()["state"], **ends)


if __name__ == "__main__":
    main()
