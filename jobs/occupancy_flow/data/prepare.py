"""Rasterises a source once, into a folder of compressed shards. `prepared.py` describes the folder."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jobs.occupancy_flow.data.index import Index
from jobs.occupancy_flow.data.prepared import INDEX, MANIFEST, Manifest, encode_sample, shard_path
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs
from jobs.occupancy_flow.storage import DRAFTS, digest, published, stamp
from jobs.occupancy_flow.task import TaskConfig, task_config
from jobs.occupancy_flow.womd.files import SAME_SPLIT, check_ids
from jobs.occupancy_flow.womd.records import Place, Skips, write_record
from launcher import UserError, map_shards

logger = logging.getLogger(__name__)


class _Shard(NamedTuple):
    number: int
    source: Source
    path: Path
    receipt: Path

    @classmethod
    def plan(cls, out: Path, number: int, source: Source) -> "_Shard":
        inputs = digest([stamp(file) for file in source.files], source.span)
        return cls(number, source, shard_path(out, number), out / "receipts" / f"{number:05d}-{inputs}.npz")

    def written(self, skip_bad: bool) -> Index | None:
        index = Index.load(self.receipt) if self.path.exists() else None
        return index if index and (skip_bad or not len(index.skipped)) else None


def _write_shard(
    config: TaskConfig, ids: frozenset[str] | None, skip_bad: bool, shard: _Shard, inputs: Inputs = STANDARD_INPUTS
) -> Index:
    skips = Skips(skip_bad)

    def write(file: BinaryIO) -> Iterator[tuple[Place, str]]:
        for number, sample in enumerate(shard.source.samples(config, ids, skips, inputs)):
            yield Place(shard.path, number, file.tell()), sample["scenario_id"]
            write_record(file, encode_sample(sample))

    with published(shard.path) as file:
        scenes = list(write(file))
    index = Index.of(shard.number, scenes, skips.errors)
    index.save(shard.receipt)
    return index


def _check_folder(out: Path, manifest: Manifest) -> None:
    """Only an empty folder, or one that holds this very work, is written to."""
    if not (out / MANIFEST).exists():
        if out.is_file() or (out.is_dir() and any(not path.match(DRAFTS) for path in out.iterdir())):
            raise UserError(f"{out} holds other things than prepared data. Give --out a new folder.")
        return
    before = Manifest.read(out)
    if differences := task_config(before.task).differences(task_config(manifest.task)):
        raise UserError(f"{out} was prepared with {differences}. Give --out a new folder.")
    if before.inputs != manifest.inputs:
        raise UserError(f"{out} was prepared from other files or another id list. Give --out a new folder.")


def prepare(
    source: Source,
    out: Path,
    config: TaskConfig,
    *,
    ids: frozenset[str] | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
) -> Index:
    """Writes the shards that `out` still lacks, then its index, which is returned."""
    source.check_config(config)
    source.first_sample(config, skip_bad)
    manifest = Manifest(task=str(config), inputs=digest([str(file) for file in source.files], sorted(ids or ())))
    _check_folder(out, manifest)
    shards = [_Shard.plan(out, number, piece) for number, piece in enumerate(source.pieces())]
    indexes = {shard.number: index for shard in shards if (index := shard.written(skip_bad))}

    if todo := [shard for shard in shards if shard.number not in indexes]:
        if indexes:
            logger.info("Continuing: %d of %d shards are written already.", len(indexes), len(shards))
        manifest.write(out)
        for receipt in set(out.glob("receipts/*.npz")) - {shards[number].receipt for number in indexes}:
            receipt.unlink()
        write = partial(_write_shard, config, ids, skip_bad, inputs=(*STANDARD_INPUTS, "boxes"))
        written = map_shards(
            write, todo, workers=workers, cluster=cluster, folder=out / "slurm", description="Preparing"
        )
        indexes |= {shard.number: index for shard, index in zip(todo, written, strict=True)}

    index = Index.join(indexes[shard.number] for shard in shards)
    Skips(errors=index.skipped.tolist()).report()
    if ids is not None:
        check_ids(map(bytes.decode, index.ids), ids, str(source), SAME_SPLIT)
    index.save(out / INDEX)
    replace(manifest, scenes=[len(indexes[shard.number].places) for shard in shards]).write(out)
    for leftover in {*out.rglob(DRAFTS), *out.glob("shard-*.bin")} - {shard.path for shard in shards}:
        leftover.unlink()
    return index
