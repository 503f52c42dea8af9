"""Runs a function as a user's script would run: an attempt at a time, in this process or on several cheap ranks."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.core import trainings
from launcher.core.attempt import RankAttempt
from launcher.core.placement import Placement
from launcher.core.rank import Rank
from launcher.core.script import ScriptRank
from launcher.core.signals import StopSignals
from launcher.core.world import World, listen
from launcher.runs.directory import Run
from tests.support.forks import FORKS

STOPPED = "stopped"


def new_run(path, **sections):
    Run.create(path, parse(Config, {"command": {"words": ["script"], "folder": str(path)}, **sections}))
    return path


def term():
    signal.raise_signal(signal.SIGTERM)


def attempt(run, script, *arguments, **keywords):
    """Returns what the script returns, or STOPPED. With no run, it is as under plain Python."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys, "last_value", raising=False)  # of an earlier test
        if run:
            patch.setenv("LAUNCHER_RUN", str(run))
        of_the_test, is_of_the_script = (
            [frame for frame, _ in traceback.walk_stack(sys._getframe())],
            trainings._is_of_the_script,
        )
        patch.setattr(
            trainings, "_is_of_the_script", lambda frame: frame not in of_the_test and is_of_the_script(frame)
        )
        try:
            return script(*arguments, **keywords)
        except SystemExit as leaving:
            assert leaving.code == 75
            return STOPPED
        finally:
            if ScriptRank.current:
                ScriptRank.current.at_exit()
            StopSignals.listening = None
            for number, handler in handlers.items():
                signal.signal(number, handler)


def attempt_on(ranks, run, script, *arguments, **keywords):
    """Each rank's result, or its exception. They have torchrun's variables, and the script makes its own group."""
    with tempfile.TemporaryDirectory() as folder, listening_store() as port:
        variables = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        variables |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True, "GROUP_RANK": 0}
        files, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, file in enumerate(files):
            own = {name: str(value) for name, value in (variables | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            work = (file, os.environ | own, run, script, arguments, keywords)
            processes.append(FORKS.Process(target=_be_a_rank, args=work))
            processes[-1].start()
        try:
            for process in processes:
                process.join(200)
            assert [process.exitcode for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
        return [torch.load(file, weights_only=False) for file in files]


@contextmanager
def listening_store():
    server = listen("127.0.0.1")
    port = server.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    yield store.port


def _be_a_rank(file, environment, run, script, arguments, keywords):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for its loaders, as in a script
    try:
        result = attempt(run, script, *arguments, **keywords)
    except Exception as error:
        traceback.print_exc()
        result = error
    torch.save(result, file)


def lone_rank(run):
    """A rank with no loop on it."""
    attempt = RankAttempt(Run(run), StopSignals(), Placement("alone"))
    attempt.open(world := World())
    return Rank(attempt, world, "a test")
