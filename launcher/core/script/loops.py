"""The two shapes of a Session's loop in a run: steps, and epochs of batches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from launcher.core.script.epoch import Epoch
from launcher.core.script.objects import is_stateful
from launcher.core.script.random_state import set_random_state
from launcher.core.script.rank import State
from launcher.core.script.state import SessionState
from launcher.core.script.updates import Updates
from launcher.errors import UserError


def numbers(start: int, stop: int | None) -> Iterable[int]:
    return count(start) if stop is None else range(start, stop)


class _Loop:
    def __init__(self, state: SessionState, shape: str) -> None:
        if state.saved_loop and state.saved_loop["shape"] != shape:
            raise UserError(f"This run was saved in session.{state.saved_loop['shape']}(). Use that, or a new run.")
        self.state, self.rank, self.objects = state, state.rank, state.objects
        self.updates = Updates(self.objects.optimizers.values())

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self.updates.watching(), self.state.buckets.watching():
                yield
        finally:
            self.rank.leave_loop()

    def _begin_training(self, total_steps: int | None, collect: Callable[[], State]) -> None:
        self.rank.begin(total_steps, collect)
        self.rank.steer(self.objects.optimizers, self.objects.stateful.values())

    def _restore_random_state(self, generators: Mapping[str, Any]) -> None:
        if self.state.saved_random:
            set_random_state(self.state.saved_random, generators)

    def _count_step(self) -> None:
        self.rank.step += 1
        if self.updates.end_step():
            for name in self.objects.forgotten():
                self.rank.progress.remark(f"The Session was not given {name}, so a resume will start that afresh.")


class StepLoop(_Loop):
    def __init__(self, state: SessionState) -> None:
        super().__init__(state, "steps")

    def steps(self, total: int | None) -> Iterator[int]:
        rank, first = self.rank, self.rank.step
        with self._running():
            self.state.restore_again()
            if self.state.saved_loop:
                for loader in self.objects.loaders.values():
                    loader.state_dict()  # makes a StatefulDataLoader draw its seed now, and not within the step
            self._begin_training(total, self._collect)
            self._restore_random_state(self.objects.generators)
            for step in numbers(first, total):
                yield step
                self._count_step()
                if rank.step != total:
                    rank.after_step(self.updates.is_accumulating)
            rank.finish(save=rank.step > first)

    def _collect(self) -> State:
        return self.state.collect({"shape": "steps"}, self.objects.generators)


class EpochLoop(_Loop):
    """Runs `session.epochs()`. It saves only among an epoch's batches and at the loop's end, so resuming is simple."""

    def __init__(self, state: SessionState, total: int | None) -> None:
        super().__init__(state, "epochs")
        self._total = total
        self._number = state.saved_loop["epoch"] if state.saved_loop else 0
        self._was_saved_at_its_end = bool(state.saved_loop and state.saved_loop["batches_done"] is None)
        self._epoch: Epoch | None = None
        self._batches: Generator[Any, None, None] | None = None

    def epochs(self) -> Iterator[int]:
        rank, state, first = self.rank, self.state, self._number
        with self._running():
            if state.saved_epoch:
                set_random_state(state.saved_epoch["random_at_top"], self.objects.generators)
            if self._was_saved_at_its_end:
                state.restore_again()
                self._restore_random_state(self.objects.generators)
            for number in numbers(first, self._total):
                self._epoch = Epoch(number, self.objects.generators)
                yield number
                self._end_epoch()
            if not rank.has_begun:  # no epoch was left
                rank.begin(rank.step, self._collect)
            rank.finish(save=self._number > first)

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        if self.objects.loaders and not (isinstance(loader, DataLoader) or is_stateful(loader)):
            raise UserError(
                f"session.batches() got a {type(loader).__name__}, which may hide a loader that keeps its own place. "
                "Pass the loader itself, and wrap what session.batches() returns."
            )
        assert self._epoch
        self._batches = self._each_batch(self._epoch, loader)
        return self._batches

    def _each_batch(self, epoch: Epoch, loader: Iterable[Any]) -> Generator[Any, None, None]:
        rank = self.rank
        if rank.has_begun:
            rank.stopwatch.switch("data")
            batches = epoch.start(loader)
            rank.after_step(self.updates.is_accumulating, save=rank.is_save_due_at(epoch.number))
        else:
            batches = self._begin(epoch, loader)
        try:
            for batch in rank.stopwatch.timing(batches):
                if epoch.batches_done == 0:
                    epoch.note_first(batch)
                yield batch
                epoch.batches_done += 1
                self._count_step()
                rank.after_step(self.updates.is_accumulating)
        finally:
            rank.announce_end_of_epoch()

    def _begin(self, epoch: Epoch, loader: Iterable[Any]) -> Iterator[Any]:
        rank, state = self.rank, self.state
        if not self._was_saved_at_its_end:
            state.restore_again()  # the lines above the inner loop have just run a second time
        if state.saved_epoch:
            batches = epoch.resume(loader, state.saved_epoch, rank.progress.tick)
            self._restore_random_state(epoch.generators)
        else:
            batches = epoch.start(loader)
        if any(rank.peers.gather(epoch.gave_other_batches)):
            rank.progress.remark(
                f"The loader began epoch {epoch.number} with another batch than before, so the run will differ from "
                "an undisturbed one. It has persistent workers, or randomness that the Session was not given."
            )
        if state.saved_loop and state.saved_loop["batches_done"] and not state.saved_epoch:
            rank.progress.remark(f"On another number of ranks, epoch {epoch.number} starts again.")
        self._begin_training(self._total_steps(epoch, loader), self._collect)
        return batches

    def _end_epoch(self) -> None:
        if self._batches:
            self._batches.close()  # after `break`, if something still holds it
        self._epoch, self._batches = None, None
        self._number += 1
        if self.rank.has_begun:
            self.rank.announce_end_of_epoch()
            if self.updates.has_updated_in_this_step:  # and then left by `break`
                self._count_step()
            self.rank.after_epoch()

    def _total_steps(self, epoch: Epoch, loader: Iterable[Any]) -> int | None:
        if self._total is not None and isinstance(loader, Sized):
            with suppress(TypeError):  # a DataLoader over a stream
                return self.rank.step - epoch.batches_done + (self._total - epoch.number) * len(loader)
        return None

    def _collect(self) -> State:
        epoch = self._epoch
        loop = {"shape": "epochs", "epoch": self._number, "batches_done": epoch.batches_done if epoch else None}
        if epoch is None:
            return self.state.collect(loop, self.objects.generators)
        return self.state.collect(loop, epoch.generators, epoch.state())
