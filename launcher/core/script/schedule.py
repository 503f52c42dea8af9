"""When a script's ranks meet to vote, log and save. Every rank comes to the same steps."""

import math
import time

from launcher.config.schema import LOG_EVERY_STEPS, Config

VOTE_SECONDS = 0.5  # quicker steps share a vote, which would otherwise cost as much as they do
MAX_STEPS_PER_VOTE = 32  # in case the steps suddenly become slow


class Schedule:
    """The next steps at which something is due. A loop may skip steps, so it is due at the first at or past them."""

    def __init__(self, config: Config, step: int) -> None:
        log = config.log
        self._log_every = log.every_steps or (None if log.every_epochs else LOG_EVERY_STEPS)
        self._save_every = config.checkpoint.every_steps
        self._stride = 1
        self.plan(step, 1)

    def plan(self, step: int, stride: int) -> None:
        """Sets those steps after the vote at `step`. `stride` is the agreed number of steps until the next vote."""
        self._step, self._time, self._stride = step, time.perf_counter(), stride
        self.next_line = _next_multiple(step, self._log_every)
        self.next_save = _next_multiple(step, self._save_every)
        self.next_vote = min(step + stride, self.next_line, self.next_save)

    def proposed_stride(self, step: int) -> int:
        steps_per_second = (step - self._step) / (time.perf_counter() - self._time)
        return max(1, min(int(steps_per_second * VOTE_SECONDS), 4 * self._stride, MAX_STEPS_PER_VOTE))


def _next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf
