"""A pass over the data that a loop trains on, whatever kind of iterable that is."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from launcher.core.nested import as_plain, from_plain
from launcher.core.random_state import pack_global, unpack_global
from launcher.data import workers
from launcher.data.held import moved
from launcher.data.passes import Saved
from launcher.data.place import Batches, Place
from launcher.data.trail import MAX_AHEAD, OtherItems, Trail


class Feed:
    """`done` counts its batches over all attempts."""

    kind: str

    def __init__(self, place: Place, used: Callable[[], int] | None) -> None:
        self.place, self.done, self._used = place, 0, used
        self.source: Any = None  # an iterator's pass ends once nothing holds it
        self._items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = self._take()
        self.done += 1
        if self.done == 1:
            self.place.held.search()  # for generators that are made at their first use
        return batch

    def _take(self) -> Any:
        return next(self._items)

    def ahead(self) -> int:
        return self.done - self._used() if self._used else 0

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "done": self._used() if self._used else self.done}

    def close(self) -> None:
        self._items, self.source = iter(()), None


class Followed(Feed):
    """Of a DataLoader, whose place has all that is needed."""

    kind = "followed"

    def follow(self, items: Iterator[Any], batches: Batches) -> None:
        self._items = items
        if self._used:
            batches.ahead = self.ahead
            if batches.current:
                batches.current.expect_fetching_ahead()


class Stateful(Feed):
    """Of a loader with `state_dict()`."""

    kind = "stateful"

    def start(self, loader: Any, saved: Saved | None = None) -> None:
        self._loader, self._earlier = loader, deque[Any](maxlen=MAX_AHEAD + 1)
        self._has_ended = bool(saved and saved["has_ended"])
        self._random = saved and saved["random"]
        if saved:
            loader.load_state_dict(from_plain(saved["loader"]))
            self.done = saved["done"]
        self._workers = workers.StatefulWorkers.of(loader) if workers.has_stateful_workers(loader) else None
        if self._has_ended:
            return
        if self._workers and saved:
            self._workers.load_state_dict(saved["reports"])
        self._items = iter(loader)
        if not self._workers:
            workers.mend_count(self._items, saved["loader"] if saved else ())

    def __next__(self) -> Any:
        random, self._random = self._random, None
        if self._used and not self._has_ended:
            self._earlier.append((self.done, self._read(), random or pack_global()))
        try:
            if not random:
                return super().__next__()
            now = pack_global()
            unpack_global(random)  # it had been fetched ahead
            try:
                return super().__next__()
            finally:
                unpack_global(now)
        except StopIteration:
            self._has_ended = True
            raise

    def state(self) -> dict[str, Any]:
        state = super().state()
        for done, loader, random in self._earlier:
            if done == state["done"]:
                return state | loader | {"random": random, "has_ended": False}
        return state | self._read() | {"random": self._random, "has_ended": self._has_ended}

    def _read(self) -> dict[str, Any]:
        own = as_plain(self._loader.state_dict(), ("loader",), lambda tensor, key: torch.clone(tensor).cpu())
        return {"loader": own, "reports": self._workers.state_dict() if self._workers else ()}


class ReadAgain(Feed):
    """Of any other iterable. A resume starts it and the DataLoaders inside it as before, and reads up to there."""

    kind = "read again"

    def start(self, loader: Any, places: Saved) -> None:
        """`places` are those of all loaders now."""
        self._start: Saved = {"random": pack_global(), "held": self.place.held.read(), "places": places}
        self._begin(loader, None)

    def resume(self, loader: Any, saved: Saved, place: Saved) -> None:
        self._start = saved["start"]
        if self._start.get("has_run_before") and getattr(loader, "persistent_workers", False):
            iter(loader)  # an upgraded checkpoint has nothing of its workers, whose seed only the first pass draws
        unpack_global(self._start["random"])
        self.place.held.restore(moved(self._start["held"], self.place.first, place["now"]))
        self._begin(loader, saved["trail"])
        self._trail.skip_to(saved["done"], self._items, self.place.tick)
        self.done = saved["done"]
        try:
            self._waiting.extend([self._trail.take(self._items) for _ in range(saved["done"], saved["given"])])
        except StopIteration:
            raise OtherItems(f"it had come to batch {saved['given']}, but now ends after {self._trail.count}") from None

    def _take(self) -> Any:
        return self._waiting.popleft() if self._waiting else self._trail.take(self._items)

    def state(self) -> dict[str, Any]:
        return super().state() | {"start": self._start, "trail": self._trail.state, "given": self._trail.count}

    def _begin(self, loader: Any, trail: Saved | None) -> None:
        self._trail, self._waiting = Trail("batch", MAX_AHEAD + 1, trail), deque[Any]()
        self._items = iter(loader)
