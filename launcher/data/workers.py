"""A DataLoader's workers, which send their state with each batch and can start from one.

Every use of a DataLoader's private parts is here. tests/session/test_data.py fails when one of them changes.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.autograd import profiler
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, get_worker_info
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from launcher.core.instances import instances
from launcher.core.nested import as_plain, from_bytes, from_plain, to_bytes
from launcher.core.random_state import pack_global, unpack_global
from launcher.core.registry import is_stateful
from launcher.data.held import Held, Values, counters, moved
from launcher.data.trail import Trail
from launcher.errors import UserError

LoaderIterator = _BaseDataLoaderIter
Reports = tuple[bytes | None, ...]  # each worker's state; None for one that is as it was started

_torchs_next = _BaseDataLoaderIter.__next__

_REPORT = "launcher: report"  # in place of a batch's indices


class Made(NamedTuple):
    batch: Any
    worker: int
    report: bytes


def plain_next(iterator: Any) -> Any:
    """As torch's own. That names each batch for a profiler even while none runs, which takes 3% of a small step."""
    if profiler._is_profiler_enabled or iterator._dataset_kind == _DatasetKind.Iterable:
        return _torchs_next(iterator)
    batch = iterator._next_data()
    iterator._num_yielded += 1
    return batch


def has_plain_iterators(loader: Any) -> bool:
    return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator


def is_plain_iterator(iterator: Any) -> bool:
    return type(iterator) in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter)


def is_unseen(iterator: Any) -> bool:
    """Whether it is whole, and nobody follows it."""
    return hasattr(iterator, "_profile_name") and not isinstance(iterator._sampler_iter, Indices)


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def lasting_workers(loader: Any) -> Any:
    """The persistent ones, once they run."""
    return loader._iterator


def loader_of(iterator: Any) -> DataLoader[Any]:
    """An iterator does not know its loader. If that is gone, this is one like it."""
    for each in instances(DataLoader):
        if hasattr(each, "collate_fn") and each._index_sampler is iterator._index_sampler:
            return each
    options = {"collate_fn": iterator._collate_fn, "num_workers": iterator._num_workers}
    if isinstance(iterator._dataset, IterableDataset):
        size = getattr(iterator._index_sampler, "batch_size", None)
        return DataLoader(iterator._dataset, size, drop_last=iterator._drop_last, **options)
    if iterator._auto_collation:
        return DataLoader(iterator._dataset, batch_sampler=iterator._index_sampler, **options)
    return DataLoader(iterator._dataset, None, sampler=iterator._index_sampler, **options)


