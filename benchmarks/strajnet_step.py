"""What a full-size training step costs on one CPU thread or, with --device cuda, the trainer's speed on one GPU.

A step at batch 1 is expanding the batch, forward, loss, backward and AdamW. `--bf16` and `--compile` add their rows;
compiling takes minutes. On a GPU it gives samples a second, data wait and memory, for eager float32 and the tuned path.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measure import ROUNDS, Work, in_turns, matmul, print_table, ratio
from jobs.occupancy_flow import OccupancyFlow
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.simulate import simulate_scene, simulated_records
from launcher.config.files import load_config

TURN_SECONDS = 0.6  # one step of STrajNet, or a few matmuls
PATHS = {
    "eager fp32": ["train.precision=fp32", "train.tf32=false", "train.compile=false"],
    "tuned: bf16, TF32, compiled": ["train.precision=bf16", "train.tf32=true", "train.compile=true"],
}


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def training_step(config: str, compiled: bool = False, bf16: bool = False) -> Work:
    """Expanding the batch, forward, loss, backward and AdamW, for a batch of 1. It has run once, and compiled."""
    job = OccupancyFlow(OccupancyFlow.Params.model_validate(load_config(config).values.get("params", {})))
    batch = job.collate([make_sample(simulate_scene(0), job.config, job.inputs)])
    optimizer = torch.optim.AdamW(job.parameters(), 1e-4, fused=True)
    if compiled:
        job.compile()

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = sum(job(batch).losses.values())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def time_steps(steps: dict[str, Work]) -> list[list[str]]:
    """A row for each step and for the matmul, which take turns. The first step is the others' reference."""
    times = in_turns({**steps, "The matmul": matmul()}, TURN_SECONDS)
    first, *others = steps
    return [
        [
            name,
            f"{statistics.geometric_mean(seconds):.3f}",
            ratio(seconds, times["The matmul"], digits=1) if name in steps else "",
            ratio(seconds, times[first], digits=2) if name in others else "",
        ]
        for name, seconds in times.items()
    ]


def step_cost(compiled: bool, bf16: bool) -> None:
    torch.set_num_threads(1)
    config = "occupancy_flow/strajnet"
    steps = {"STrajNet, eager float32": (eager := training_step(config))}
    if compiled:
        steps["STrajNet, compiled float32"] = training_step(config, compiled=True)
    if bf16:
        steps["STrajNet, eager bf16"] = training_step(config, bf16=True)
    rows = time_steps(steps)
    alone, gigabytes = len(steps) == 1, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if alone:
        rows += time_steps({"Rollout, eager float32": training_step("occupancy_flow/rollout")})
    print_table(
        f"A full-size step on one thread: geometric means of {ROUNDS} rounds, with 95% confidence intervals. "
        "The target for STrajNet in eager float32 is 25 matmuls.",
        ["Work", "CPU seconds", "Matmuls", "Over eager float32"],
        rows,
    )
    if alone:  # The peak is the whole process's.
        with OperationCounter() as operations:
            eager()
        print_table(
            "STrajNet's step",
            ["Cost", "Measured", "Target"],
            [["aten operations", f"{operations.count:,}", "8,000"], ["Peak memory, GB", f"{gigabytes:.2f}", 2.2]],
        )


def run_module(*arguments: object) -> None:
    if code := subprocess.run([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr).returncode:
        sys.exit(code)


def prepared_scenes(config: str, folder: Path) -> Path:
    """Prepared, because a few loader workers cannot rasterise raw records as fast as a GPU takes them."""
    task = load_config(config).values.get("params", {}).get("task", "")
    run_module("jobs.occupancy_flow", "prepare", simulated_records(256, seed=0), "--out", folder, "--task", task)
    return folder


def speed(options: argparse.Namespace, data: Path, settings: list[str]) -> list[str]:
    """Trains through the launcher and reads its log. The first half of the steps warms up, and compiles."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        run_module(
            *("launcher", "submit", options.config, f"params.train={data}", f"train.device={options.device}"),
            *(f"train.steps={options.steps}", "train.epochs=null", "log.every_steps=1", *settings, *options.overrides),
            *("--local", "--run-dir", run, "--gpus" if options.device == "cuda" else "--procs", 1),
        )
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][options.steps // 2 :]
    return [
        f"{statistics.harmonic_mean(line['speed/samples_per_second'] for line in lines):.1f}",
        f"{1000 * statistics.mean(line['speed/data_wait_seconds'] for line in lines):.1f}",
        f"{lines[-1]['speed/peak_memory_mb'] * 2**20 / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="time a compiled step too, which takes minutes")
    parser.add_argument("--bf16", action="store_true", help="time a step under bf16 autocast too")
    parser.add_argument("--speed", action="store_true", help="measure the trainer's speed, on the CPU too")
    parser.add_argument("--config", default="occupancy_flow/strajnet", help="for the trainer's speed")
    parser.add_argument("--steps", type=int, default=40, help="for the trainer's speed")
    parser.add_argument("--data", type=Path, help="for the trainer's speed; simulated scenes by default")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.workers=12")
    options = parser.parse_args()
    if options.device == "cpu" and not options.speed:
        step_cost(options.compile, options.bf16)
        return
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch can use no GPU here. Try --speed --config occupancy_flow/demo on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or prepared_scenes(options.config, Path(folder) / "scenes")
        rows = [[name, *speed(options, data, settings)] for name, settings in PATHS.items()]
    print_table(
        f"{options.config} on {torch.cuda.get_device_name() if options.device == 'cuda' else 'the CPU'}",
        ["Path", "Samples per second", "Data wait per step, ms", "Peak memory, GB"],
        rows,
    )


if __name__ == "__main__":
    main()
