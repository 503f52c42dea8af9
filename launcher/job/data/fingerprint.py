"""Tells whether the data at hand is the data that a run was trained on."""

import glob
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from launcher.config.section import dotted, paths_in
from launcher.core.digest import digest, digest_of_numbers
from launcher.errors import UserError
from launcher.job.data.batches import generators_for_samples
from launcher.job.data.loading import load_one
from launcher.job.data.sampler import size_of
from launcher.job.job import Job
from launcher.job.seeding import seed_all

CHECKED_BYTES = 2**26  # of a param's files get a checksum, which tells a copy from a change

ACCEPT = "To go on all the same, resume with train.accept_changed_data=true."

Description = dict[str, Any]
Files = dict[str, list[Any]]  # by name: the size, the time of the last change, and perhaps a checksum


def describe_samples(dataset: Dataset, workers: int) -> Description:
    size = size_of(dataset, "train_data()")

    def digest_of(indices: list[int]) -> str:
        samples = []
        for index in indices:
            seed_all(index)
            samples.append(dataset[index])
        return digest_of_numbers(samples)  # text often holds the path itself

    sample_digest = load_one(digest_of, sorted({0, size // 2, size - 1}), workers, torch.device("cpu"))
    repeats = not generators_for_samples(dataset, skip=Job)
    return {"samples": size, "digest": sample_digest, "repeats": repeats}


def describe_making(params: Any, code: Path) -> Description:
    """With other params or code the samples are meant to differ, and on another processor their last bits may."""
    return {"making": digest([params, code.name, str(torch.__version__), torch.backends.cpu.get_cpu_capability()])}


def describe_files(job: Job, before: Description | None, start_ns: int) -> Description:
    """Those that were there at the run's start. What has been written since `start_ns` may be the job's own."""
    paths = {dotted(key): path for key, path in paths_in(job.params).items()}
    before = before or {}
    known = {key: files for key, files in _listings(before).items() if before["paths"][key] == str(paths.get(key))}
    listings = {key: _files_at(path, known.get(key), start_ns) for key, path in paths.items()}
    # As one value, which a save need not walk through.
    return {"paths": {key: str(path) for key, path in paths.items()}, "listings": json.dumps(listings)}


def compare_data(now: Description, before: Description, is_accepted: bool) -> None:
    """Raises if it has changed. Another length cannot be accepted, since the order of samples follows from it."""
    moved = [key for key in now["paths"] | before["paths"] if now["paths"].get(key) != before["paths"].get(key)]
    source = " and ".join(f"params.{key}" for key in moved) or "train_data()"
    problem = f"{source}: this is not the data that the run started with: it has"
    if now["samples"] != before["samples"]:
        raise UserError(
            f"{problem} {now['samples']} samples, not {before['samples']}. "
            "Resume with the same data, or submit a new run with train.init_from=RUN."
        )
    if is_accepted:
        return
    is_made_alike = now.get("making") == before.get("making")
    if now["repeats"] and now["digest"] != before["digest"] and (moved or is_made_alike):
        raise UserError(f"{problem} other samples. Resume with the same data. {ACCEPT}")
    listings = _listings(now)
    for key, files in _listings(before).items():
        if key not in moved and (change := _first_change(listings[key], files)):
            raise UserError(f"params.{key}: {now['paths'][key]} has changed since the checkpoint: {change}. {ACCEPT}")


def _listings(description: Description) -> dict[str, Files]:
    return json.loads(description.get("listings", "{}"))


def _files_at(path: Path, known: Files | None, start_ns: int) -> Files:
    """The file itself, those directly in the folder, or those that the pattern matches."""
    if is_a_pattern := not path.exists():
        found = {name: Path(name) for name in glob.glob(str(path), recursive=True)}
    else:
        found = {each.name: each for each in (path.iterdir() if path.is_dir() else [path])}
    files, room = {}, CHECKED_BYTES
    for name, file in sorted(found.items()):
        if not file.is_file() or file.name.startswith("."):
            continue
        size, time = (status := file.stat()).st_size, status.st_mtime_ns
        if not (is_a_pattern or (time < start_ns if known is None else name in known)):
            continue
        files[name] = [size, time, None]
        if size <= room:
            room -= max(size, 2**16)  # opening a file costs as much
            earlier = (known or {}).get(name, [])
            files[name][2] = earlier[2] if earlier[:2] == [size, time] else zlib.crc32(file.read_bytes())
    return files


def _first_change(now: Files, before: Files) -> str | None:
    for name, (size, time, checksum) in before.items():
        if name not in now:
            return f"{name} is missing"
        new_size, new_time, new_checksum = now[name]
        is_checked = None not in (checksum, new_checksum)
        if new_size != size or (is_checked and new_checksum != checksum):
            return f"{name} has other contents"
        if new_time != time and not is_checked:
            return f"{name} has been written again (`cp -p` keeps a copy's time)"
    return next((f"{name} is new" for name in now if name not in before), None)
