"""A script for Hugging Face Accelerate, with checkpoints of its own. It knows nothing of launcher.

launcher run --nodes 2 --gpus 8 --per-node -- accelerate launch --multi_gpu --num_machines {nodes} \\
    --num_processes {ranks} --machine_rank {node_rank} --main_process_ip {master_addr} \\
    --main_process_port {master_port} examples/accelerated.py --out {run}
"""

import argparse
import signal
import threading
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn


def train(args, accelerator):
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    set_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=args.lr))

    step = max((int(path.name.removeprefix("step-")) for path in args.out.glob("step-*")), default=0)
    if step:
        accelerator.load_state(args.out / f"step-{step}")
    accelerator.print(f"starting from step {step}")

    stop = False
    while step < args.steps and not stop:
        seed = step * accelerator.num_processes + accelerator.process_index
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed)).to(accelerator.device)
        loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        step += 1
        if step % 10 == 0:
            accelerator.print(f"step {step}: loss {loss.item():.4f}")

        if told_to_stop.is_set():
            accelerator.set_trigger()
        stop = accelerator.check_trigger()  # true on all ranks if any has set it
        if step % 25 == 0 or step == args.steps or stop:
            accelerator.save_state(args.out / "partial")  # a kill must not leave half a checkpoint
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (args.out / "partial").rename(args.out / f"step-{step}")
            accelerator.wait_for_everyone()
    accelerator.free_memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-2)

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(parser.parse_args(), accelerator)
    accelerator.end_training()
