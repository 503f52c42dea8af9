"""A loader's place in its data over all passes, and the iterator that a script gets for one of them."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

from torch.utils.data import DataLoader, IterableDataset

from launcher.core.registry import is_stateful
from launcher.data import workers
from launcher.data.held import Held, Values, counters, epochs, moved
from launcher.data.passes import Pass, Saved, length_of
from launcher.data.trail import OtherItems
from launcher.errors import UserError


def prepared_kinds() -> tuple[type, ...]:
    """Accelerate's loaders: one that each rank reads for itself, and one that rank 0 reads for all."""
    module = sys.modules.get("accelerate.data_loader")
    return (module.DataLoaderShard, module.DataLoaderDispatcher) if module else ()


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if issubclass(type(loader), prepared_kinds()) else loader


def can_follow(loader: Any) -> bool:
    return workers.has_plain_iterators(base_of(loader)) and not is_stateful(base_of(loader))


def description_of(loader: Any) -> str:
    """By which a later attempt knows it again."""
    kind, length = type(loader.dataset).__name__, length_of(loader.dataset)
    is_prepared = base_of(loader) is not loader
    return f"the {'prepared ' * is_prepared}loader of {kind}" + ("" if length is None else f" ({length} samples)")


def held_by(loader: Any) -> Held:
    if not isinstance(base := base_of(loader), DataLoader):
        return Held({"loader": loader}, ["loader"])
    roots = {name: getattr(base, name) for name in ("dataset", "collate_fn", "sampler", "batch_sampler")}
    counting = ["sampler", "batch_sampler", *["dataset"] * isinstance(base.dataset, IterableDataset)]
    held = Held(roots | {"loader": SimpleNamespace(generator=base.generator)}, counting)
    if base is not loader:
        held.add_counter("loader.iteration", vars(loader), "iteration")
    return held


class Place:
    """It does not keep its loader alive, whose workers end with it."""

    def __init__(self, name: str, loader: Any, site: str, firsts: dict[str, Values], tick: Callable[[], object]):
        """`firsts` has, by name, the counters as the run first saw them. A loader may be made anew for each pass."""
        self.name, self.site, self.held, self.tick = name, site, held_by(loader), tick
        self.passes, self.is_fed, self.is_restored = 0, False, False
        self.taken = 0  # batches, in this step
        self.last: Batches | None = None  # without its iterator, once the script has dropped it
        self.open: list[Batches] = []
        self.source: Any = None  # one that is no DataLoader
        self.restored_epochs: Values = {}  # that the script had set otherwise
        self._firsts = firsts
        self.has_lasting_workers = can_follow(loader) and loader.persistent_workers
        firsts.setdefault(name, counters(self.held.read()))

    @property
    def first(self) -> Values:
        return self._firsts[self.name]

    def state(self) -> dict[str, Any]:
        last = self.last if self.has_lasting_workers and self.last not in self.open else None
        return {
            "site": self.site,
            "passes": self.passes,
            "first": self._firsts[self.name],
            "now": self.held.read(),
            "open": [each.state() for each in self.open if each.current],
            "last": last and last.state(),
        }

    def take_over(self, saved: Saved, has_same_ranks: bool) -> None:
        self.passes, self.site, self.is_restored = saved["passes"], saved["site"], True
        if has_same_ranks:
            self._firsts[self.name] = saved["first"]

    def restore(self, saved: Saved, has_same_ranks: bool) -> None:
        self.held.restore(moved(saved["now"], self.first) if has_same_ranks else epochs(saved["now"]))

    def check_epochs(self) -> None:
        """Before a new pass. The script must count on from the epoch that a resume has restored."""
        now, restored, self.restored_epochs = self.held.read(), self.restored_epochs, {}
        for path, epoch in restored.items():
            if path.endswith("set_epoch") and now.get(path, epoch) < epoch:
                raise UserError(
                    f"In {self.name}, {path}({now[path]}) follows epoch {epoch}, so what counts the epochs was not "
                    "saved. Keep that count in a variable of the loop, or in a generator."
                )

    def go_on_between_passes(self, loader: Any, saved: Saved, has_same_ranks: bool) -> None:
        """An epoch that the script has set by now is the next one, and stays."""
        self.take_over(saved, has_same_ranks)
        set_by_script = {
            path: each for path, each in epochs(self.held.read()).items() if each != saved["first"].get(path)
        }
        last = saved["last"] or next(reversed(saved["open"]), None)
        if last and has_same_ranks and self.has_lasting_workers:
            self.last = Batches(self, base_of(loader), last["origin"], iter)
            self.last.resume(last, saved, has_same_ranks)
            self.last.close()
        self.restore(saved, has_same_ranks)
        self.held.restore(set_by_script)


