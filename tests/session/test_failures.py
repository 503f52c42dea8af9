"""A file system's troubles, as a rank meets them."""

import errno
import threading

import pytest

import launcher
from launcher.core import progress
from launcher.core.checkpointer import Checkpointer
from launcher.core.failures import describe_failure
from launcher.runs.directory import Run
from tests.support.runs import make_run, train_here
from tests.support.training import notes


@pytest.mark.parametrize(("path", "kind"), [("run/checkpoints/step.pt", "error"), ("scratch/cache", "crashed")])
def test_a_full_disk_is_the_runs_only_if_the_path_is(run, path, kind):
    error = RuntimeError("could not write")
    error.__context__ = OSError(errno.ENOSPC, "No space left on device", str(run.parent / path))
    failure = describe_failure(error, Run(make_run(run)), 0, 3)
    assert failure.kind == kind and f"holds {run if kind == 'error' else run.parent / path} is full" in failure.message


def test_a_quota_with_no_room_for_recovery_checkpoints_does_not_end_the_run(run, monkeypatch):
    publish = Checkpointer._publish

    def within_quota(self, state, is_recovery):
        if is_recovery:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        publish(self, state, is_recovery)

    monkeypatch.setattr(Checkpointer, "_publish", within_quota)
    assert "no room for a recovery checkpoint" in notes(train_here(run)) and Run(run).checkpoint_steps() == [12]


class Server(launcher.Callback):
    """Stalls from step 2 until step 10, which the training must reach meanwhile."""

    is_up = threading.Event()

    def on_step_end(self):
        (self.is_up.clear if 2 <= self.progress.step < 10 else self.is_up.set)()


def test_a_file_server_that_stalls_and_then_fails_holds_no_step_up(run, monkeypatch):
    waits = []

    def write_progress(*arguments):
        if not Server.is_up.is_set():
            waits.append(Server.is_up.wait(60))
        raise OSError(errno.ESTALE, "Stale file handle")

    Server.is_up.set()
    monkeypatch.setattr(progress, "write_progress", write_progress)
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    train_here(
        run, {"callbacks": [{"name": f"{__name__}:Server"}], "recovery.checkpoints": False, "params.pause": 0.01}
    )
    assert waits and all(waits) and Run(run).checkpoint_steps() == [12]
