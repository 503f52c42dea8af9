"""The loop's own state. Sample order and random numbers are not here: they follow from the step."""

from dataclasses import dataclass, field

from launcher.job.tally import Sums


@dataclass
class LoopState:
    """Checkpoints hold these fields by name."""

    step: int = 0
    validation_due: bool = False
    ended_early: bool = False
    unlogged_sums: Sums = field(default_factory=dict)  # of the steps since the last line of metrics
    unlogged_values: dict[str, float] = field(default_factory=dict)  # that wait for the next line
    results: dict[str, float] = field(default_factory=dict)  # of the last validation
    best_step: int | None = None
    best_value: float | None = None
