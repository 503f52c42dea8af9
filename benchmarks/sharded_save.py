"""The pause for a sharded save on two ranks, beside a synced `torch.save` of each rank's shards.

A Session's is the longer, since it copies its optimizer's state within the pause.
"""

import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from benchmarks.measure import ROUNDS, print_table, ratio
from benchmarks.recovery import layers, timed
from benchmarks.runs import make_run
from launcher.core.attempt import RankAttempt
from launcher.core.nested import map_tensors
from launcher.core.placement import Placement
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.core.signals import StopSignals
from launcher.core.torch_internals import own_part
from launcher.core.world import World
from launcher.runs.directory import Run

RANKS = 2
LAYERS, WIDTH = 50, 730  # 160 MB for each rank, with AdamW's state
SCOPES = {"Job": Scope.REPLICATED, "Session": Scope.PER_RANK}  # a Job says when it updates, so it can copy later


def slowest(seconds):
    dist.all_reduce(both := torch.tensor(seconds), dist.ReduceOp.MAX)
    return both.item()


def measure(run, number, scope, model, optimizer):
    placement = Placement("local", number, RANKS)
    attempt = RankAttempt(Run(run), StopSignals(), placement)
    attempt.open(world := World.meet(attempt.run, placement))
    rank = Rank(attempt, world, "a benchmark")
    rank.register("model", model, scope)
    rank.register("optimizers", optimizer, scope)
    rank.begin(ROUNDS)

    def plain():
        state = map_tensors(lambda tensor, key: own_part(tensor), [model.state_dict(), optimizer.state_dict()])
        with tempfile.NamedTemporaryFile(dir=run) as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    pauses, saves = [], []
    for rank.step in range(ROUNDS + 1):
        dist.barrier()
        pause = timed(rank.save)
        model(torch.ones(64, WIDTH)).sum().backward()
        pauses.append(slowest(pause + timed(rank.before_update)))
        rank.checkpointer.wait()
        dist.barrier()
        saves.append(slowest(timed(plain)))
    world.leave()
    first, *pauses = pauses
    return (
        f"{statistics.median(pauses):.3f}",
        f"{first:.3f}",
        f"{statistics.median(saves):.3f}",
        ratio(pauses, saves[1:], 2),
    )


def on_rank(number, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=RANKS)
    model, mesh = layers(LAYERS, WIDTH), dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    rows = [(name, *measure(folder / name, number, scope, model, optimizer)) for name, scope in SCOPES.items()]
    if number == 0:
        columns = ("state of a", "pause", "the first", "torch.save", "ratio (target 0.15)")
        print_table("Seconds on the slower rank", columns, rows)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name in SCOPES:
            make_run(Path(scratch, name))
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=on_rank, args=(number, Path(scratch))) for number in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    raise SystemExit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
