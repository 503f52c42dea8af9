"""One pass over a DataLoader, which a later attempt can put back as it was after any batch."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from launcher.core.random_state import pack_global, unpack_global
from launcher.data import workers
from launcher.data.held import Held, Values, counters, epochs, moved
from launcher.data.trail import MAX_AHEAD, OtherItems, Trail
from launcher.data.workers import Indices, Reporter, Workers, plain_next

Saved = Mapping[str, Any]
Unseen = tuple[Any, int]  # an iterator that was made before anything was followed, and the batches it has given since

# These draw from the global generators for their first index alone.
_DRAWING_ONCE = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, DistributedSampler)


class Pass:
    """Of a dataset with indices, only the sampler runs again. A stream goes on from its state, or is read again."""

    def __init__(self, loader: Any, held: Held, first: Values, tick: Callable[[], object]) -> None:
        """`first` is what was held when the run first saw the loader."""
        self.given, self.has_ended = 0, False
        self._loader, self._held, self._first, self._tick = loader, held, first, tick
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._has_own_state = workers.has_own_state(loader.dataset)
        self._notes_batches = self._is_stream
        self._iterator: Any = None
        self._items: Any = None
        self._reporter: Reporter | None = None
        self._waiting: deque[Any] = deque()  # batches that had been fetched ahead
        self._history: deque[tuple[int, Any]] = deque(maxlen=MAX_AHEAD + 2)  # whose turn it was, and the reports
        self._start: dict[str, Any] = {}

    def expect_fetching_ahead(self) -> None:
        """A resume then makes the last batches again, from the random state that they had."""
        if not (self._notes_batches or self._loader.num_workers):
            self._notes_batches = True
            if self._iterator is not None:
                self._begin_reports()
                self._take(self._iterator)

    def start(self, iterator: Any = None, skipped: int = 0) -> None:
        """An `iterator` is one that was started out of sight. `skipped` samples were done by other ranks."""
        loader = self._loader
        is_continued = workers.lasting_workers(loader) is not None
        self._start = {
            "random": pack_global(),
            "held": self._held.read(),
            "form": _form_of(loader),
            "skipped": skipped,
            "is_continued": is_continued,
            "is_unseen": iterator is not None,
        }
        indices = self._follow(None, 0)
        self._begin_reports()
        if not loader.num_workers:
            indices.attach(iterator := workers.start_without_workers(loader) if iterator is None else iterator)
        elif iterator is None:
            iterator = workers.start_workers(loader, indices)
        self._take(iterator)
        self._start |= {"seed": getattr(iterator, "seed", None), "reports": self._history[0][1]}
        self._start["is_read_again"] = bool(loader.num_workers) and not isinstance(iterator, Workers)
        if self._start["is_read_again"]:
            self._notes_batches = True
            self._batches = Trail("batch", MAX_AHEAD + 1)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._waiting:
            return self._waiting.popleft()
        if not self.given and "held_at_first" not in self._start:  # Lightning tells the sampler its epoch in between
            self._start = self._start | {"held_at_first": self._held.read()}
        try:
            batch = self._batches.take(self._items) if self._notes_batches else plain_next(self._iterator)
        except StopIteration:
            self.has_ended = True
            raise
        except Exception:  # a script may pass over a bad batch
            self._count()
            raise
        self._count()
        return batch

    @property
    def used(self) -> int:
        return self.given - len(self._waiting)

    @property
    def is_finished(self) -> bool:
        return not self._waiting and (self.has_ended or self.given == self._start["form"]["batches"])

    @property
    def iterator(self) -> Any:
        return self._iterator

    def state(self, ahead: int = 0) -> dict[str, Any]:
        """`ahead` of the batches that it has given are still to be trained on."""
        used = self.used - ahead
        back = self.given - max(used - self._has_own_state, 0)  # a stream's own state is checked on the last batch
        return {
            "start": self._start,
            "given": self.given,
            "used": used,
            "has_ended": self.has_ended,
            "indices": self._indices.state,
            "batches": self._batches.state,
            "reports": self._history[-1 - back] if back < len(self._history) else None,
        }

    def close(self) -> None:
        """Lets its workers end."""
        self._loader = self._iterator = self._items = None
        self._waiting.clear()

    def resume(self, saved: Saved, now: Values, unseen: Unseen | None = None) -> None:
        """It moves the generators, which the caller restores."""
        start, loader, form = saved["start"], self._loader, _form_of(self._loader)
        for key, old in start["form"].items():
            if old != form[key]:
                raise OtherItems(f"its {key} went from {old} to {form[key]}")
        if loader.num_workers and not getattr(loader, "in_order", True) and not saved["has_ended"]:
            raise OtherItems("in_order=False gives its batches as they come")
        self._start = start
        self._notes_batches |= start["is_read_again"]
        is_indexed = not (self._is_stream or start["is_read_again"])
        if self._has_own_state and saved["reports"] and not (unseen or start["is_read_again"]):
            fresh = workers.stream_state(loader.dataset)
            with suppress(OtherItems):
                self._resume_at(saved, now, max(saved["used"] - 1, 0), None)
                return
            workers.load_stream(loader.dataset, fresh)
        self._resume_at(saved, now, saved["used"] if is_indexed else None, unseen)

    def batches_skipped(self) -> int:
        """How many fewer it has than the loader's length, since other ranks have begun it."""
        sampler, skipped = workers.index_sampler(self._loader), self._start["skipped"]
        return len(sampler) - sum(1 for _ in _rest_of(sampler, skipped)) if skipped else 0

    def resume_on_other_ranks(self, saved: Saved) -> None:
        """Shares out the rest of a DistributedSampler's epoch."""
        start, form = saved["start"], _form_of(self._loader)
        self._held.restore(epochs(start.get("held_at_first", start["held"])))
        old, used = start["form"], saved["used"]
        if not used and not start["skipped"]:
            self.start()
            return
        if not (old["ranks"] and form["ranks"]) or any(old[key] != form[key] for key in ("samples", "seed", "shuffle")):
            raise OtherItems("only the same DistributedSampler can share out the rest of an epoch")
        self.start(skipped=start["skipped"] + used * (old["batch size"] or 1) * old["ranks"])

    def _resume_at(self, saved: Saved, now: Values, position: int | None, unseen: Unseen | None) -> None:
        """Reads nothing before `position`. With none, it reads all again."""
        start, loader = self._start, self._loader

        def as_at_start() -> None:
            unpack_global(start["random"])
            self._held.restore(moved(start["held"], self._first, now))

        turn, reports = (0, workers.without_streams(start["reports"]))
        if position is not None and saved["reports"]:
            turn, reports = saved["reports"]
        if len(reports) != (loader.num_workers or 1):  # the same samples, with other draws
            turn, reports = 0, ()
        iterator, advanced = unseen or (None, 0)
        self.given, self.has_ended = max(position or 0, advanced), False
        indices = self._follow(saved, 0 if self._is_stream else self.given)
        self._batches.count, self._indices.count = self.given, advanced
        if loader.num_workers and not unseen:
            as_at_start()
            before_pass = as_at_start if start["is_continued"] else None
            options = {"seed": start["seed"], "reports": reports, "first": self._first, "turn": turn}
            iterator = workers.start_workers(loader, indices, before_pass=before_pass, **options)
        elif not loader.num_workers:
            report, has_ended = reports[0] if reports and position is not None else None, False
            if not unseen:
                as_at_start()
                if self._is_stream:
                    has_ended = bool(report and self._new_reporter().restore(report, self._first))
                    self._begin_reports()
                iterator = workers.start_without_workers(loader)
            at_first = moved(start.get("held_at_first", {}), self._first, now) if not advanced else {}
            self._held.restore(counters(at_first) if self._is_stream and position else at_first)
            indices.attach(iterator)
            if has_ended:
                workers.end_stream(iterator)
            if not self._is_stream:
                if report and position:
                    self._held.restore(workers.generators_in(report))
                self._begin_reports()
        self._take(iterator)
        fetched = []
        for number in range(self.given, saved["given"]):
            try:
                batch = next(self)
            except StopIteration:
                raise OtherItems(f"it had come to batch {saved['given']}, but now ends after {number}") from None
            if number >= saved["used"]:
                fetched.append(batch)
            self._tick()
        if saved["has_ended"] and next(self, self) is not self:
            raise OtherItems(f"it had ended after batch {saved['given']}, but now goes on")
        self._waiting.extend(fetched)

    def _follow(self, saved: Saved | None, position: int) -> Indices:
        loader, skipped, tick = self._loader, self._start["skipped"], self._tick
        sampler = workers.index_sampler(loader)
        inner = _unbatched(sampler)
        draws_once = self._is_stream or (type(inner) in _DRAWING_ONCE and not getattr(inner, "generator", None))
        latest = 0 if draws_once else (loader.prefetch_factor or 0) * loader.num_workers + MAX_AHEAD + 1
        trail = self._indices = Trail("sampler's batch", latest, saved and saved["indices"], not self._is_stream)
        is_checked = self._is_stream or self._start.get("is_read_again", False)
        self._batches = Trail("batch", MAX_AHEAD + 1, saved and saved["batches"], is_checked)

        def prepare(indices: Iterator[Any]) -> Iterator[Any]:
            if skipped:
                indices = _rest_of(sampler, skipped)
            trail.skip_to(position, indices, tick, stride=10_000)
            return indices

        return Indices(trail, prepare)

    def _new_reporter(self) -> Reporter:
        return Reporter(self._loader.dataset, self._held)

    def _begin_reports(self) -> None:
        if not self._loader.num_workers and (self._has_own_state or (self._notes_batches and not self._is_stream)):
            self._reporter = self._new_reporter()
            self._first_report = self._reporter.begin()

    def _take(self, iterator: Any) -> None:
        self._iterator, self._items = iterator, map(plain_next, repeat(iterator))
        self._has_workers = isinstance(iterator, Workers)
        self._history.clear()
        if self._has_workers:
            self._history.append((iterator.turn, iterator.reports))
        else:
            self._history.append((0, (self._first_report,) if self._reporter else ()))

    def _count(self) -> None:
        self.given += 1
        if self._has_workers:
            self._history.append((self._iterator.turn, self._iterator.reports))
            return
        if self.given == 1:
            self._held.search()  # for generators that are made at their first use
        if self._reporter:
            self._history.append((0, (self._reporter.report(workers.fetcher_of(self._iterator)),)))


