"""A test's side of the stand-in: what has happened on the GPUs of all its processes, and faults of the network."""

import sys
from typing import NamedTuple

IS_ACTIVE = "cuda_standin" in sys.modules


class Event(NamedTuple):
    rank: str  # "-" outside a rank
    thread: str
    kind: str
    what: str
    where: str  # the innermost frames outside torch

    def __str__(self):
        return f"{self.kind} in rank {self.rank}, {self.thread}: {self.what}, at {self.where}"


class Control:
    """Of the processes whose STANDIN_LOG is the folder."""

    def __init__(self, folder):
        self.folder = folder

    def events(self, *kinds):
        lines = [line for path in sorted(self.folder.glob("*.log")) for line in path.read_text().splitlines()]
        return [event for line in lines if (event := Event(*line.split("\t"))).kind in kinds]

    def stall(self):
        """Says that a rank hangs. The hosts of those that are running now go on past the collective that it misses."""
        (self.folder / "stalled").touch()

    def cut_network(self):
        """As `stall`, and NCCL then reports a network error, as when a node is lost."""
        (self.folder / "cut").touch()

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)
