"""What `--prune` saves and what it misses, beside Optuna; and what a decision costs. It needs strace.

`python -m benchmarks.pruning savings` or `decisions` measures one of the two.

For the savings, each run of a sampled sweep is trained to its end on scikit-learn's handwritten digits. The curves are
then played to both pruners in the same order: to launcher's through the files that a run would write.

The defaults were chosen on other seeds. A real run also takes steps until its notice comes, a second or two later.
"""

import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from launcher.config.sampling import Distribution, draw
from launcher.config.schema import Prune
from launcher.runs.directory import SWEEP_FILE, Run
from launcher.runs.events import write_progress
from launcher.runs.protocol import ProgressRecord
from launcher.runs.rungs import Rungs
from launcher.supervisor.pruning import DEFAULT_RUNGS, Pruner

# The defaults of --prune were chosen on the seeds 0 to 7.
SEEDS, SAMPLES, STEPS, BATCH = range(10, 15), 81, 270, 64
VALIDATE_EVERY = 10
SPACE = (  # the rate, the weight decay and the width
    Distribution("loguniform", 1e-4, 1e-1),
    Distribution("loguniform", 1e-6, 1e-1),
    Distribution("lograndint", 16, 128),
)
AT_ONCE = (1, 16)  # as with --local, and with the default slurm.max_parallel
LAST_RUNS = 50
DEFAULTS = Prune(key="val/loss", mode="min")


def curves_of(seed):
    """Each run's validation loss by step. The seed draws the samples, the split, the weights and the batches."""
    import torch
    from sklearn.datasets import load_digits
    from torch.nn.functional import cross_entropy

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    held_out, train = torch.randperm(len(labels)).tensor_split([450])
    for rate, decay, width in draw(SPACE, SAMPLES, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
        optimizer, curve = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True), {}
        for step, batch in enumerate(train[torch.randint(len(train), (STEPS, BATCH))], 1):
            optimizer.zero_grad()
            cross_entropy(model(pixels[batch]), labels[batch]).backward()
            optimizer.step()
            if step % VALIDATE_EVERY == 0:
                with torch.no_grad():
                    curve[step] = cross_entropy(model(pixels[held_out]), labels[held_out]).item()
        yield curve


def member(sweep, index):
    (run := Run(sweep / f"{index}-run")).events.mkdir(parents=True)
    (sweep / SWEEP_FILE).touch()
    write_progress(run, 1, ProgressRecord(start_step=0, end_step=0, saved_step=0, total_steps=STEPS))
    return run, Pruner(run, 1, DEFAULTS, ())


def log(run, step, value):
    with run.metrics.open("a") as file:
        print(json.dumps({"step": step, DEFAULTS.key: value}), file=file)


def under_launcher(sweep, index, curve):
    """Gives the steps that the run takes."""
    run, pruner = member(sweep, index)
    for step, value in curve.items():
        log(run, step, value)
        is_pruned = pruner.look()
        yield step
        if is_pruned:
            return


def under_optuna(study, curve):
    trial = study.ask()
    for step, value in curve.items():
        trial.report(value, step)
        is_pruned = step < STEPS and trial.should_prune()
        yield step
        if is_pruned:
            break
    study.tell(trial, value)


def play(runs, curves, at_once):
    """The share of the steps that are taken, and the winner's place in the full sweep. `compare` goes by the best."""
    waiting, running, ends = deque(enumerate(runs)), [], {}
    turns = random.Random(0)  # so that runs overtake each other, in the same way for both pruners
    while waiting or running:
        has_room = waiting and len(running) < at_once
        index, run = waiting.popleft() if has_room else running.pop(turns.randrange(len(running)))
        if (step := next(run, None)) is not None:
            ends[index] = step
            running.append((index, run))

    def best(index, end=STEPS):
        return min(value for step, value in curves[index].items() if step <= end and math.isfinite(value))

    winner = min(ends, key=lambda index: best(index, ends[index]))
    return sum(ends.values()) / (STEPS * len(curves)), 1 + sorted(ends, key=best).index(winner)


def savings():
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for seed in SEEDS:
        curves = list(curves_of(seed))
        for at_once in AT_ONCE:
            with tempfile.TemporaryDirectory() as sweep:
                ours = play([under_launcher(Path(sweep), *each) for each in enumerate(curves)], curves, at_once)
            halving = optuna.pruners.SuccessiveHalvingPruner(min_resource=STEPS // 3**DEFAULT_RUNGS, reduction_factor=3)
            study = optuna.create_study(pruner=halving, sampler=optuna.samplers.RandomSampler(seed))
            theirs = play([under_optuna(study, curve) for curve in curves], curves, at_once)
            yield seed, at_once, f"{ours[0]:.1%}", ours[1], f"{theirs[0]:.1%}", theirs[1]


def decide_last(sweep, size):
    """Prints the seconds of each decision of the sweep's last runs, which meet a full first rung."""
    seconds = []
    for index in range(size - LAST_RUNS, size):
        run, pruner = member(sweep, index)
        for step in (30, 90):
            log(run, step, -index)  # the best so far, so that it makes every comparison
            start = time.perf_counter()
            assert not pruner.look()
            seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


def sweep_with_results(sweep, size):
    """Of all runs but the last at the first rung, and of every third at the second."""
    for index in range(size - LAST_RUNS):
        for rung in range(1 if index % 3 else 2):
            Rungs(sweep, DEFAULTS, index).add(rung, random.random())
    return sweep


def decisions():
    for size in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            timed, traced = (sweep_with_results(Path(folder, name), size) for name in ("timed", "sweep"))
            command = [sys.executable, "-m", "benchmarks.pruning", "decide", str(size)]
            seconds = json.loads(subprocess.check_output([*command, timed]))
            trace = ["strace", "--decode-fds=path", "--trace=%file,%desc", "-o", f"{folder}/log"]
            subprocess.check_output([*trace, *command, traced])
            calls = [line for line in Path(folder, "log").read_text().splitlines() if "/sweep/rungs" in line]
        entries = sum(int(line.partition("/* ")[2].split()[0]) for line in calls if line.startswith("getdents"))
        times = (f"{1000 * each(seconds):.1f}" for each in (statistics.median, max))
        yield f"{size:,}", *times, *(f"{each / len(seconds):.1f}" for each in (len(calls), entries))


def main(parts):
    from benchmarks.measure import print_table  # imports torch

    if "savings" in parts:
        columns = ("seed", "at once", "steps", "winner's place", "Optuna's steps", "Optuna's winner's place")
        print_table(f"{SAMPLES} runs of {STEPS} steps", columns, savings())
    if "decisions" in parts:
        columns = ("runs", "median ms", "longest ms", "calls on shared files", "entries listed")
        print_table("a decision", columns, decisions())


if __name__ == "__main__":
    if sys.argv[1:2] == ["decide"]:
        decide_last(Path(sys.argv[3]), int(sys.argv[2]))
    else:
        main(sys.argv[1:] or ("savings", "decisions"))
