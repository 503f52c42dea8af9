"""Makes a checkpoint of the registry, writes it in the background, and prunes the old ones once it is durable."""

from __future__ import annotations

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from launcher.config.schema import Checkpoint
from launcher.config.section import Key
from launcher.core.attempt import RankAttempt
from launcher.core.best import Best
from launcher.core.checkpoints import final_weights, other_parts, parts_of
from launcher.core.cuda import Fence, StateCopier, gpus_of
from launcher.core.nested import as_plain, map_tensors, tensors_in
from launcher.core.progress import ProgressReporter
from launcher.core.registry import Registry, Scope, assembled
from launcher.core.upgrade import FORMAT
from launcher.core.world import World
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full, publishing

if TYPE_CHECKING:
    from launcher.core.sharded import Shards, ShardWriter

SHARE_OF_TIME = 0.01  # for recovery checkpoints
SHARE_OF_DISK = 0.1  # of the time, for which the write of one may be in flight
SHARE_BEFORE_VALIDATION = 0.1
MIN_INTERVAL_SECONDS = 2.0
TRIFLE_SECONDS = 0.25


class RecoveryClock:
    """When a recovery checkpoint is worth its cost: that of the last save, and before the first an estimate."""

    def __init__(self, state_bytes: int) -> None:
        self._pause = 0.05  # of the training
        self._write = self._processor = state_bytes / 5e8  # in the background
        self._last_save = time.monotonic()
        self._validation = 0.0

    @property
    def interval(self) -> float:
        return max((self._pause + self._processor) / SHARE_OF_TIME, self._write / SHARE_OF_DISK, MIN_INTERVAL_SECONDS)

    def is_due(self) -> bool:
        """True once: on a GPU, the save comes a step after its vote."""
        if time.monotonic() - self._last_save < self.interval:
            return False
        self._last_save = time.monotonic()
        return True

    def is_due_before_validation(self) -> bool:
        """That save is waited for. It is left out only where it is dear beside the work that it would protect."""
        at_stake = time.monotonic() - self._last_save + self._validation
        return self._pause + self._write <= max(TRIFLE_SECONDS, SHARE_BEFORE_VALIDATION * at_stake)

    def note_pause(self, seconds: float) -> None:
        self._pause, self._last_save = seconds, time.monotonic()

    def note_write(self, seconds: float, processor_seconds: float) -> None:
        self._write, self._processor = seconds, processor_seconds

    def note_validation(self, seconds: float) -> None:
        self._validation = seconds


