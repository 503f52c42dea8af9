"""Checkpoints: written in the background, verified when read, pruned once a newer one is durable."""

import copy
import errno
import logging
import pickle
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.config.section import Key, dotted
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import publishing
from launcher.runs.history import read_history

FORMAT = 1

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FOLDER_ATTRIBUTE = 0x10

log = logging.getLogger(__name__)


class CheckpointWriter:
    """Training pauses only for a copy of the weights. One write is in flight at a time.

    The optimizers' state is most of a checkpoint, and only an update changes it. So it is copied during the next
    forward and backward pass, and `before_update` waits for that.
    """

    def __init__(self, run: Run, keep: int, device: torch.device, on_durable: Callable[[int], None]) -> None:
        self._run, self._keep, self._device, self._on_durable = run, keep, device, on_durable
        self._is_last = False
        self._optimizers_are_copied = threading.Event()
        self._optimizers_are_copied.set()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        self._buffers: dict[Key, torch.Tensor] = {}  # reused, since fresh memory is most of a copy's cost
        for leftover in run.checkpoints.glob(".*.partial"):
            leftover.unlink()

    def save(self, state: dict[str, Any], best_step: int | None = None, is_last: bool = False) -> None:
        """With `is_last`, nothing will change the state before `wait`, so tensors on the CPU need no copy."""
        self.wait()
        self._is_last = is_last
        optimizers = state["optimizers"]
        copied = self._copy({"format": FORMAT, **state, "optimizers": None}, ())
        _finish_copies(self._device)
        self._optimizers_are_copied.clear()
        self._write = self._thread.submit(self._store, copied, optimizers, best_step)

    def before_update(self) -> None:
        if not self._optimizers_are_copied.is_set():
            self._optimizers_are_copied.wait()

    def wait(self) -> None:
        """Raises the error of a write that failed."""
        write, self._write = self._write, None
        if write:
            write.result()

    def check(self) -> None:
        if self._write and self._write.done():
            self.wait()

    def _copy(self, value: Any, key: Key) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or (self._is_last and value.is_cpu):
                return value.detach().to("cpu", copy=not self._is_last)
            buffer = self._buffers.get(key)
            if buffer is None or buffer.shape != value.shape or buffer.dtype != value.dtype:
                buffer = self._buffers[key] = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
            return buffer.copy_(value.detach(), non_blocking=True)
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, dict):
            # Only these three kinds load safely. A copy keeps the versions that a state dict carries.
            result = copy.copy(value) if type(value).__name__ in ("OrderedDict", "Counter") else {}
            for name, item in value.items():
                result[self._copy(name, key)] = self._copy(item, (*key, name))
            return result
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(self._copy(item, (*key, index)) for index, item in enumerate(value))
        raise UserError(
            f"{dotted(key)} is a {type(value).__name__}, which a checkpoint cannot hold safely. "
            "Keep state in tensors, numbers, text, lists and dicts."
        )

    def _store(self, state: dict[str, Any], optimizers: dict[str, Any], best_step: int | None) -> None:
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                state["optimizers"] = self._copy(optimizers, ("optimizers",))
                _finish_copies(self._device)
        finally:
            self._optimizers_are_copied.set()
        with publishing(self._run.checkpoint(state["step"])) as file:
            torch.save(state, file)
        self._on_durable(state["step"])
        if best_step is not None and self._run.checkpoint(best_step).exists():
            link = self._run.checkpoints / ".best.partial"
            link.symlink_to(self._run.checkpoint(best_step).name)
            link.replace(self._run.checkpoints / "best.pt")
        for step in self._run.checkpoint_steps()[: -self._keep]:
            if step != best_step:
                self._run.checkpoint(step).unlink(missing_ok=True)


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def damage_in(path: Path) -> str | None:
    """torch.load takes a flipped bit without a word; the checksums in the archive notice it."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch would skip a member that is marked as a folder, and leave its tensor as garbage.
                if archive.testzip() or any(member.external_attr & _FOLDER_ATTRIBUTE for member in archive.infolist()):
                    return "a checksum does not match"
            torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except MemoryError:
            raise
        except pickle.UnpicklingError:
            return "it holds objects other than tensors and plain values, which are not safe to load"
        except Exception as error:  # damage can trip either reader in any way
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the file system's fault, which may pass; only a seek to a garbled offset is the file's
            return f"it is cut short or garbled ({type(error).__name__})"
    return None


def load(path: Path) -> dict[str, Any]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if (
        isinstance(state, dict)
        and isinstance(state.get("format"), int)
        and "loop" in state
        and state["format"] > FORMAT
    ):
        raise UserError(f"{path} has format {state['format']}; this launcher reads up to {FORMAT}. Upgrade launcher.")
    return state


def newest_whole(run: Run) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to go on from, or None for a run that has never saved; and the newer ones that are damaged."""
    damaged: dict[Path, str] = {}
    for step in reversed(run.checkpoint_steps()):
        path = run.checkpoint(step)
        if (damage := damage_in(path)) is None:
            return path, damaged
        log.warning("%s is damaged: %s.", path, damage)
        damaged[path] = damage
    if damaged or read_history(run).saved_step:
        found = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items()) or "the folder is empty"
        raise UserError(
            f"No whole checkpoint is left in {run.checkpoints} ({found}). Restore one, or submit a new run."
        )
    return None, {}


def checkpoint_to_resume(run: Run) -> tuple[Path | None, list[str]]:
    """As `newest_whole`, with the damaged ones set aside so that they do not count among those kept."""
    path, damaged = newest_whole(run)
    for broken in damaged:
        broken.replace(broken.with_suffix(".damaged"))
    return path, [broken.name for broken in damaged]
