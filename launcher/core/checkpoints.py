"""Finds a run's newest whole checkpoint, verifies it and its parts, and loads it.

Besides the keys in docs/formats.md, every checkpoint has:

    run, kind           the run's identity, unless it has none; the way in that has written it
    rank_differences    for each rank, a list of (keys, value): what it has in place of rank 0's state
    best, metrics       the goal of checkpoint.best with its best value and step; logged values not yet written

A Job's has no global generator, and no position in a dataset with indices: both follow from the seed and the step.

    scaler, loop        the GradScaler's state; whether a validation is due, an early end, and the last results
    progress, data      the run's length; the training set's size, a digest of three samples, and its files
    parameters, modes   what the job has frozen, unfrozen, made, tied or removed; modules whose mode has changed
    group_members       the names in each optimizer
    attributes          the changed attributes of the job and its callbacks, and globals of its code
    generators, dataset the job's own random generators; those of its datasets, and what hooks have set in them
    feed                a stream's position, or whether the shuffle is computed
    weight_per_sample   the scale of `Output.weight` in the run's first batches
    averages, evaluated which callbacks hold an average; the weights that a schedule-free optimizer evaluates with
    torch, unsaved, base_at_start
                        for the checks at a resume: torch's version, what hooks have set in datasets and is not
                        saved, and a digest of the frozen base

A script's:

    random, buckets     the random generators, with cuDNN's for RNNs; the order of DDP's gradients
    data, workers       the place in each loader; for a Session, the generators of a stateful loader's workers
    steps_before        the steps of the command's earlier trainings. The file's name counts them, and `step` does not
  a Session's
    loop, epoch         the epoch and batch; the random state and small variables that the epoch began with
    variables           each changed one by its owner and name; what could not be saved, and the flags that stand for it
    iterators, wrappers where each iterator began and stands; where an `enumerate`, `islice` or `zip` around it began
    pipelines           for each generator around a loader, a digest of its variables, or that it keeps state
    modes, gradients    what is frozen or in eval mode; the gradients of optimizers that have not stepped
  a callback's
    replay              changed attributes, modes and counters: now, and before each epoch's start that a resume
                        repeats; the objects that it cannot make again; whether DDP sends its buffers
    fit or training     the sums of logged values, the optimizers' groups, and weights that the library leaves out
    should_stop, is_between_epochs, output
                        where Lightning's loop was; what the Trainer's `train()` has returned, or None

In place of a sharded tensor stands a dict with its `shape`, `dtype`, `layout` and, under `__launcher_shards__`, its key
in the folder of shards. Parts are written before their checkpoint, and removed once none refers to them.
"""

import errno
import logging
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import torch

from launcher.core.attempt import ALL_STEPS
from launcher.core.nested import from_plain, tensors_in
from launcher.core.upgrade import FORMAT, upgraded
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.history import read_history

Parts = dict[str, int]  # each file's checksum, by its path below the checkpoints' folder

Empty = Callable[[dict[str, Any]], Any]  # makes a tensor for a sharded one's mark, which has its `shape` and `dtype`
_BLOCK_BYTES = 2**22

_FOLDER_ATTRIBUTE = 0x10

log = logging.getLogger(__name__)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = google_crc32c.extend(value, block)
    return value


def damage_in_parts(folder: Path, parts: Mapping[str, int]) -> str | None:
    for name, expected in parts.items():
        if not (folder / name).is_file():
            return f"its part {name} is missing"
        if checksum(folder / name) != expected:
            return f"the checksum of its part {name} does not match"
    return None


def other_parts(folder: Path, needed: Iterable[str]) -> list[Path]:
    """The entries of `folder` that none of the `needed` parts lies in."""
    kept = {Path(name).parts[1] for name in needed}
    return sorted(entry for entry in folder.iterdir() if entry.name not in kept)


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


def newest_whole(run: Run, steps: range = ALL_STEPS) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to go on from, or None for a run that has never saved; and the newer ones that are damaged.

    If the run is known to have saved one of these `steps`, there must be one.
    """
    damaged: dict[Path, str] = {}
    for step in reversed(run.checkpoint_steps()):
        path = run.checkpoint(step)
        if (damage := damage_in(path)) is None:
            _refuse_if_of_another_run(path, run)
            return path, damaged
        log.warning("%s is damaged: %s.", path, damage)
        damaged[path] = damage
    if damaged or read_history(run).saved_step in steps:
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


def step_to_resume(run: Run, steps: range = ALL_STEPS) -> tuple[int | None, list[str]]:
    """That of `newest_whole`, with a remark for `status` on any that were damaged.

    Those are set aside, so that they do not count among the ones kept.
    """
    path, damaged = newest_whole(run, steps)
    for broken in damaged:
        broken.replace(broken.with_suffix(".damaged"))
    step, names = run.checkpoint_steps()[-1] if path else None, ", ".join(broken.name for broken in damaged)
    return step, [f"{names} was damaged, so the run fell back to step {step}."] if damaged else []


def final_weights(run: Run) -> Path:
    """What a script had as it exited, if it had left its loop inside a step. No resume goes on from that."""
    return run.checkpoints / "step-final.pt"


class MappedCheckpoints:
    """Remembers the tensors that it has mapped, since restoring keeps some, such as an optimizer's on the CPU.

    A node's ranks share the mapped pages, but a tensor that stayed mapped would hold a pruned file on the disk.
    """

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[torch.Tensor]] = []

    def load(self, path: Path) -> dict[str, Any]:
        state = load_plain(path, mapped=True)
        tensors = tensors_in(state).values()
        self._tensors += [weakref.ref(tensor) for tensor in tensors if tensor.layout == torch.strided]
        return state

    def release(self) -> None:
        """Gives the tensors that were kept memory of their own. Or the file would take up the disk once pruned."""
        while self._tensors:
            if (tensor := self._tensors.pop()()) is not None and tensor.is_cpu:
                _move_to_own_memory(tensor)


def _move_to_own_memory(tensor: torch.Tensor) -> None:
    mapped, place = weakref.ref(tensor.untyped_storage()), (tensor.storage_offset(), tensor.shape, tensor.stride())
    tensor.data = tensor.detach().clone()
    if (shared := mapped()) is not None:  # it has a view, which must go on seeing the same numbers
        tensor.data = tensor.new_empty(0).set_(shared, *place)
