"""Made `run`, with LAUNCHER_RUN=run and `--stop`, and printed `result.json` without either."""

import json
import signal
import sys

import torch
from torch.utils.data import DataLoader

import launcher


def train(stop=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(2, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loader = DataLoader(torch.arange(12.0).view(6, 2), 2, shuffle=True)
    seen = {"samples": []}
    session = launcher.Session(model=model, optimizer=optimizer, seen=seen)
    for _ in session.epochs(3):
        for batch in session.batches(loader):
            seen["samples"] += batch[:, 0].tolist()
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            session.log(loss=loss)
            if stop and session.step == 4:
                signal.raise_signal(signal.SIGTERM)
    return [*seen["samples"], *model[1].weight[0].tolist()]


if __name__ == "__main__":
    print(json.dumps(train("--stop" in sys.argv)))
