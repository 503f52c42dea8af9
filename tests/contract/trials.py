"""Runs the programs: under launcher with faults, and without it for the bits that they must end with.

With STANDBYS=1, the runs have standbys, and each kill or exception waits until they are ready.
"""

import functools
import os
import shutil
import socket
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.distributed import TCPStore

from tests.contract.commands import assert_same_bits, command, finish, start
from tests.contract.programs.common import BATCH, EPOCHS, STEPS_PER_EPOCH

PROGRAMS = Path(__file__).with_name("programs")
LENGTH = EPOCHS * STEPS_PER_EPOCH


@dataclass(frozen=True)
class Program:
    """A script with its arguments, or a Job's config with its overrides, and what it runs on."""

    words: str
    ranks: int = 3
    device: str = "cpu"

    @property
    def file(self):
        return self.words.split()[0]

    @property
    def is_job(self):
        return self.file.endswith(".yaml")

    @property
    def validation_loss(self):
        return {"job.yaml": "val/points/loss", "tune.py": "eval_loss"}.get(self.file, "val_loss")

    def on_gpus(self):
        return replace(self, ranks=min(2, torch.cuda.device_count()), device="cuda")

    def __str__(self):
        return "-".join(self.words.split()).replace(".py", "").replace(".yaml", "")


JOB, LOOP, LIGHTNING, TRAINER = EVERY_WAY = [Program(file) for file in ("job.yaml", "loop.py", "fit.py", "tune.py")]
IMPORTS = {"fit.py": "lightning torchdata.stateful_dataloader", "tune.py": "transformers.trainer"}


class Trial:
    """A user's folder with the programs, in which one of them makes one run."""

    def __init__(self, program, folder):
        self.program, self.run, self.out = program, folder / "run", folder / "out"
        self.project = shutil.copytree(PROGRAMS, folder / "project", ignore=shutil.ignore_patterns("__pycache__"))
        self.out.mkdir()
        self.variables = {"OUT": self.out, "RANKS": program.ranks, "DEVICE": program.device}
        self.variables["STANDBYS"] = os.environ.get("STANDBYS", "")
        self.variables["WARM_IMPORTS"] = IMPORTS.get(program.file, "")

    def words(self, *settings):
        """Those that start the run, but for where."""
        words = self.program.words.split()
        settings = (*settings, "recovery.standby=true") if self.variables["STANDBYS"] else settings
        if self.program.is_job:
            own = [f"train.batch_size={BATCH * self.program.ranks}", f"train.device={self.program.device}"]
            return ["submit", *words, *own, "--run-dir", self.run, *settings]
        return ["run", "--run-dir", self.run, *settings, "--", "python", *words]

    def environment(self, faults):
        """For a command that runs in a real Python."""
        return os.environ | {name: str(value) for name, value in self.variables.items()} | {"FAULTS": faults}

    def start(self, *settings, faults="", code=0, **variables):
        here = ["--local", "--gpus" if self.program.device == "cuda" else "--procs", self.program.ranks]
        return self._command(self.words(*settings, *here), code, FAULTS=faults, **variables)

    def resume(self, *settings, faults="", code=0):
        return self._command(["resume", self.run, *settings], code, FAULTS=faults)

    def _command(self, words, code, **variables):
        return command(*words, cwd=self.project, code=code, **self.variables, **variables)

    def without_launcher(self, **variables):
        """Starts the ranks as torchrun would."""
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        ranks = self.program.ranks
        variables |= self.variables | {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "STANDBYS": ""}
        variables |= {"MASTER_ADDR": host, "MASTER_PORT": store.port}
        variables |= {"TORCHELASTIC_RUN_ID": "plain", "TORCHELASTIC_USE_AGENT_STORE": True}
        words = [*self.program.words.split(), "plain"]
        processes = [start(*words, cwd=self.project, RANK=rank, LOCAL_RANK=rank, **variables) for rank in range(ranks)]
        try:
            for process in processes:
                finish(process)
        finally:
            for process in processes:
                process.kill()

    def copy(self, folder):
        other = Trial(self.program, folder)
        shutil.copytree(self.run, other.run, symlinks=True)
        shutil.copytree(self.out, other.out, dirs_exist_ok=True)
        return other

    def observed(self, name, rank=0):
        return torch.load(self.out / f"{name}-{rank}.pt", weights_only=True)

    def computed(self, rank=0):
        """The steps whose forward pass that rank has run, over all attempts."""
        return [int(step) for step in (self.out / f"steps-{rank}").read_text().split()]

    def assert_ends_as(self, other):
        for rank in range(self.program.ranks):
            assert_same_bits(self.observed("final", rank), other.observed("final", rank))


class Oracles:
    """Makes each of them once."""

    def __init__(self, folder):
        self.folder = folder
        self.plain = functools.cache(self._plain)

    def new_trial(self, program):
        return Trial(program, Path(tempfile.mkdtemp(dir=self.folder)))

    def _plain(self, program, **variables):
        """The program without launcher. For a Job, which cannot do without, a run that nothing disturbs."""
        trial = self.new_trial(program)
        (trial.start if program.is_job else trial.without_launcher)(**variables)
        return trial
