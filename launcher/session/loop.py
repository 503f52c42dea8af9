"""The two shapes of a Session's loop in a run: steps, and epochs of batches."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.loop_variables import LoopVariables
from launcher.core.modes import Modes
from launcher.core.nested import as_plain
from launcher.core.objects import Objects
from launcher.core.optimizers import state_of_some
from launcher.core.random_state import get_random_state, random_state, set_random_state
from launcher.core.registry import Scope, State, is_stateful
from launcher.core.script import ScriptRank
from launcher.core.wrappers import Wrappers, collections_so_far
from launcher.data.feed import Feed
from launcher.data.loaders import Loaders
from launcher.data.workers import StatefulWorkers, has_stateful_workers
from launcher.errors import UserError


def numbers(start: int, stop: int | None) -> Iterable[int]:
    return count(start) if stop is None else range(start, stop)


class Loop:
    """A Session's loop in a run. Making it restores the objects from the newest checkpoint."""

    def __init__(self, rank: ScriptRank, objects: Objects) -> None:
        self._rank, self._objects = rank, objects
        self._modes, self._buckets = Modes(objects.modules), DdpBuckets(objects.given)
        self._updates = objects.updates
        self._shape, self._number = "steps", 0
        # Before the data, since it may hold an iterator for a step longer.
        self._variables = LoopVariables(rank, objects)
        self._data = Loaders(rank, objects.generators.values())
        self._feed: Feed | None = None
        self._top: dict[str, Any] | None = None  # of this epoch, for the script's lines above its inner loop
        self._batches: Generator[Any, None, None] | None = None
        self._register()
        saved = rank.load()
        self._saved_loop: dict[str, Any] | None = saved.get("loop")  # None for a run that has never saved
        self._first_counts: dict[str, dict[str, Any]] = saved.get("wrappers", {})
        self._saved_random: dict[str, Any] | None = None  # these two are None on another number of ranks too
        self._saved_top: dict[str, Any] | None = None
        if saved:
            self._check(saved)
        rank.restore()
        if rank.has_same_ranks:
            self._saved_random = rank.saved_value("random")
            self._saved_top = rank.saved_value("epoch")

    def _register(self) -> None:
        rank, objects = self._rank, self._objects
        objects.register(rank)
        loaders = {name: each for name, each in objects.loaders.items() if has_stateful_workers(each)}
        workers = {name: StatefulWorkers.of(each) for name, each in loaders.items()}
        rank.register("workers", state_of_some(workers), Scope.PER_RANK)
        rank.register("modes", State(self._modes.state_dict, is_copy=True), Scope.PER_RANK)
        rank.register("buckets", self._buckets.state(), Scope.FIRST_RANK)
        if self._updates.has_several:
            rank.register("gradients", self._updates, Scope.PER_RANK)
        rank.register("loop", State(self._position, is_copy=True), Scope.REPLICATED)
        rank.register("wrappers", State(lambda: self._first_counts, is_copy=True), Scope.FIRST_RANK)
        rank.register("random", random_state(lambda: objects.generators), Scope.PER_RANK)
        rank.register("epoch", State(lambda: self._top, is_copy=True), Scope.PER_RANK)
        rank.is_accumulating, rank.close_loop = self._updates.is_accumulating, self._leave

    def _position(self) -> dict[str, Any]:
        if self._shape == "steps":
            return {"shape": "steps"}
        return {"shape": "epochs", "epoch": self._number, "batches_done": self._feed and self._feed.done}

    def steps(self, total: int | None) -> Iterator[int]:
        self._take_shape("steps")
        return self._each_step(total)

    def epochs(self, total: int | None) -> Iterator[int]:
        """It saves only among an epoch's batches and at the loop's end, so resuming is simple."""
        self._take_shape("epochs")
        self._total, self._number = total, self._saved_loop["epoch"] if self._saved_loop else 0
        self._was_saved_at_its_end = bool(self._saved_loop and self._saved_loop["batches_done"] is None)
        return self._each_epoch()

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        if self._objects.loaders and not (isinstance(loader, DataLoader) or is_stateful(loader)):
            raise UserError(
                f"session.batches() got a {type(loader).__name__}, which may hide a loader that keeps its own place. "
                "Pass the loader itself, and wrap what session.batches() returns."
            )
        self._batches = self._each_batch(loader, collections_so_far())
        return self._batches

    def _each_step(self, total: int | None) -> Iterator[int]:
        rank, first = self._rank, self._rank.step
        with self._running():
            self._variables.begin(self._mind_wrappers("steps", first))
            self._variables.refuse_outer_loops()
            self._variables.wind_iterators()
            self._restore_again()
            for name in self._objects.loaders if self._saved_loop else ():
                self._objects.states[name].read()  # so a StatefulDataLoader draws its seed now, and not in the step
            self._data.resume()
            self._variables.restore()
            self._begin(total)
            self._restore_random_state()
            for step in numbers(first, total):
                yield step
                self._data.end_step()
                self._count_step()
                if rank.step != total:
                    self._end_step()
            self._variables.check_at_end()
            rank.end_loop(save=rank.step > first)

    def _each_epoch(self) -> Iterator[int]:
        rank, first, generators = self._rank, self._number, self._objects.generators
        with self._running():
            self._mind_wrappers("epochs", first)
            self._variables.begin({})
            if self._saved_top:
                set_random_state(self._saved_top["random_at_top"], generators)
            self._variables.restore_as_at_top(self._rank.saved.get("epoch"), self._was_saved_at_its_end)
            if self._was_saved_at_its_end:
                self._restore_again()
                self._data.resume()
                self._restore_random_state()
            for number in numbers(first, self._total):
                self._top = {
                    "random_at_top": as_plain(get_random_state(generators)),
                    "variables": self._variables.copy(),
                }
                yield number
                self._end_epoch()
            if not rank.has_begun:  # no epoch was left
                rank.begin(rank.step)
            self._variables.check_at_end()
            rank.end_loop(save=self._number > first)

    def _each_batch(self, loader: Iterable[Any], collections: list[int]) -> Generator[Any, None, None]:
        rank = self._rank
        self._variables.enter_batches()
        if rank.has_begun:
            self._mind_wrappers("batches", 0, collections)
            rank.stopwatch.switch("data")
            self._feed = self._data.batches(loader)
            self._end_step(self._number, f"epoch {self._number}")
        else:
            self._feed = self._begin_in_epoch(loader)
        try:
            for batch in rank.stopwatch.timing(self._feed):
                yield batch
                self._count_step()
                self._end_step()
        finally:
            self._variables.leave_batches()
            rank.announce_end_of_epoch()

    def _begin_in_epoch(self, loader: Iterable[Any]) -> Feed:
        if not self._was_saved_at_its_end:
            self._restore_again()  # the lines above the inner loop have just run a second time
            self._data.resume()
        elif self._data.is_new(loader):
            self._data.forget()
        feed = self._data.batches(loader)
        self._mind_wrappers("batches", feed.done)
        if not self._was_saved_at_its_end:
            self._variables.wind_iterators()  # after the feed, which may have read them again
            self._variables.restore()
            self._restore_random_state()
        self._begin(self._total_steps(loader, feed.done))
        return feed

    def _mind_wrappers(self, what: str, done: int, collections: list[int] | None = None) -> Mapping[str, Iterator[Any]]:
        """In the first call for an item. Returns what is zipped with it."""
        wrappers = Wrappers(collections)
        if done:
            wrappers.count_on(self._first_counts.get(what, {}), done, what)
        else:
            self._first_counts = self._first_counts | {what: wrappers.counts()}
        return wrappers.zipped()

    def _end_epoch(self) -> None:
        if self._batches:
            self._batches.close()  # after `break`, if something still holds it
        self._data.end()
        self._top = self._feed = self._batches = None
        self._number += 1
        if self._rank.has_begun:
            self._rank.announce_end_of_epoch()
            if self._updates.has_updated_in_this_step:  # and then left by `break`
                self._count_step()
            self._rank.end_epoch()

    def _total_steps(self, loader: Iterable[Any], done: int) -> int | None:
        if self._total is not None and isinstance(loader, Sized):
            with suppress(TypeError):  # a DataLoader over a stream
                return self._rank.step - done + (self._total - self._number) * len(loader)
        return None

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self._updates.watching(), self._buckets.watching():
                yield
        finally:
            self._leave()

    def _leave(self) -> None:
        self._top = self._feed = None
        self._rank.leave_loop(self._rank.step + self._updates.has_updated_in_this_step)
        self._data.close()
        self._variables.close()

    def _begin(self, total_steps: int | None) -> None:
        self._rank.begin(total_steps)
        self._objects.steer(self._rank)

    def _count_step(self) -> None:
        self._rank.step += 1
        self._variables.after_step(self._feed and self._feed.source)
        if self._updates.end_step():
            for name in self._objects.forgotten():
                self._rank.progress.remark(f"The Session was not given {name}, so a resume will start that afresh.")
        self._objects.unsaved_optimizers.check(self._updates.updated)

    def _end_step(self, epoch: int | None = None, moment: str = "step") -> None:
        self._rank.end_step(epoch, None if self._updates.may_be_accumulating() else moment)

    def _restore_again(self) -> None:
        """Undoes what the script has repeated on the objects above its loop."""
        if self._saved_loop:
            self._rank.reload()
            self._rank.restore()
            self._modes.load_state_dict(self._rank.saved["modes"])

    def _restore_random_state(self) -> None:
        if self._saved_random:
            set_random_state(self._saved_random, self._objects.generators)

    def _take_shape(self, shape: str) -> None:
        if self._saved_loop and self._saved_loop["shape"] != shape:
            raise UserError(f"This run was saved in session.{self._saved_loop['shape']}(). Use that, or a new run.")
        self._shape = shape

    def _check(self, saved: Mapping[str, Any]) -> None:
        rank, objects = self._rank, self._objects
        path, before, now = rank.run.checkpoint(rank.step), len(saved["rank_differences"]), rank.world.size
        if saved["objects"].keys() != objects.states.keys():
            held, given = (", ".join(sorted(names)) or "nothing" for names in (saved["objects"], objects.states))
            raise UserError(
                f"{path} holds {held}, but the Session was given {given}. "
                "Give it the same names as before, or start a new run."
            )
        if before == now:
            return
        # All get rank 0's objects, which a loader or an optimizer's shard cannot use.
        differing = {key[1] for own in saved["rank_differences"] for key, _ in own if key[0] == "objects"}
        if bound := sorted({*objects.loaders, *(differing & objects.optimizers.keys())}):
            raise UserError(
                f"{path} holds {' and '.join(bound)} for each of {before} ranks, which cannot be "
                f"shared among {now}. Resume on {before} ranks."
            )
        lost = sorted(differing - objects.modules.keys())
        rank.progress.remark(
            f"The run went from {before} to {now} ranks, so its random state was not restored."
            + (f" All ranks got rank 0's {' and '.join(lost)}." if lost else "")
        )
