import os
from pathlib import Path

import pytest

from tests.support.waiting import wait_until


class Pauses:
    """The test's side of pauses/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder

    def arrival(self, update, is_live):
        def has_arrived():
            assert is_live()
            return (self.folder / f"paused-{update}").exists()

        wait_until(has_arrived, f"update {update}", pause=0.3)
        return int((self.folder / f"paused-{update}.passed").read_text())

    def release(self, update):
        (self.folder / f"paused-{update}").unlink()

    def updates(self, rank):
        return [int(line) for line in (self.folder / f"updates-{rank}").read_text().split()]


@pytest.fixture
def pauses(tmp_path, monkeypatch):
    (folder := tmp_path / "pauses").mkdir()
    monkeypatch.setenv("PAUSES", str(folder))
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).with_name('pauses')}:{os.environ['PYTHONPATH']}")
    return Pauses(folder)


def has_been_signalled(run, attempt=1):
    records = run.glob(f"**/events/attempt-{attempt:04}.rank-keeper-0.jsonl")
    return any("SIGTERM" in path.read_text() for path in records)
