"""A packed run's share of the CPUs and GPUs."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, NamedTuple

from launcher.runs import protocol

if TYPE_CHECKING:
    from launcher.config.schema import Resources

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Share(NamedTuple):
    slot: int
    slots: int
    gpus: int  # of each run
    runs_per_gpu: int

    @classmethod
    def all_of(cls, resources: Resources, runs: int) -> list[Share]:
        return [cls(slot, runs, resources.gpus or 0, resources.runs_per_gpu) for slot in range(runs)]

    def as_variables(self) -> dict[str, str]:
        return {protocol.SHARE: json.dumps(self)}

    def cpus_among(self, cpus: set[int]) -> set[int]:
        """Runs that outnumber the CPUs share them all."""
        size = len(cpus) // self.slots
        return set(sorted(cpus)[self.slot * size : (self.slot + 1) * size]) or cpus

    def gpu_variables(self) -> dict[str, str]:
        """Narrows what this process sees, which a scheduler or the user may have narrowed before."""
        if not self.gpus:
            return {}
        first = self.slot // self.runs_per_gpu * self.gpus
        visible = os.environ[VISIBLE_GPUS].split(",") if VISIBLE_GPUS in os.environ else range(first + self.gpus)
        return {VISIBLE_GPUS: ",".join(map(str, visible[first : first + self.gpus]))}


def given_share() -> Share | None:
    """What the supervisor has told this task. Its own children are not told."""
    text = os.environ.pop(protocol.SHARE, None)
    return Share(*json.loads(text)) if text else None