class Indices:
    """Stands between a sampler and a loader's iterator. `prepare` is given the sampler's own, and returns it."""

    def __init__(self, trail: Trail, prepare: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._trail, self._prepare = trail, prepare

    def attach(self, iterator: Any) -> None:
        own = iterator._sampler_iter
        self._items: Iterator[Any] = self._prepare(own._items if isinstance(own, Indices) else own)
        iterator._sampler_iter = self
        del self._prepare

    def __next__(self) -> Any:
        return self._trail.take(self._items)


def start_without_workers(loader: Any) -> Any:
    return loader._get_iterator()


def start_workers(loader: Any, indices: Indices, **options: Any) -> Any:
    """As `iter(loader)`. With `options`, persistent workers that are running give way to new ones."""
    running = loader._iterator
    if running is not None and not options:
        if isinstance(running, Workers):
            running.indices = indices
        running._reset(loader)
        return running
    if running is not None:
        running._shutdown_workers()
    loader.check_worker_number_rationality()
    workers = Workers(loader, indices, **options)
    loader._iterator = workers if loader.persistent_workers else None
    return workers


class Workers(_MultiProcessingDataLoaderIter):
    def __init__(
        self,
        loader: Any,
        indices: Indices,
        seed: int | None = None,
        reports: Reports = (),
        first: Values | None = None,
        turn: int = 0,
        before_pass: Callable[[], None] | None = None,
    ) -> None:
        """They start from `reports`, and worker `turn` makes the first batch."""
        self.indices: Indices | None = indices
        self.seed, self.turn, self._before_pass = seed, turn, before_pass
        self.reports: Reports = reports or (None,) * loader.num_workers
        with _starting_from(loader, self.reports, first or {}):
            super().__init__(loader)

    @property
    def _base_seed(self) -> Any:
        return self.seed

    @_base_seed.setter
    def _base_seed(self, drawn: Any) -> None:
        self.seed = drawn if self.seed is None else self.seed

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        before_pass, self._before_pass, self._is_new = self._before_pass, None, first_iter
        if before_pass:
            before_pass()
        if not first_iter:
            self.turn = 0
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        if indices := self.indices:  # the pass begins
            self.indices = None
            if not self._is_new:
                self._ask_for_reports()
            for _ in range(self.turn):
                next(self._worker_queue_idx_cycle)
            indices.attach(self)
        return super()._next_index()

    def _process_data(self, *arguments: Any) -> Any:
        batch, worker, report = super()._process_data(*arguments)
        self.reports = (*self.reports[:worker], report, *self.reports[worker + 1 :])
        self.turn = (worker + 1) % self._num_workers
        return batch

    def _ask_for_reports(self) -> None:
        """They may have drawn for batches that nobody took."""
        for queue in self._index_queues:
            queue.put((-1, _REPORT))
        answers = sorted((self._get_data()[1] for _ in self._index_queues), key=lambda answer: answer[1])
        self.reports = tuple(report for _, _, report in answers)


class StatefulWorkers:
    """A StatefulDataLoader's state lacks its workers' generators. This follows those, batch by batch."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)  # its workers end with it
        self._latest: list[bytes | None] = []
        self._waiting: Reports = ()
        vars(loader)["_get_iterator"] = self._start

    @classmethod
    def of(cls, loader: Any) -> "StatefulWorkers":
        return vars(loader)["_get_iterator"].__self__ if "_get_iterator" in vars(loader) else cls(loader)

    def state_dict(self) -> Reports:
        return self._waiting or tuple(self._latest)

    def load_state_dict(self, reports: Reports) -> None:
        self._waiting = reports

    def _start(self) -> Any:
        loader: Any = self._loader()
        reports, self._waiting = self._waiting, ()
        starts = [each and to_bytes((from_bytes(each)[0], generators_in(each), None, False)) for each in reports]
        with _starting_from(loader, (*starts, *[None] * loader.num_workers), {}):
            iterator = type(loader)._get_iterator(loader)
        self._latest = latest = [*reports, *[None] * loader.num_workers][: loader.num_workers]
        owner = weakref.ref(iterator)

        def process_data(*arguments: Any) -> Any:
            made = type(owner())._process_data(owner(), *arguments)  # type: ignore[union-attr]
            latest[made.worker] = made.report
            return made.batch

        iterator._process_data = process_data
        return iterator


def mend_count(iterator: Any, state: Any) -> None:
    """torchdata counts twice what it reads again of a stream that has no state, so a second resume would skip more."""
    if hasattr(iterator, "_num_yielded") and "_num_yielded" in state:
        iterator._num_yielded = state["_num_yielded"]


def has_stateful_workers(loader: Any) -> bool:
    module = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    return module.startswith("torchdata.stateful_dataloader") and loader.num_workers > 0


@contextmanager
def _starting_from(loader: Any, reports: Reports, first: Values) -> Iterator[None]:
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(_set_up_worker, own, reports, first)
    try:
        yield
    finally:
        loader.worker_init_fn = own


def _set_up_worker(own: Callable[[int], None] | None, reports: Reports, first: Values, worker: int) -> None:
    if own:
        own(worker)
    create, waiting, info = _DatasetKind.create_fetcher, [reports[worker]], get_worker_info()

    def create_reporting(kind: int, dataset: Any, is_batched: bool, collate: Any, drop_last: bool) -> Any:
        plain = partial(create, kind, dataset, is_batched, collate, drop_last)
        if not info or dataset is not info.dataset:  # of a loader inside the dataset
            return plain()
        held = Held({"dataset": dataset, "collate_fn": collate}, ["dataset"] * isinstance(dataset, IterableDataset))
        reporter, saved = Reporter(dataset, held), waiting.pop() if waiting else None
        return _reporting(plain, reporter, worker, has_ended=bool(saved and reporter.restore(saved, first)))

    _DatasetKind.create_fetcher = create_reporting  # type: ignore[method-assign]


def _reporting(create: Callable[[], Any], reporter: "Reporter", worker: int, has_ended: bool) -> Any:
    """A worker's fetcher for one pass."""
    at_start, fetcher, is_first = reporter.begin(), create(), True
    plain = fetcher.fetch

    def fetch(index: Any) -> Made:
        nonlocal is_first
        if isinstance(index, str) and index == _REPORT:
            return Made(None, worker, at_start)
        if has_ended:
            raise StopIteration
        batch = plain(index)
        if is_first:
            is_first = False
            reporter.held.search()
        return Made(batch, worker, reporter.report(fetcher))

    fetcher.fetch = fetch
    return fetcher


class Reporter:
    """The state that a process makes its next batch from. It is in bytes, which cost nothing to pass on."""

    def __init__(self, dataset: Any, held: Held) -> None:
        self._stream, self.held = dataset if has_own_state(dataset) else None, held

    def begin(self) -> bytes:
        self._counters = counters(self.held.read())  # as before `iter(dataset)`, which a resume calls again
        return self.report()

    def report(self, fetcher: Any = None) -> bytes:
        held, has_ended = self.held.read() | self._counters, getattr(fetcher, "ended", False)
        return to_bytes((pack_global(), held, stream_state(self._stream), has_ended))

    def restore(self, report: bytes, first: Values) -> bool:
        """Returns whether the stream had ended."""
        random, held, stream, has_ended = from_bytes(report)
        unpack_global(random)
        self.held.restore(moved(held, first))
        load_stream(self._stream, stream)
        return has_ended


def fetcher_of(iterator: Any) -> Any:
    return iterator._dataset_fetcher


def end_stream(iterator: Any) -> None:
    iterator._dataset_fetcher.ended = True


def has_own_state(dataset: Any) -> bool:
    """The state of a Hugging Face stream leaves out its shuffle buffer, and once loaded starts every later pass."""
    is_hugging_face = any(each.__module__.startswith("datasets.") for each in type(dataset).__mro__)
    return isinstance(dataset, IterableDataset) and is_stateful(dataset) and not is_hugging_face


def stream_state(stream: Any) -> bytes | None:
    try:
        return None if stream is None else to_bytes(as_plain(stream.state_dict()))
    except UserError:  # no checkpoint can hold it, so the stream is read again
        return None


def load_stream(stream: Any, state: bytes | None) -> None:
    if stream is not None and state:
        stream.load_state_dict(from_plain(from_bytes(state)))


def generators_in(report: bytes) -> Values:
    return {path: value for path, value in from_bytes(report)[1].items() if not isinstance(value, int)}


def without_streams(reports: Sequence[bytes | None]) -> Reports:
    return tuple(each and to_bytes((*from_bytes(each)[:2], None, False)) for each in reports)
