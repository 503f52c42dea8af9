"""Waymo's own record files, rasterised as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

from jobs.occupancy_flow.data.index import Index, cache_path, cached_index
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.sample import Sample, make_sample
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.reader import parse_scene
from jobs.occupancy_flow.womd.records import Place, Skips, is_gzip, read_records, record_places
from launcher import UserError

_PIECES = 128
_SMALLEST_PIECE_BYTES = 2**24


def _variant(with_ids: bool, skip_bad: bool) -> str:
    return "good records" if skip_bad else "ids" if with_ids else "headers"


class RawRecords(Source):
    def scenario_id(self, place: Place, data: bytes) -> str:
        return parse_scene(place, data).scenario_id

    def sample(self, place: Place, data: bytes, config: TaskConfig) -> Sample:
        return make_sample(parse_scene(place, data), config)

    def index(self, with_ids: bool, skip_bad: bool) -> Index:
        """From the headers alone, unless ids are wanted or bad records must be found, which takes reading them all."""
        scan = partial(self._scan, with_ids, skip_bad)
        return cached_index(self.files, _variant(with_ids, skip_bad), scan)

    def known_index(self, with_ids: bool, skip_bad: bool) -> Index | None:
        self._require_random_access(0)
        return Index.load(cache_path(self.files, _variant(with_ids, skip_bad)))

    def _require_random_access(self, number: int) -> None:
        if is_gzip(self.files[number]):
            raise UserError(
                f"{self.files[number]} is compressed with gzip, which has no random access. "
                "Train on the folder that `occupancy-flow prepare SRC --out DIR` makes of it."
            )

    def _scan(self, with_ids: bool, skip_bad: bool, number: int, tick: Callable[[], None]) -> Index:
        self._require_random_access(number)
        path, skips = self.files[number], Skips(skip_bad)

        def from_headers() -> Iterator[tuple[Place, str]]:
            with skips.guard():
                for place in record_places(path):
                    tick()
                    yield place, ""

        def from_records() -> Iterator[tuple[Place, str]]:
            for place, data in read_records(path, skips):
                tick()
                with skips.guard():
                    yield place, self.scenario_id(place, data)

        return Index.of(number, from_records() if with_ids or skip_bad else from_headers(), skips.errors)

    def pieces(self) -> list[Self]:
        """A whole split keeps its files. A few large files are cut into ranges of bytes."""
        sizes = [path.stat().st_size for path in self.files]
        # A power of two, so that replacing one damaged file leaves the other files' pieces as they were.
        step = max(_SMALLEST_PIECE_BYTES, 1 << (sum(sizes) // _PIECES).bit_length())
        pieces = []
        for shard, size in zip(self.shards(), sizes, strict=True):
            if size <= step or is_gzip(shard.files[0]):
                pieces.append(shard)
            else:
                pieces += [replace(shard, span=range(start, start + step)) for start in range(0, size, step)]
        return pieces
