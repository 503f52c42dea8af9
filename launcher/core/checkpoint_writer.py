"""Writes checkpoints in the background, and prunes the old ones once a newer one is durable."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch

from launcher.core.checkpoints import FORMAT, parts_of
from launcher.core.identity import check_identity
from launcher.core.parts import remove_other_parts
from launcher.core.plain_state import StateCopier, as_plain
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full, publishing


class Written(NamedTuple):
    step: int
    is_recovery: bool
    seconds: float
    processor_seconds: float


def publish(run: Run, identity: str | None, state: dict[str, Any], is_recovery: bool) -> None:
    """Writes plain `state` as its step's checkpoint. One that a cadence has asked for never becomes a recovery one."""
    check_identity(run, identity)
    path, mark = run.checkpoint(state["step"]), run.recovery_mark(state["step"])
    if is_recovery and not path.exists():
        mark.touch()
    with publishing(path) as file:  # fails if the folder is deleted meanwhile
        torch.save({"format": FORMAT, "run": identity} | state, file)
    if not is_recovery:
        mark.unlink(missing_ok=True)


class CheckpointWriter:
    """Training pauses only for a copy of the weights. One write is in flight at a time.

    The optimizers' state is most of a checkpoint, and only an update changes it. So the key `optimizers` is copied
    during the next forward and backward pass, and `before_update` waits for that.
    """

    def __init__(
        self, run: Run, identity: str | None, keep: int, device: torch.device, on_durable: Callable[[Written], None]
    ) -> None:
        self._run, self._identity = run, identity
        self._keep, self._device, self._on_durable = keep, device, on_durable
        self._copier = StateCopier()
        self._optimizers_are_copied = threading.Event()
        self._optimizers_are_copied.set()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        for leftover in run.checkpoints.glob(".*.partial"):
            leftover.unlink(missing_ok=True)
        self._prune_recovery()
        self.has_room_for_recovery = True

    def save(
        self, state: dict[str, Any], best_step: int | None = None, is_last: bool = False, is_recovery: bool = False
    ) -> None:
        """Starts writing `state`. With `is_last`, nothing changes it before `wait`, so CPU tensors need no copy."""
        self.wait()
        copy = as_plain if is_last else self._copier.copy
        copied = copy({**state, "optimizers": None})
        self._optimizers_are_copied.clear()
        self._write = self._thread.submit(self._store, copied, state.get("optimizers"), copy, best_step, is_recovery)

    def before_update(self) -> None:
        if not self._optimizers_are_copied.is_set():
            self._optimizers_are_copied.wait()

    def wait(self) -> None:
        """Waits for the write in flight, and raises its error if it has failed."""
        write, self._write = self._write, None
        if write:
            write.result()

    def raise_if_failed(self) -> None:
        if self._write and self._write.done():
            self.wait()

    def _store(
        self, state: dict[str, Any], optimizers: Any, copy: Callable[..., Any], best_step: int | None, is_recovery: bool
    ) -> None:
        start, processor_start = time.monotonic(), time.thread_time()
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                state["optimizers"] = copy(optimizers, ("optimizers",))
        finally:
            self._optimizers_are_copied.set()
        try:
            publish(self._run, self._identity, state, is_recovery)
        except Exception as error:
            if not (is_recovery and is_disk_full(error)):
                raise
            self.has_room_for_recovery = False  # a quota may fit the user's own checkpoints and no more
            return
        self._on_durable(
            Written(state["step"], is_recovery, time.monotonic() - start, time.thread_time() - processor_start)
        )
        self._link_best(best_step)
        self._prune(best_step)

    def _link_best(self, step: int | None) -> None:
        best = self._run.best_checkpoint
        if step is None or not self._run.checkpoint(step).exists():
            if best.is_symlink():  # a file of that name is a script's own
                best.unlink()
            return
        link = best.with_name(".best.partial")
        link.symlink_to(self._run.checkpoint(step).name)
        link.replace(best)

    def _prune(self, best_step: int | None) -> None:
        self._prune_recovery()
        for step in self._regular_steps()[: -self._keep]:
            if step != best_step:
                self._run.checkpoint(step).unlink(missing_ok=True)
        if self._run.checkpoint_parts.is_dir():
            with suppress(Exception):  # while an older checkpoint cannot be read, all parts stay
                needed = [
                    name for step in self._run.checkpoint_steps() for name in parts_of(self._run.checkpoint(step))
                ]
                remove_other_parts(self._run.checkpoint_parts, needed)

    def _prune_recovery(self) -> None:
        """Removes the recovery checkpoints, except one that is the newest or the only one to fall back on."""
        steps, regular = self._run.checkpoint_steps(), self._regular_steps()
        for step in steps[: -1 if regular else -2]:
            if step not in regular:
                self._run.checkpoint(step).unlink(missing_ok=True)
                self._run.recovery_mark(step).unlink(missing_ok=True)

    def _regular_steps(self) -> list[int]:
        return [step for step in self._run.checkpoint_steps() if not self._run.recovery_mark(step).exists()]
