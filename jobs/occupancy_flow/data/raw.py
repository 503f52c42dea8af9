"""Waymo's own record files, rasterised as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from jobs.occupancy_flow.data.index import Index, cache_path, cached_index
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.data.unpacked import unpacked_copy
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample, make_sample
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.reader import parse_scene, scene_places
from jobs.occupancy_flow.womd.records import Place, Skips, is_gzip, read_record, read_records, record_places

_PIECES = 128
_SMALLEST_PIECE_BYTES = 2**24


def _variant(with_ids: bool, skip_bad: bool) -> str:
    return "good records" if skip_bad else "ids" if with_ids else "headers"


def _has_windows(path: Path) -> bool:
    """Whether a file holds 20-second scenes, going by its first."""
    first = next(read_records(path, Skips(allowed=True)), None)
    return first is not None and len(scene_places(*first)) > 1


class RawRecords(Source):
    def scenario_id(self, place: Place, data: bytes) -> str:
        return parse_scene(place, data).scenario_id

    def sample(self, place: Place, data: bytes, config: TaskConfig, inputs: Inputs = STANDARD_INPUTS) -> Sample:
        return make_sample(parse_scene(place, data), config, inputs)

    def index(self, with_ids: bool, skip_bad: bool) -> Index:
        """From the headers alone where that will do. Ids, bad records, gzip and windows take reading every record."""
        scan = partial(self._scan, with_ids, skip_bad)
        return cached_index(self.files, _variant(with_ids, skip_bad), scan)

    def known_index(self, with_ids: bool, skip_bad: bool) -> Index | None:
        return Index.load(cache_path(self.files, _variant(with_ids, skip_bad)))

    def check_inputs(self, inputs: Inputs) -> None:
        """Any input can be drawn from a record."""

    def read(self, place: Place) -> bytes:
        return read_record(place, unpacked_copy(place.path) if is_gzip(place.path) else None)

    def records(self, skips: Skips) -> Iterator[tuple[Place, bytes]]:
        for path in self.files:
            for record, data in read_records(path, skips, self.span):
                yield from ((place, data) for place in scene_places(record, data))

    def _scan(self, with_ids: bool, skip_bad: bool, number: int, tick: Callable[[], None]) -> Index:
        path, skips = self.files[number], Skips(skip_bad)

        def from_headers() -> Iterator[tuple[Place, str]]:
            with skips.guard():
                for place in record_places(path):
                    tick()
                    yield place, ""

        def from_records() -> Iterator[tuple[Place, str]]:
            for place, data in replace(self, files=(path,)).records(skips):
                tick()
                with skips.guard():
                    yield place, self.scenario_id(place, data) if with_ids or skip_bad else ""

        must_read = with_ids or skip_bad or is_gzip(path) or _has_windows(path)
        return Index.of(number, from_records() if must_read else from_headers(), skips.errors, windows=True)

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