class Checkpointer:
    """All ranks save together. Each writes its shards, and rank 0 the rest. Training pauses only for a copy.

    An optimizer's state is most of a checkpoint. Where only an update changes it, it is copied during the next forward
    and backward pass, and `before_update` waits for that. One write is in flight at a time.
    """

    def __init__(
        self,
        attempt: RankAttempt,
        world: World,
        registry: Registry,
        progress: ProgressReporter,
        settings: Checkpoint,
        kind: str,
    ) -> None:
        self._attempt, self._run, self._world, self._registry = attempt, attempt.run, world, registry
        self._progress, self._settings, self._kind = progress, settings, kind
        self.best = Best(settings, attempt, world)
        self.clock: RecoveryClock | None = None  # on rank 0, if it keeps recovery checkpoints
        self.is_regular = False  # whether the next save is one that the user has asked for, and not for recovery
        self.without_base: Callable[[dict[str, Any]], dict[str, Any]] = lambda state: state
        self._shard_writer: ShardWriter | None = None
        self._sharded_saves, self._has_failed = 0, threading.Event()
        self._last_save = time.monotonic()
        self._copier, self._all_is_copied = StateCopier(), threading.Event()
        self._all_is_copied.set()
        self._write: futures.Future[None] | None = None

    def begin(self, keeps_recovery: bool) -> None:
        self._last_save = time.monotonic()
        if self._registry.sharded_parameters():
            from launcher.core.sharded import ShardWriter  # slow to import

            self._shard_writer = ShardWriter(self._world, self._has_failed)
        if not self._world.is_first:
            return
        for leftover in (*self._run.checkpoints.glob(".*.partial"), final_weights(self._run)):
            leftover.unlink(missing_ok=True)
        self._prune_recovery()
        if keeps_recovery:
            trained = {each for each in self._registry.parameters() if each.requires_grad}
            size = sum(each.nbytes for each in trained if not torch.nn.parameter.is_lazy(each))
            self.clock = RecoveryClock(3 * size)  # with Adam's two moments

    def is_due(self) -> bool:
        """By rank 0's clocks. It is true once for each save."""
        minutes = self._settings.every_minutes
        if minutes is not None and self._world.is_first and time.monotonic() - self._last_save >= 60 * minutes:
            self._last_save, self.is_regular = time.monotonic(), True
            return True
        return self.clock is not None and self.clock.is_due()

    def save(self, step: int, is_last: bool, is_final: bool) -> None:
        """With `is_last`, nothing changes the state before `wait`, so it needs no copy. A final one is whole."""
        if self._attempt.is_repeating or (self._attempt.steps_before and not step):  # that is the last one's file
            return
        start, is_recovery, self.is_regular = time.monotonic(), not self.is_regular, False
        self.wait()
        state, shards = self._gather(step)
        if not (self._world.is_first or shards):
            return
        state = state if is_final or shards else self.without_base(state)
        entries, tensors = self._registry.entries.values(), tensors_in(state) | (shards.own_parts() if shards else {})
        copied = _under([entry.key for entry in entries if entry.state.is_copy], tensors)
        later = _under([entry.key for entry in entries if entry.changes_only_in_updates and not is_last], tensors)
        now = {key: tensor for key, tensor in tensors.items() if key not in copied and key not in later}
        fence = Fence(gpus_of(tensors.values()))
        copied |= {key: each.detach().cpu() for key, each in now.items()} if is_last else self._copier.copy(now, fence)
        self._all_is_copied.clear()
        store = partial(self._store, state, shards, copied, later, fence, self.best.step, is_recovery)
        self._write = _in_background(store)
        if not is_recovery:
            self._last_save = time.monotonic()
        if self.clock:
            self.clock.note_pause(time.monotonic() - start)

    def try_out(self, step: int) -> None:
        """Raises what a save would. The first real one removes any shards that this writes."""
        self.wait()
        if state := self._with_parts(*self._gather(step)):
            with tempfile.TemporaryFile(dir=self._run.checkpoints) as file:
                torch.save(as_plain(state), file)

    def save_final_weights(self, step: int, result: float | None) -> None:
        """Rank 0's state as a script exits. No other rank waits, and unless it has shards it need not call this."""
        is_best = self.best.judge(step, result)
        if self._attempt.is_repeating or not (self._world.is_first or self._shard_writer):
            return
        shards = self._split(states := self._read(), "final")
        if state := self._with_parts(self._header(step) | assembled(states), shards):
            self._attempt.check_identity()
            with publishing(final_weights(self._run)) as file:
                torch.save(as_plain(state), file)
            if is_best:
                self._link_best(final_weights(self._run))

    def publish_for_survivor(self, step: int, state: dict[str, Any], is_recovery: bool) -> None:
        """From any rank and thread. A checkpoint that the loop has saved meanwhile stays."""
        futures.wait(filter(None, [self._write]))
        try:
            self._publish(self._header(step) | self.without_base(state), is_recovery, may_replace=False)
        except FileExistsError:
            return

    def before_update(self) -> None:
        if not self._all_is_copied.is_set():
            self._all_is_copied.wait()

    def wait(self, has_failed: bool = False) -> None:
        """Waits for the write in flight, and raises its error. A rank that `has_failed` waits little for others."""
        if has_failed:
            self._has_failed.set()
        write, self._write = self._write, None
        if write:
            write.result()

    def raise_if_failed(self) -> None:
        if self._write and self._write.done():
            self.wait()

    def _header(self, step: int) -> dict[str, Any]:
        return {"format": FORMAT, "run": self._attempt.identity, "kind": self._kind, "step": step}

    def _read(self) -> dict[Key, Any]:
        return self._registry.read(
            *(scope for scope in Scope if self._world.is_first or self._shard_writer or scope is not Scope.RUN)
        )

    def _gather(self, step: int) -> tuple[dict[str, Any], Shards | None]:
        """The state is empty except on rank 0. No rank returns before rank 0's last save has pruned the parts."""
        shards = self._split(states := self._read(), self._run.checkpoint(step).stem)
        differences = {"rank_differences": self._registry.gather_differences(states)}
        return self._header(step) | assembled(states) | differences if self._world.is_first else {}, shards

    def _split(self, states: dict[Key, Any], name: str) -> Shards | None:
        if not self._shard_writer:
            return None
        from launcher.core.sharded import split_off_shards

        # A name of its own, so that an earlier checkpoint of this step stays whole until this one replaces it.
        self._sharded_saves += 1
        folder = self._run.checkpoint_parts / f"{name}-{self._attempt.number}-{self._sharded_saves}"
        return split_off_shards(states, folder, self._world)

    def _with_parts(
        self, state: dict[str, Any], shards: Shards | None, copies: Mapping[Key, torch.Tensor] | None = None
    ) -> dict[str, Any]:
        """Writes the shards, or their `copies`. Returns what this rank is to publish, which may be nothing."""
        if not (shards and self._shard_writer):
            return state
        parts = self._shard_writer.write(shards, copies or shards.own_parts())
        return (
            state | {"shards": str(shards.folder.relative_to(self._run.checkpoints)), "parts": parts} if parts else {}
        )

    def _store(
        self,
        state: dict[str, Any],
        shards: Shards | None,
        copied: dict[Key, torch.Tensor],
        later: dict[Key, torch.Tensor],
        fence: Fence,
        best_step: int | None,
        is_recovery: bool,
    ) -> None:
        start, processor_start = time.monotonic(), time.thread_time()
        try:
            copied |= self._copier.copy(later, fence) if later else {}
        finally:
            self._all_is_copied.set()
        try:
            if not (state := self._with_parts(map_tensors(lambda tensor, key: copied[key], state), shards, copied)):
                return
            self._publish(state, is_recovery)
        except Exception as error:
            if not (is_recovery and is_disk_full(error)):
                raise
            self.clock = None  # a quota may fit the user's own checkpoints and no more
            self._progress.remark("The disk or quota had no room for a recovery checkpoint, so none is kept.")
            self._prune_parts()
            return
        self._progress.note_durable(state["step"], is_recovery)
        if clock := self.clock:
            clock.note_write(time.monotonic() - start, time.thread_time() - processor_start)
        self._link_best(None if best_step is None else self._run.checkpoint(best_step))
        self._prune(best_step)
        self._prune_parts()

    def _publish(self, state: dict[str, Any], is_recovery: bool, may_replace: bool = True) -> None:
        """One that a cadence has asked for never becomes a recovery checkpoint."""
        self._attempt.check_identity()
        path, mark = self._run.checkpoint(state["step"]), self._run.recovery_mark(state["step"])
        if is_recovery and not path.exists():
            mark.touch()
        with publishing(path) as file:  # fails if the folder is deleted meanwhile
            torch.save(state, file)
            if not may_replace and path.exists():
                raise FileExistsError(path)
        if not is_recovery:
            mark.unlink(missing_ok=True)

    def _link_best(self, path: Path | None) -> None:
        best = self._run.best_checkpoint
        if path is None or not path.exists():
            if best.is_symlink():  # a file of that name is a script's own
                best.unlink()
            return
        link = best.with_name(".best.partial")
        link.symlink_to(path.name)
        link.replace(best)

    def _prune(self, best_step: int | None) -> None:
        self._prune_recovery()
        for step in self._regular_steps()[: -self._settings.keep]:
            if step != best_step:
                self._run.checkpoint(step).unlink(missing_ok=True)

    def _prune_recovery(self) -> None:
        """Removes the recovery checkpoints, except one that is the newest or the only one to fall back on."""
        steps, regular = self._run.checkpoint_steps(), self._regular_steps()
        for step in steps[: -1 if regular else -2]:
            if step not in regular:
                self._run.checkpoint(step).unlink(missing_ok=True)
                self._run.recovery_mark(step).unlink(missing_ok=True)

    def _prune_parts(self) -> None:
        if not self._run.checkpoint_parts.is_dir():
            return
        needed: list[str] = []
        for path in map((whole := Run(self._run.path)).checkpoint, whole.checkpoint_steps()):  # of all trainings
            try:
                needed += parts_of(path)
            except Exception as error:  # damage can trip torch's reader in any way
                self._progress.remark(f"{path.name} cannot be read ({type(error).__name__}), so no parts are removed.")
                return
        for entry in other_parts(self._run.checkpoint_parts, needed):
            if not entry.is_dir():
                entry.unlink()
            elif not entry.name.startswith(f"final-{self._attempt.number}-"):  # other ranks may be writing those
                shutil.rmtree(entry)

    def _regular_steps(self) -> list[int]:
        return [step for step in self._run.checkpoint_steps() if not self._run.recovery_mark(step).exists()]


def _in_background(work: Callable[[], None]) -> futures.Future[None]:
    """Python would join any other thread before a script's failure is known, while that waits for a dead rank."""
    future = futures.Future[None]()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()
    return future


def _under(keys: list[Key], tensors: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
    return {key: tensor for each in keys for key, tensor in tensors.items() if key[: len(each)] == each}
