"""A character-level GPT, written as such scripts usually are: at module level, with a batch fetched ahead."""

import argparse
import inspect
import math
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import launcher

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
parser.add_argument("--iters", type=int, default=24)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
block_size, batch_size, width, accumulation, eval_interval, warmup = 16, 4, 32, 2, 6, 4

rank, is_ddp = int(os.environ.get("RANK", 0)), "RANK" in os.environ
if (device := args.device) == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if is_ddp:
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(1337 + rank)
os.makedirs(args.out, exist_ok=True)

text = torch.tensor(list(inspect.getsource(argparse).encode()[:20_000]))
splits = {"train": text[:18_000], "val": text[18_000:]}


def get_batch(split):
    data = splits[split]
    starts = torch.randint(len(data) - block_size, (batch_size,))
    return (torch.stack([data[i + shift : i + shift + block_size] for i in starts]).to(device) for shift in (0, 1))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(block_size, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(block_size), persistent=False)

    def forward(self, x, y):
        logits = self.head(self.block(self.tokens(x) + self.places.weight, self.mask))
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())


model = raw_model = GPT().to(device)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
if is_ddp:
    model = nn.parallel.DistributedDataParallel(model)


@torch.no_grad()
def estimate_loss():
    raw_model.eval()
    losses = {split: sum(raw_model(*get_batch(split))[1].item() for _ in range(2)) / 2 for split in splits}
    raw_model.train()
    return losses


best_val_loss, running_loss, tokens_seen, history = 1e9, None, 0, []
X, Y = get_batch("train")
t0 = time.time()
session = launcher.Session(model=model, optimizer=optimizer)
for iter_num in session.steps(args.iters):
    lr = 0.02 * min((iter_num + 1) / warmup, 0.55 + 0.45 * math.cos(math.pi * iter_num / args.iters))
    for group in optimizer.param_groups:
        group["lr"] = lr
    if iter_num % eval_interval == 0 and rank == 0:
        history.append(losses := estimate_loss())
        if losses["val"] < best_val_loss:
            best_val_loss = losses["val"]
            torch.save({"model": raw_model.state_dict(), "iter_num": iter_num}, f"{args.out}/best.pt")
    for micro_step in range(accumulation):
        if is_ddp:
            model.require_backward_grad_sync = micro_step == accumulation - 1
        logits, loss = model(X, Y)
        tokens_seen += X.numel()
        X, Y = get_batch("train")
        (loss / accumulation).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    running_loss = loss.item() if running_loss is None else 0.9 * running_loss + 0.1 * loss.item()
    dt, t0 = time.time() - t0, time.time()
    session.log(loss=loss, running_loss=running_loss)
    print(f"iter {iter_num}: loss {loss.item():.4f}, {dt * 1000:.0f} ms", flush=True)

if rank == 0:
    summary = [best_val_loss, running_loss, tokens_seen, history, loss.item()]
    best = torch.load(f"{args.out}/best.pt")
    torch.save({"model": raw_model.state_dict(), "summary": summary, "best": best}, "result.pt")
if is_ddp:
    dist.barrier()
    dist.destroy_process_group()
