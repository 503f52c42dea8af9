"""Lets a test follow an unchanged example, and step in. Each rank notes its updates, and rank 0 waits after two."""

import os
import time
from pathlib import Path


def after_update(optimizer, arguments, keywords):
    folder, rank = Path(os.environ["PAUSES"]), os.environ["RANK"]
    update = int(next(iter(optimizer.state.values()))["step"])  # the optimizer's own count, which is restored with it
    with (folder / f"updates-{rank}").open("a") as file:
        print(update, file=file)
    mark = folder / f"paused-{update}"
    if rank == "0" and update in (20, 45) and not mark.with_suffix(".passed").exists():
        mark.with_suffix(".passed").write_text(str(os.getpid()))
        mark.touch()
        while mark.exists():
            time.sleep(0.02)


if "RANK" in os.environ and "PAUSES" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(after_update)
