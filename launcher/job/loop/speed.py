"""How fast the latest steps went."""

import resource
from collections.abc import Mapping

import torch

from launcher.core.rank import RankSession


class Speedometer:
    def __init__(self, session: RankSession, step: int, total_steps: int | None) -> None:
        self._session, self._total_steps = session, total_steps
        self._step, self._seconds = step, session.stopwatch.read()

    def read(self, step: int, counts: Mapping[str, float]) -> dict[str, float]:
        """Since the last call. `counts` are the job's own units over those steps."""
        now = self._session.stopwatch.read()
        waited, computed = (now[phase] - self._seconds[phase] for phase in ("data", "compute"))
        steps, seconds = step - self._step, waited + computed
        self._step, self._seconds = step, now
        values = {f"speed/{name}_per_second": total / seconds for name, total in counts.items()}
        values.setdefault("speed/samples_per_second", steps * self._session.config.train.batch_size / seconds)
        values |= {
            "speed/step_seconds": seconds / steps,
            "speed/data_wait_seconds": waited / steps,
            "speed/peak_memory_mb": _peak_memory_mb(self._session.world.device),
        }
        if self._total_steps:
            values["speed/eta_seconds"] = (self._total_steps - step) * seconds / steps
        return values


def _peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
