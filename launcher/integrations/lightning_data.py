"""Has Lightning's fetcher read the loaders through `Loaders`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from launcher.core.random_state import pack_global, unpack_global
from launcher.core.registry import is_stateful
from launcher.data.held import Held
from launcher.data.loaders import Loaders
from launcher.data.passes import length_of
from launcher.integrations.attributes import TrainerAttributes
from launcher.integrations.lightning_state import part_of_lightning
from launcher.integrations.wrapping import around, changed


class TrainingData:
    def __init__(self, loaders: Loaders, trainer: Any) -> None:
        self._loaders, self._trainer, self._loop = loaders, trainer, trainer.fit_loop
        self._passes: dict[str, Any] = {}
        self._shuffles: dict[str, Any] = {}  # what each wrapped sampler has drawn this pass's order from
        self._validating: set[str] = set()
        self._at_resume: dict[str, Any] = {}  # each loader, until its next pass
        self.attributes: TrainerAttributes | None = None
        self._first_epoch: int | None = None  # of the first attempt, once this one has resumed
        self._is_going_on = False
        self.is_followed = True  # not while a resume repeats the start

    def following(self) -> AbstractContextManager[None]:
        """Lightning makes its CombinedLoader and starts it in one call, so only the class can be reached in time."""

        def start(original: Callable[[Any], Any], combined: Any) -> Any:
            if self.attributes and combined is self._loop._combined_loader and combined._iterator is None:
                self.attributes.marks()  # what the hooks do to a new dataset from here on is a change
            role = next((role for role, each in self._combined().items() if each is combined), None)
            if not (role and self.is_followed):
                return original(combined)
            begin = self._start if role == "train" else self._start_validation
            named = [_Named(each, f"{role} {index}", begin) for index, each in enumerate(combined.flattened)]
            with changed(combined, _flattened=named):
                return original(combined)

        return around(part_of_lightning(self._trainer, "utilities.combined_loader").CombinedLoader, "__iter__", start)

    def resume(self, first_epoch: int | None) -> None:
        """Drops the pass that Lightning has started by itself. The next one is the saved one, or follows it."""
        self._loop._combined_loader._iterator.reset()
        self._loaders.resume()
        self._at_resume = dict(self._by_name())
        self.is_followed, self._first_epoch = True, first_epoch

    def end_validation(self) -> None:
        while self._validating:
            self._loaders.end(self._validating.pop())

    def end_epoch(self) -> None:
        self._first_epoch, self._shuffles = None, {}
        while self._passes:
            self._loaders.end(self._passes.popitem()[0])

    def state_dict(self) -> dict[str, Any]:
        """Of the iterator that combines the loaders."""
        if not self._passes:
            return {}
        state = vars(self._loop._combined_loader._iterator)
        return {"_idx": state["_idx"] - self._ahead(), "_consumed": state.get("_consumed"), "shuffles": self._shuffles}

    def go_on(self, saved: Mapping[str, Any]) -> None:
        """Inside an epoch."""
        loop, fetcher = self._loop, self._loop._data_fetcher
        for loader in loop._combined_loader.flattened:
            part_of_lightning(self._trainer, "loops.fit_loop")._set_sampler_epoch(loader, self._trainer.current_epoch)
        self._shuffles = dict(saved.get("shuffles", {}))
        with changed(self, _is_going_on=bool(self._shuffles)):
            iter(fetcher)
        if saved:
            state = vars(loop._combined_loader._iterator)
            state["_idx"] += saved["_idx"]
            if self._cycles():
                state["_consumed"] = [any(pair) for pair in zip(state["_consumed"], saved["_consumed"], strict=True)]

    def count_anew(self) -> None:
        """On another number of ranks, each has had another share of the epoch's finished samples."""
        progress = self._loop.epoch_loop.batch_progress.current
        progress.reset()
        progress.increment_by(max(each.done for each in self._passes.values()) - self._ahead())

    def owners(self) -> dict[str, Any]:
        """The loaders, and the objects behind them."""
        loaders = {f"loader {name}": loader for name, loader in self._by_name()}
        parts = ("dataset", "sampler", "batch_sampler", "collate_fn")
        return loaders | {
            f"{name}.{part}": getattr(each, part, None) for name, each in loaders.items() for part in parts
        }

    def _start(self, loader: Any, name: str) -> Iterator[Any]:
        def used() -> int:
            done, trained = self._passes[name].done, self._loop.epoch_loop.batch_progress.current.ready
            return done - self._ahead() if self._cycles() else min(done, trained)

        reads_ahead = None in map(length_of, self._loop._combined_loader.flattened)
        is_reloaded = self._forget_if_reloaded(loader, name)
        with ExitStack() as patches:
            if self.attributes and not is_reloaded and self._began_before_hooks(loader):
                patches.enter_context(self.attributes.datasets_as({}))
            sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
            if is_stateful(loader) and type(sampler).__name__ == "DistributedSamplerWrapper":
                patches.enter_context(self._shuffling_as_before(sampler, name))
            self._passes[name] = self._loaders.batches(loader, name, used if reads_ahead else None)
        return self._passes[name]

    def _start_validation(self, loader: Any, name: str) -> Iterator[Any]:
        self._forget_if_reloaded(loader, name)
        self._validating.add(name)
        return self._loaders.batches(loader, name)

    def _forget_if_reloaded(self, loader: Any, name: str) -> bool:
        if is_reloaded := self._at_resume.pop(name, loader) is not loader:
            self._loaders.forget(name)
        return is_reloaded

    def _combined(self) -> dict[str, Any]:
        return {"train": self._loop._combined_loader, "val": self._loop.epoch_loop.val_loop._combined_loader}

    def _by_name(self) -> Iterator[tuple[str, Any]]:
        for role, combined in self._combined().items():
            for index, loader in enumerate(() if combined is None else combined.flattened):
                yield f"{role} {index}", loader

    def _shuffling_as_before(self, wrapper: Any, name: str) -> AbstractContextManager[None]:
        """Lightning's wrapper hides a sampler's state from a StatefulDataLoader, which would go on in a new order."""
        held = Held({"sampler": wrapper.dataset._sampler})
        if not self._is_going_on:
            self._shuffles[name] = pack_global(), held.read()

        def shuffle(original: Callable[[Any], None], indices: Any) -> None:
            unpack_global(self._shuffles[name][0])
            held.restore(self._shuffles[name][1])
            original(indices)

        return around(type(wrapper.dataset), "reset", shuffle)

    def _began_before_hooks(self, loader: Any) -> bool:
        """Whether its workers stand for those that the first attempt started before any hook changed the dataset."""
        if self._first_epoch is None or not getattr(loader, "num_workers", 0):
            return False
        return loader.persistent_workers or self._trainer.current_epoch == self._first_epoch

    def _ahead(self) -> int:
        return len(getattr(self._loop._data_fetcher, "batches", ()))

    def _cycles(self) -> bool:
        return self._loop._combined_loader._mode == "max_size_cycle"


@dataclass
class _Named:
    loader: Any
    name: str
    start: Callable[[Any, str], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start(self.loader, self.name)

    def __len__(self) -> int:
        return len(self.loader)
