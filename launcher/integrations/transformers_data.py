"""Has the Trainer read its training data through `Loaders`."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from launcher.data.loaders import Loaders
from launcher.integrations.attributes import TrainerAttributes
from launcher.integrations.wrapping import changed, nothing


class TrainingData:
    def __init__(self, loaders: Loaders, trainer: Any, attributes: TrainerAttributes) -> None:
        self._loaders, self._trainer, self._attributes = loaders, trainer, attributes
        self._pass: Any = None
        self._skipped = 0  # batches of this epoch, by the Trainer's own resume from the script's checkpoint
        self._as_workers_began: dict[str, Any] | None = None  # the datasets, for persistent workers

    def run_epoch(self, run: Callable[..., None], loader: Any) -> None:
        skip = self._trainer.get_resumed_dataloader

        def resumed(followed: _Followed, batches: int) -> _Followed:
            if self._pass is not None:
                return followed
            self._skipped = batches
            return _Followed(skip(loader, batches), self._start)

        with changed(self._trainer, get_resumed_dataloader=resumed):
            run(train_dataloader=_Followed(loader, self._start))

    def end_epoch(self) -> None:
        self._loaders.end("train")
        self._pass, self._skipped = None, 0

    def state_dict(self) -> dict[str, Any]:
        done = 0 if self._pass is None else self._pass.done
        return {"skipped": self._skipped, "batches": done, "as_workers_began": self._as_workers_began}

    def resume(self, saved: Mapping[str, Any], open_epoch: int | None) -> None:
        """It takes the plain form."""
        trainer = self._trainer
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                trainer.get_eval_dataloader(name)  # which it keeps, so that its workers can get their state back
        self._loaders.resume()
        self._as_workers_began = deepcopy(saved["as_workers_began"])
        if open_epoch is not None:
            loader, self._skipped = trainer.callback_handler.train_dataloader, saved["skipped"]
            loader = trainer.get_resumed_dataloader(loader, self._skipped) if self._skipped else loader
            getattr(loader, "set_epoch", nothing)(open_epoch)
            self._start(loader)

    def _start(self, loader: Any) -> Iterator[Any]:
        if self._pass is None and getattr(loader, "persistent_workers", False):
            if self._as_workers_began is None:
                self._as_workers_began = self._attributes.of_datasets()
            with self._attributes.datasets_as(self._as_workers_began):
                self._pass = self._loaders.batches(loader)
        elif self._pass is None:
            self._pass = self._loaders.batches(loader)
        return self._pass


class _Followed:
    """A loader whose passes begin in `start`."""

    def __init__(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._start = loader, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._start(self._loader)