def _form_of(loader: Any) -> dict[str, Any]:
    """What must stay the same within a pass."""
    sampler = workers.index_sampler(loader)
    inner = _unbatched(sampler)
    is_shared_out = type(inner) is DistributedSampler
    is_stream = isinstance(loader.dataset, IterableDataset)
    return {
        "samples": length_of(loader.dataset),
        "batch size": sampler.batch_size if type(sampler) is BatchSampler else None,
        "ranks": inner.num_replicas if is_shared_out else None,
        "seed": int(inner.seed) if is_shared_out else None,
        "shuffle": bool(inner.shuffle) if is_shared_out else None,
        "batches": length_of(sampler) if inner is not sampler and type(inner) in _DRAWING_ONCE else None,
        "workers": loader.num_workers if is_stream else None,
    }


def _unbatched(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _rest_of(sampler: Any, skipped: int) -> Iterator[Any]:
    """This rank's part of what follows those samples. As in any epoch, the last few even out the ranks."""
    own = _unbatched(sampler)
    whole = copy.copy(own)
    whole.num_replicas, whole.rank, whole.num_samples, whole.total_size = 1, 0, len(own.dataset), len(own.dataset)
    order = list(whole)
    rest, ranks = order[skipped:], own.num_replicas
    rest = rest[: len(rest) - len(rest) % ranks] if own.drop_last else rest + (order * ranks)[: -len(rest) % ranks]
    part = rest[own.rank :: ranks]
    return iter(part if own is sampler else BatchSampler(part, sampler.batch_size, sampler.drop_last))
