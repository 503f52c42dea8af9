"""What the three kinds of data have in common: files of records, each of which gives a sample or a few."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from jobs.occupancy_flow.data.index import Index
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.records import WHOLE_FILE, Place, Skips, read_record
from launcher import UserError


@dataclass(frozen=True)
class Source(ABC):
    """A picklable description of data, or of one shard of it. Only the records that start in `span` belong to it."""

    files: tuple[Path, ...]
    span: range = WHOLE_FILE

    @abstractmethod
    def scenario_id(self, place: Place, data: bytes) -> str:
        """Much cheaper than `sample`."""

    @abstractmethod
    def sample(self, place: Place, data: bytes, config: TaskConfig, inputs: Inputs = STANDARD_INPUTS) -> Sample: ...

    @abstractmethod
    def index(self, with_ids: bool, skip_bad: bool) -> Index: ...

    @abstractmethod
    def known_index(self, with_ids: bool, skip_bad: bool) -> Index | None:
        """The index, if it can be had without scanning."""

    @property
    def config(self) -> TaskConfig | None:
        """The only task config that the data fits, if it is already rasterised."""
        return None

    def check_config(self, config: TaskConfig) -> None:  # noqa: B027
        """Raises `UserError` if the data was rasterised for another task."""

    def check_inputs(self, inputs: Inputs) -> None:
        """Raises `UserError` if the data is already rasterised, without some of the inputs."""
        if lacking := [name for name in inputs if name not in STANDARD_INPUTS]:
            raise UserError(
                f"{self} is already drawn, without the inputs {', '.join(lacking)} that this model reads. "
                "Give Waymo's record files instead."
            )

    def read(self, place: Place) -> bytes:
        return read_record(place)

    @abstractmethod
    def records(self, skips: Skips) -> Iterator[tuple[Place, bytes]]:
        """The place of each scene, and the record that holds it."""

    def shards(self) -> list[Self]:
        """One for each of the dataset's own shards."""
        return [replace(self, files=(path,)) for path in self.files]

    def pieces(self) -> list[Self]:
        """Shards that are small enough to keep many cores busy. They do not depend on the number of cores."""
        return self.shards()

    def samples(
        self, config: TaskConfig, ids: Collection[str] | None, skips: Skips, inputs: Inputs = STANDARD_INPUTS
    ) -> Iterator[Sample]:
        """The samples in order, or only those with the given ids."""
        for place, data in self.records(skips):
            with skips.guard():
                if ids is None or self.scenario_id(place, data) in ids:
                    yield self.sample(place, data, config, inputs)

    def first_sample(self, config: TaskConfig, skip_bad: bool) -> Sample:
        """Shows most mistakes before any long work starts."""
        for sample in self.samples(config, None, Skips(skip_bad)):
            return sample
        raise UserError(f"{self} holds no readable scene. Check the path.")

    def __str__(self) -> str:
        return str(self.files[0]) + (f" and {len(self.files) - 1:,} more files" if len(self.files) > 1 else "")
