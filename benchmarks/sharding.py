"""A rank's peak memory under FSDP and under DDP, for the language model at 200 M parameters on 4 ranks.

DDP needs 18 GB in all, and FSDP 9 GB. `python -m benchmarks.sharding fsdp` leaves DDP out.

Pages of mapped files count. DDP's peak comes after its resume.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import launcher
from benchmarks.measure import print_table

RANKS = 4
LARGE, TINY = {"width": 1024, "depth": 16}, {"width": 8, "depth": 1}
PHASES = ("start", "steps", "save")


class Peaks(launcher.Callback):
    """Notes the most resident memory in each phase of an attempt, with the pages of mapped files."""

    def __init__(self, file: str) -> None:
        self.file, self.peaks = file, {}

    def on_train_start(self) -> None:
        self._end_phase("start")

    def on_step_end(self) -> None:
        if self.progress.step == self.progress.total_steps:
            self._end_phase("steps")

    def on_train_end(self) -> None:
        self._end_phase("save")
        with open(self.file, "a") as file:
            print(json.dumps(self.peaks), file=file)

    def _end_phase(self, name: str) -> None:
        self.peaks[name] = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
        ctypes.CDLL(None).malloc_trim(0)  # or the next phase could hide in memory that this one has freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak


class Runs:
    """Each method gives the highest of the ranks' peaks in each phase, in MB."""

    def __init__(self, folder: Path, parallel: str, size: dict[str, int]) -> None:
        self._folder, self._peaks = folder, folder / "peaks"
        (text := folder / "text").write_text("A short text. " * 100)
        self._settings = {
            "params": {"train": text, "heads": 4, "context": 16, **size},
            "train": {"parallel": parallel, "batch_size": RANKS, "steps": 2},
            "optimizers.default.schedule": {"name": "constant"},
            "checkpoint.keep": 1,
            "callbacks": [{"name": f"{__file__}:Peaks", "file": str(self._peaks)}],
        }

    def submit(self, name: str, settings: dict[str, object]) -> dict[str, float]:
        run = self._folder / name
        launcher.submit("language_model/demo", self._settings | settings, local=True, procs=RANKS, run_dir=run)
        return self._highest(run)

    def resume(self, name: str) -> dict[str, float]:
        launcher.resume(self._folder / name, {"train.steps": 3})
        return self._highest(self._folder / name)

    def _highest(self, run: Path) -> dict[str, float]:
        assert launcher.status(run)["state"] == "completed", launcher.status(run)
        ranks = [json.loads(line) for line in self._peaks.read_text().splitlines()]
        self._peaks.unlink()
        return {phase: max(rank[phase] for rank in ranks) for phase in PHASES}


def measure(parallel: str) -> dict[str, dict[str, float]]:
    """The peaks of each kind of attempt, less those of a tiny model, which are the imports."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        imports = Runs(folder, parallel, TINY).submit("tiny", {})
        runs = Runs(folder, parallel, LARGE)
        attempts = {"new": runs.submit("new", {}), "resumed": runs.resume("new")}
        if parallel == "fsdp":
            file = folder / "weights.safetensors"
            subprocess.run([sys.executable, "-m", "launcher", "export", folder / "new", "--out", file], check=True)
            for name, source in (("a sharded run", folder / "new"), ("one file", file)):
                attempts[f"init_from {name}"] = runs.submit(name, {"train.init_from": source, "train.steps": 1})
    return {name: {phase: peaks[phase] - imports[phase] for phase in PHASES} for name, peaks in attempts.items()}


def main(kinds: list[str]) -> None:
    found = {parallel: measure(parallel) for parallel in kinds}
    rows = [
        (parallel, name, *(f"{peaks[phase]:.0f}" for phase in PHASES))
        for parallel, attempts in found.items()
        for name, peaks in attempts.items()
    ]
    print_table("A rank's peak MB, imports aside. The whole weights have 770", ("", "attempt", *PHASES), rows)
    if len(found) == 2:
        fsdp, ddp = (max(max(peaks.values()) for peaks in found[each].values()) for each in ("fsdp", "ddp"))
        print(f"FSDP needs {fsdp / ddp:.2f} of DDP's memory (target: 0.45).")


if __name__ == "__main__":
    main(sys.argv[1:] or ["fsdp", "ddp"])