class Batches:
    """One pass, as the script sees it. Accelerate's loader starts at its first batch, and is always one ahead."""

    def __init__(self, place: Place, loader: Any, origin: Saved, plain_iter: Callable[[Any], Any]) -> None:
        """`origin` says who has started it."""
        self.place, self.origin = place, origin
        self.current: Pass | None = None
        self.items: Iterator[Any] = self._starting()
        self.ahead: Callable[[], int] | None = None  # of whoever takes them
        self._loader, self._plain_iter = loader, plain_iter
        self._unseen: Any = None
        self.is_resumed = False
        self.in_script: Callable[[], Any] = object  # gives the iterator that the script holds
        self._is_prepared, self._given = base_of(loader) is not loader, 0
        self._is_dispatched = self._is_prepared and issubclass(type(loader), prepared_kinds()[1])
        place.open.append(self)

    def start(self, unseen: Any = None) -> None:
        """`unseen` is its iterator, if that was made before anything was followed."""
        self.in_script = self.in_script if unseen is None else weakref.ref(unseen)
        self._unseen = unseen = None if unseen is None else weakref.proxy(unseen)  # the pass ends with it
        if self.place.has_lasting_workers:  # which serve one pass at a time
            for other in [each for each in self.place.open if each is not self]:
                other.close()
        if not self._is_prepared:
            self.items = self._new_pass(partial(Pass.start, iterator=unseen))

    def resume(self, saved: Saved, place: Saved, has_same_ranks: bool) -> None:
        """It moves the global generators."""
        self._stop()
        self.origin, given, self.is_resumed = saved["origin"], saved["outer"], True
        if not has_same_ranks:
            self._new_pass(partial(Pass.resume_on_other_ranks, saved={**saved, "used": given}))
            given = 0
        else:
            unseen = (self._unseen, self.done) if saved["start"]["is_unseen"] and self._unseen is not None else None
            if self._is_dispatched:  # it takes any number of batches for one of its own, so it is read again
                saved = {**saved, "given": 0, "used": 0, "has_ended": False, "reports": None}
            self._new_pass(partial(Pass.resume, saved=saved, now=place["now"], unseen=unseen))
        self.place.take_over(place, has_same_ranks)
        assert self.current
        self._given, self.items = given, self._prepared(self.current) if self._is_prepared else self.current
        if self._is_dispatched and has_same_ranks:
            self._given = 0
            while self._given < given:
                if next(self.items, self) is self:
                    raise OtherItems(f"it had come to batch {given}, but now ends after {self._given}")
                self.place.tick()
        self.place.restore(place, has_same_ranks)

    def end_early(self) -> None:
        self.close()
        self.items = iter(())

    def close(self) -> None:
        if self in self.place.open:
            self.place.open.remove(self)
            self._stop()
            self._loader = self._unseen = self.ahead = None

    @property
    def done(self) -> int:
        return self._given if self._is_prepared or not self.current else self.current.used

    def state(self) -> dict[str, Any]:
        assert self.current
        done = self.done - self.ahead() if self.ahead else self.done
        state = self.current.state(0 if self._is_dispatched else self.current.used - done)
        state["origin"], state["outer"] = self.origin, done
        return state

    def _stop(self) -> None:
        self.items = iter(())
        if self.current:
            self.current.close()

    def _new_pass(self, begin: Callable[[Pass], None]) -> Pass:
        place = self.place
        place.held.search()
        current = Pass(base_of(self._loader), place.held, place.first, place.tick)
        if self._is_prepared or self.ahead:
            current.expect_fetching_ahead()
        begin(current)
        self.current, place.last = current, self
        place.passes += 1
        return current

    def _starting(self) -> Iterator[Any]:
        yield from self._prepared(None)

    def _prepared(self, resumed: Pass | None) -> Iterator[Any]:
        loader, base = self._loader, base_of(self._loader)
        iteration, before = loader.iteration, self._given

        def begin() -> Pass:
            del vars(base)["__iter__"]
            return resumed or self._new_pass(Pass.start)

        vars(base)["__iter__"] = begin  # Accelerate calls it by name
        for batch in self._plain_iter(loader):
            self._given += 1
            yield batch
        if resumed and before and self._given == before:  # Accelerate does not count a pass that was empty
            loader.iteration = iteration + 1


class Follower:
    """The thread that runs a loop. Where another takes batches, nothing tells how many of them the loop has had."""

    def __init__(self) -> None:
        self._process, self._thread = os.getpid(), threading.get_ident()
        self.has_other_readers = False

    def is_here(self) -> bool:
        return self._thread == threading.get_ident() and self._process == os.getpid()

    def note_reader(self) -> None:
        if self._thread != threading.get_ident():
            self.has_other_readers = True


class Handle:
    """What `iter(loader)` returns. The pass is over when the script drops it."""

    follower: ClassVar[Follower | None] = None  # of the loop that is running

    def __init__(self, batches: Batches, loader: Any) -> None:
        self.batches, self.loader, self._follower = batches, loader, Handle.follower
        if batches.in_script is object:
            batches.in_script = weakref.ref(self)
        weakref.finalize(self, batches.close).atexit = False

    def __iter__(self) -> "Handle":
        return self

    def __next__(self) -> Any:
        if Handle.follower not in (None, self._follower):
            raise UserError(
                f"An iterator over {self.batches.place.name} is left from an earlier training, and this one could not "
                "bring it back to its place. Call iter(loader) anew for each training."
            )
        if Handle.follower:
            Handle.follower.note_reader()
        batch = next(self.batches.items)
        self.batches.place.taken += 1
        return batch

    @property
    def is_resumed(self) -> bool:
        return self.batches.is_resumed

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """Such as its workers, for a script that ends them itself."""
        current = None if name == "batches" else self.batches.current
        return getattr(current and current.iterator, name)

    def __reduce__(self) -> Any:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled")
