"""Writes checkpoints in the background, and prunes the old ones once a newer one is durable."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any

import torch

from launcher.runs.directory import Run
from launcher.runs.files import publishing
from launcher.session.checkpoints import FORMAT, parts_of
from launcher.session.identity import check_identity
from launcher.session.parts import remove_other_parts
from launcher.session.plain_state import StateCopier, as_plain


class CheckpointWriter:
    """Training pauses only for a copy of the weights. One write is in flight at a time.

    The optimizers' state is most of a checkpoint, and only an update changes it. So the key `optimizers` is copied
    during the next forward and backward pass, and `before_update` waits for that.
    """

    def __init__(
        self, run: Run, identity: str | None, keep: int, device: torch.device, on_durable: Callable[[int], None]
    ) -> None:
        self._run, self._identity = run, identity
        self._keep, self._device, self._on_durable = keep, device, on_durable
        self._copier = StateCopier()
        self._optimizers_are_copied = threading.Event()
        self._optimizers_are_copied.set()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        for leftover in run.checkpoints.glob(".*.partial"):
            leftover.unlink()

    def save(self, state: dict[str, Any], best_step: int | None = None, is_last: bool = False) -> None:
        """With `is_last`, nothing will change the state before `wait`, so tensors on the CPU need no copy."""
        self.wait()
        copy = as_plain if is_last else self._copier.copy
        copied = copy({"format": FORMAT, "run": self._identity, **state, "optimizers": None})
        self._optimizers_are_copied.clear()
        self._write = self._thread.submit(self._store, copied, state.get("optimizers"), copy, best_step)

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

    def _store(self, state: dict[str, Any], optimizers: Any, copy: Callable[..., Any], best_step: int | None) -> None:
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                state["optimizers"] = copy(optimizers, ("optimizers",))
        finally:
            self._optimizers_are_copied.set()
        check_identity(self._run, self._identity)
        with publishing(self._run.checkpoint(state["step"])) as file:  # fails if the folder is deleted meanwhile
            torch.save(state, file)
        self._on_durable(state["step"])
        self._link_best(best_step)
        self._prune(best_step)

    def _link_best(self, step: int | None) -> None:
        best = self._run.checkpoints / "best.pt"
        if step is None or not self._run.checkpoint(step).exists():
            best.unlink(missing_ok=True)
            return
        link = best.with_name(".best.partial")
        link.symlink_to(self._run.checkpoint(step).name)
        link.replace(best)

    def _prune(self, best_step: int | None) -> None:
        for step in self._run.checkpoint_steps()[: -self._keep]:
            if step != best_step:
                self._run.checkpoint(step).unlink(missing_ok=True)
        if self._run.checkpoint_parts.is_dir():
            with suppress(Exception):  # while an older checkpoint cannot be read, all parts stay
                needed = [
                    name for step in self._run.checkpoint_steps() for name in parts_of(self._run.checkpoint(step))
                ]
                remove_other_parts(self._run.checkpoint_parts, needed)
