"""Finds a run's newest whole checkpoint, and loads it."""

import errno
import logging
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from launcher.core.nested import from_plain
from launcher.core.parts import Empty, Parts, damage_in_parts
from launcher.core.upgrade import FORMAT, upgraded
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.history import read_history

_FOLDER_ATTRIBUTE = 0x10

log = logging.getLogger(__name__)


def damage_in(path: Path) -> str | None:
    """What is wrong with a checkpoint, or None. It checks the checksums, since torch.load misses a flipped bit."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch would skip a member that is marked as a folder, and leave its tensor as garbage.
                if archive.testzip() or any(member.external_attr & _FOLDER_ATTRIBUTE for member in archive.infolist()):
                    return "a checksum does not match"
            parts = parts_of(path)
        except MemoryError:
            raise
        except pickle.UnpicklingError:
            return "it holds objects other than tensors and plain values, which are not safe to load"
        except Exception as error:  # damage can trip either reader in any way
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the file system's fault, which may pass; only a seek to a garbled offset is the file's
            return f"it is cut short or garbled ({type(error).__name__})"
    return damage_in_parts(path.resolve().parent, parts)


def is_ours(state: Any) -> bool:
    """Whether what a file holds is a checkpoint of launcher, in any format."""
    is_versioned = isinstance(state, dict) and isinstance(state.get("format"), int)
    return is_versioned and ("kind" in state or {"config", "loop"} <= state.keys())


def parts_of(path: Path) -> Parts:
    state = _read(path)
    return state.get("parts", {}) if is_ours(state) else {}


def load_plain(path: Path, mapped: bool = False) -> dict[str, Any]:
    """In today's format. `mapped` tensors are read only when they are used, so they must not outlive the file."""
    state = _read(path, mapped)
    if is_ours(state) and state["format"] > FORMAT:
        raise UserError(f"{path} has format {state['format']}; this launcher reads up to {FORMAT}. Upgrade launcher.")
    return upgraded(state) if is_ours(state) else state


def load(path: Path, mapped: bool = False) -> dict[str, Any]:
    return from_plain(load_plain(path, mapped))


def join_parts(saved: dict[str, Any], folder: Path, wanted: Iterable[str], empty: Empty | None = None) -> None:
    """Puts the parts in their places. `folder` holds the checkpoint. By default, sharded tensors are made whole."""
    if "base" in saved:
        saved["model"].update(load(folder / saved["base"], mapped=True))
    if "shards" in saved:
        from launcher.core import sharded  # slow to import

        values = {key: saved[key] for key in wanted if key in saved}
        saved |= sharded.read_shards(values, folder / saved["shards"], empty or sharded.empty_like_one_of([]))


def _read(path: Path, mapped: bool = True) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def newest_whole(run: Run) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to go on from, or None for a run that has never saved; and the newer ones that are damaged."""
    damaged: dict[Path, str] = {}
    for step in reversed(run.checkpoint_steps()):
        path = run.checkpoint(step)
        if (damage := damage_in(path)) is None:
            _refuse_if_of_another_run(path, run)
            return path, damaged
        log.warning("%s is damaged: %s.", path, damage)
        damaged[path] = damage
    if damaged or read_history(run).saved_step:
        found = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items()) or "the folder is empty"
        raise UserError(
            f"No whole checkpoint is left in {run.checkpoints} ({found}). Restore one, or submit a new run."
        )
    return None, {}


def _refuse_if_of_another_run(path: Path, run: Run) -> None:
    """Raises if another run has saved it. Checkpoints of the first release name no run, and are taken on trust."""
    if run.adoption_mark(path).exists():
        return
    state = _read(path)
    if isinstance(state, dict) and state.get("run") not in (None, run.identity()):
        raise UserError(
            f"{path} was saved by another run. Move it out of {run.checkpoints}. "
            "To start from another run's weights, submit a new run that loads them (train.init_from, for a Job)."
        )


def step_to_resume(run: Run) -> tuple[int | None, list[str]]:
    """That of `newest_whole`, with a remark for `status` on any that were damaged.

    Those are set aside, so that they do not count among the ones kept.
    """
    path, damaged = newest_whole(run)
    for broken in damaged:
        broken.replace(broken.with_suffix(".damaged"))
    step, names = run.checkpoint_steps()[-1] if path else None, ", ".join(broken.name for broken in damaged)
    return step, [f"{names} was damaged, so the run fell back to step {step}."] if damaged else []


def final_weights(run: Run) -> Path:
    """What a script had as it exited, if it had left its loop inside a step. No resume goes on from that."""
    return run.checkpoints / "step-final.pt"
