"""What the loop needs of its training data. indexed.py and stream.py each provide it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from launcher.job.job import Progress


class MicroBatch(NamedTuple):
    batch: Any
    samples: range  # its place in the step's global batch
    is_filler: bool  # it has no weight, and only keeps this rank in step with the others
    is_last: bool  # of this rank in this step


class Feed(Protocol):
    """A `step` counts the finished ones."""

    total_steps: int | None
    differs_by_rank: bool  # its state

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """This rank's. All ranks ask for one step after another."""

    def progress(self, step: int) -> Progress: ...

    def is_between_epochs(self, step: int) -> bool: ...

    def describe(self) -> dict[str, Any]:
        """What tells this data from other data at a resume."""

    def state_dict(self) -> dict[str, Any]:
        """What does not follow from the step. It may differ between ranks."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
