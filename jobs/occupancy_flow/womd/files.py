"""From what a user types to files: a path, a folder, a glob or `name@1000`; and lists of scenario ids."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from launcher import UserError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SAME_SPLIT = "Use the id list of the same split and version."

_SHARDED = re.compile(r"(.+)@(\d+)")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)(?:\.gz)?")
_DATA_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$|-\d+-of-\d+(\.gz)?$|\.npz$")
_SCENARIO_ID = re.compile(r"[\w.-]+")


def as_paths(paths: Paths) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser().absolute() for path in listed]


def find_files(paths: Paths) -> list[Path]:
    """The data files that `paths` stand for, each once, in a fixed order."""
    files = list(dict.fromkeys(file for path in as_paths(paths) for file in _expand(path)))
    if not files:
        raise UserError("No data was given. Name a file, a folder or a glob.")
    return files


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        return _in_folder(path)
    if sharded := _SHARDED.fullmatch(path.name):
        name, count = sharded[1], int(sharded[2])
        return [_existing_shard(path.with_name(f"{name}-{i:05d}-of-{count:05d}"), path) for i in range(count)]
    # gsutil leaves .gstmp files behind when a download is interrupted.
    matches = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
    files = [match for match in matches if match.is_file() and not match.name.endswith(".gstmp")]
    if not matches or not (files or any(match.is_dir() for match in matches)):
        raise UserError(f"No data is at {path}. Correct the path.")
    return files or [file for match in matches if match.is_dir() for file in _in_folder(match)]


def _existing_shard(shard: Path, pattern: Path) -> Path:
    if not shard.is_file():
        raise UserError(f"{pattern} needs {shard.name}, which is missing. Download it, or name the folder instead.")
    return shard


def _in_folder(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if _DATA_NAME.search(name) and name[0] != ".")
    if not names:
        raise UserError(
            f"{folder} holds no .tfrecord or .npz files and is not a prepared folder. "
            "Name the folder of one split, or the files themselves."
        )
    for (name, total), count in Counter(match.groups() for match in map(_SHARD.fullmatch, names) if match).items():
        if count < int(total):
            raise UserError(
                f"{folder} holds {count} of the {int(total)} shards of {name}. Download the rest. "
                f"To use just these, give '{folder}/{name}-*' in place of the folder."
            )
    return [folder / name for name in names]


def read_scenario_ids(path: Path | None) -> frozenset[str] | None:
    """The ids in a list such as the challenge's testing_scenario_ids.txt. None, for no list, stands for every scene."""
    if path is None:
        return None
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the list of scenario ids as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read as a list of scenario ids ({error}). Correct the path.") from None
    for number, line in enumerate(lines, 1):
        if line and not _SCENARIO_ID.fullmatch(line):
            raise UserError(f"{path}, line {number}: {line[:40]!r} is not a scenario id. List one id on each line.")
    ids = [line for line in lines if line]
    if not ids:
        raise UserError(f"{path} lists no scenario ids. List one id on each line.")
    check_ids(ids, None, str(path), "List each id once.")
    return frozenset(ids)


def check_ids(found: Iterable[str], expected: Collection[str] | None, holder: str, fix: str) -> None:
    """Refuses repeated ids and, if `expected` is given, missing or extra ones."""
    counts = Counter(found)
    faults = {"repeated": {name for name, count in counts.items() if count > 1}}
    if expected is not None:
        faults |= {"missing": set(expected) - set(counts), "extra": set(counts) - set(expected)}
    listed = [
        f"{len(ids):,} {fault} ({', '.join(sorted(ids)[:3])}{', ...' if len(ids) > 3 else ''})"
        for fault, ids in faults.items()
        if ids
    ]
    if listed:
        raise UserError(f"Scenario ids in {holder}: {'; '.join(listed)}. {fix}")
