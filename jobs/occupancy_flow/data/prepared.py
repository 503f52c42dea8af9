"""The folder that `prepare` writes.

prepared.json       the format version, the task config and, once all is written, the scenes in each shard
index.npz           where each scene lies, and its id
shard-00000.bin     records with TFRecord's framing and checksums: a line of JSON, then the arrays under zstd
receipts/           each shard's own index, named after its input, from which an interrupted `prepare` continues

A record names its own arrays. `boxes` and `boxes_valid` are optional: only validation's baseline reads them.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import zstandard

from jobs.occupancy_flow.data.index import Index
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample
from jobs.occupancy_flow.storage import published
from jobs.occupancy_flow.task import TaskConfig, task_config
from jobs.occupancy_flow.womd.records import FRAMING_BYTES, BadRecord, Place, Skips, read_record
from launcher import UserError

FORMAT = 1
MANIFEST = "prepared.json"
INDEX = "index.npz"
_LEVEL = 9


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05d}.bin"


def encode_sample(sample: Sample) -> bytes:
    arrays = {name: values for name, values in sample.items() if name != "scenario_id"}
    layout = {name: [values.dtype.str, values.shape] for name, values in arrays.items()}
    header = json.dumps({"scenario_id": sample["scenario_id"], "arrays": layout})
    data = b"".join(values.tobytes() for values in arrays.values())
    return header.encode() + b"\n" + zstandard.compress(data, _LEVEL)


@dataclass(frozen=True)
class Manifest:
    task: str
    inputs: str  # A digest of the input files' names and the id list.
    scenes: list[int] | None = None
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            fields = json.loads((folder / MANIFEST).read_text())
            if fields["format"] != FORMAT:
                raise UserError(
                    f"{folder} is prepared in format {fields['format']}, and this version reads format {FORMAT}. "
                    "Run `occupancy-flow prepare` into a new folder."
                )
            return cls(**fields)
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{folder / MANIFEST} is damaged. Run `occupancy-flow prepare` into a new folder."
            ) from None

    def write(self, folder: Path) -> None:
        with published(folder / MANIFEST) as file:
            file.write(json.dumps(asdict(self)).encode() + b"\n")


@dataclass(frozen=True)
class PreparedSamples(Source):
    task: str = ""
    scenes: dict[Path, int] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "PreparedSamples":
        manifest = Manifest.read(folder)
        if manifest.scenes is None:
            raise UserError(
                f"{folder} is only partly prepared. Run the same `occupancy-flow prepare` again to finish it."
            )
        files = {shard_path(folder, number): count for number, count in enumerate(manifest.scenes)}
        if missing := sorted(set(files) - set(folder.iterdir())):
            raise UserError(f"{missing[0]} is missing. Run the same `occupancy-flow prepare` again to restore it.")
        return cls(tuple(files), task=manifest.task, scenes=files)

    def scenario_id(self, place: Place, data: bytes) -> str:
        return json.loads(data[: data.index(b"\n")])["scenario_id"]

    def sample(self, place: Place, data: bytes, config: TaskConfig, inputs: Inputs = STANDARD_INPUTS) -> Sample:
        line, _, compressed = data.partition(b"\n")
        header = json.loads(line)
        sample = {"scenario_id": header["scenario_id"]}
        reader = zstandard.ZstdDecompressor().stream_reader(compressed)
        for name, (dtype, shape) in header["arrays"].items():
            sample[name] = np.empty(shape, dtype)
            reader.readinto(sample[name].data.cast("B"))
        return {name: values for name, values in sample.items() if "boxes" in inputs or not name.startswith("boxes")}

    def read(self, place: Place) -> bytes:
        try:
            return read_record(place)
        except BadRecord as error:
            raise UserError(f"{error}. Delete the file and run the same `occupancy-flow prepare` again.") from None

    def records(self, skips: Skips) -> Iterator[tuple[Place, bytes]]:
        for path in self.files:
            offset = 0
            for number in range(self.scenes[path]):
                place = Place(path, number, offset)
                data = self.read(place)
                offset += len(data) + FRAMING_BYTES
                yield place, data

    def index(self, with_ids: bool, skip_bad: bool) -> Index:
        path = self.files[0].with_name(INDEX)
        if index := Index.load(path):
            return index
        raise UserError(f"{path} is missing or damaged. Run the same `occupancy-flow prepare` again to restore it.")

    def known_index(self, with_ids: bool, skip_bad: bool) -> Index:
        return self.index(with_ids, skip_bad)

    @property
    def config(self) -> TaskConfig:
        return task_config(self.task)

    def check_config(self, config: TaskConfig) -> None:
        if config != self.config:
            raise UserError(
                f"{self} was prepared with {self.config.differences(config)}. "
                "Use the same task config, or run `occupancy-flow prepare --task ...` into a new folder."
            )

    def __str__(self) -> str:
        return str(self.files[0].parent)
