"""Saves and resumes the Hugging Face Trainer's loop.

A resumed training starts as the first one did, and is put in the saved place once `on_train_begin` has run.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.nn.parallel import DistributedDataParallel
from transformers import ProgressCallback, TrainerState
from transformers.trainer_utils import SaveStrategy, TrainOutput

from launcher.core.attributes import Attributes, by_class
from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.random_state import random_state, set_random_state
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.data.loaders import Loaders
from launcher.errors import UserError
from launcher.integrations.replay import Replay
from launcher.integrations.weights import OtherWeights, groups_of, regroup
from launcher.integrations.wrapping import after, around, changed, nothing

# The Trainer starts these afresh at a resume, so that its losses would leave out the steps before it.
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")


class Training:
    """One call of `Trainer.train` as a rank of a run."""

    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        self._rank, self._trainer = rank, trainer
        self._patches, self._in_resumed_epoch = ExitStack(), ExitStack()
        self._output: TrainOutput | None = None
        self._folder = _staging(rank) / "resume"
        self._saved: dict[str, Any] | None = None  # what `_rest` gave. Checkpoints of earlier releases lack it
        self._epoch, self._is_between_epochs = 0, True
        self._skipped = 0  # batches of this epoch, by the Trainer's own resume from the script's checkpoint
        self._pass: Any = None
        self._updates_per_epoch: int | None = None
        self._seconds_before, self._start_time = 0.0, time.time()
        self._as_workers_began: dict[str, Any] | None = None  # the datasets, for persistent workers
        self._in_files: set[str] = set()

    def run(self, train: Callable[[str | None], TrainOutput]) -> TrainOutput:
        rank, trainer = self._rank, self._trainer
        files = State(self._files, is_copy=True, parameters=lambda: trainer.model.parameters())
        rank.register("files", files, Scope.FIRST_RANK)
        rank.register("output", State(lambda: self._output and list(self._output)), Scope.REPLICATED)
        _clear_staging(rank)
        if saved := rank.load():
            rank.world.from_first(lambda: _write_files(self._folder, saved["files"]))
            self._saved = rank.saved_value("training") if saved.get("training") else None
            if saved["output"]:
                return self._take_the_end(TrainOutput(*saved["output"]))
        try:
            with self._patches, self._in_resumed_epoch:
                self._hook_in()
                self._output = train(str(self._folder) if saved else None)
                rank.step = trainer.state.global_step
                rank.end_loop()
        finally:
            rank.leave_loop()
        return self._output

    def _hook_in(self) -> None:
        trainer, patch = self._trainer, self._patches.enter_context
        self._loaders = Loaders(self._rank)
        self._patches.callback(self._loaders.close)
        patch(around(trainer, "_init_training_state", self._first_epoch_and_batch))
        patch(around(trainer, "_run_epoch", self._run_epoch))
        patch(after(trainer, "_maybe_log_save_evaluate", self._after_step))
        patch(around(trainer, "_finalize_training", self._finalize))
        patch(around(trainer.callback_handler, "on_train_begin", self._begin))
        patch(around(trainer.callback_handler, "on_epoch_begin", self._start_epoch))
        patch(after(trainer.callback_handler, "on_epoch_end", self._end_epoch))
        self._at_the_start = patch(ExitStack())
        if self._saved and not self._is_sharded():
            self._at_the_start.enter_context(
                changed(trainer, _load_from_checkpoint=nothing, _load_optimizer_and_scheduler=nothing)
            )

    def _is_sharded(self) -> bool:
        return self._trainer.is_deepspeed_enabled or self._trainer.is_fsdp_enabled

    def _first_epoch_and_batch(self, original: Callable[..., Any], steps: int, per_epoch: int, *others: Any) -> Any:
        """The Trainer takes them from the step, which for a stream holds only in its first pass."""
        self._updates_per_epoch = per_epoch if per_epoch != steps else None
        self._epoch, batches = original(steps, per_epoch, *others)
        if saved := self._saved:
            if len({self._updates_per_epoch, saved["updates_per_epoch"]} - {None}) > 1:
                raise UserError(
                    f"An epoch had {saved['updates_per_epoch']} steps, and now has {per_epoch}. Resume with the same "
                    "data, and with as many samples in a step over all ranks."
                )
            self._epoch, batches = saved["epoch"], saved["skipped"] + saved["batches"]
        return self._epoch, batches

    def _watch(self) -> None:
        """From here on, what changes is saved."""
        trainer, rank = self._trainer, self._rank
        self._weights = OtherWeights(trainer.model)
        self._attributes = Attributes(rank.world, self._owners, self._data_owners, self._saved_by_the_trainer)
        self._replay = Replay(
            rank, trainer.model, self._attributes, State(self._position, self._set_position), self._parts
        )

    def _begin(self, original: Callable[..., Any], *arguments: Any) -> Any:
        rank, trainer = self._rank, self._trainer
        if rank.has_begun:  # auto_find_batch_size tries again
            return original(*arguments)
        self._watch()
        trainer.control = original(*arguments)
        buckets = DdpBuckets({"model": trainer.model_wrapped})
        rank.register("buckets", buckets.state(), Scope.FIRST_RANK)
        rank.register("random", random_state(dict), Scope.PER_RANK)
        rank.register("replay", State(self._replay.state_dict, places_tensors=True), Scope.PER_RANK)
        rank.register("training", State(self._rest, places_tensors=True), Scope.PER_RANK)
        rank.restore()
        if self._saved:
            self._restore(self._saved)
        if rank.saved:
            self._at_the_start.enter_context(changed(trainer.args, eval_on_start=False))
        rank.step = trainer.state.global_step
        rank.begin(trainer.state.max_steps, survivors_save=False)
        self._patches.enter_context(buckets.watching())
        rank.steer({"default": trainer.optimizer}, [trainer.lr_scheduler])
        return trainer.control

    def _restore(self, saved: Mapping[str, Any]) -> None:
        rank, trainer, folder = self._rank, self._trainer, str(self._folder)
        self._at_the_start.close()
        self._is_between_epochs, self._seconds_before = saved["is_between_epochs"], saved["seconds"]
        handler, is_in_epoch, replay = trainer.callback_handler, not self._is_between_epochs, rank.saved["replay"]

        def start_epoch() -> None:
            type(handler).on_epoch_begin(handler, trainer.args, trainer.state, trainer.control)

        if not self._is_sharded():
            trainer._load_from_checkpoint(folder)  # for the hooks to see
        self._replay.repeat(replay, {"epoch": start_epoch}, is_in_epoch)
        if not self._is_sharded():
            trainer._load_from_checkpoint(folder)
            regroup([trainer.optimizer], trainer.model, saved["groups"])
            trainer._load_optimizer_and_scheduler(folder)
        state = TrainerState.load_from_json(f"{self._folder}/trainer_state.json")
        trainer.state.log_history[:] = state.log_history
        self._weights.load_state_dict(saved["weights"])
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                trainer.get_eval_dataloader(name)  # which it keeps, so that its workers can get their state back
        self._loaders.resume()
        self._as_workers_began = deepcopy(rank.saved["training"]["as_workers_began"])
        if is_in_epoch:
            loader, self._skipped = handler.train_dataloader, saved["skipped"]
            loader = trainer.get_resumed_dataloader(loader, self._skipped) if self._skipped else loader
            getattr(loader, "set_epoch", nothing)(self._epoch)
            self._start_pass(loader)
            self._in_resumed_epoch.enter_context(changed(trainer.args, ignore_data_skip=False))
        self._replay.finish(replay)
        vars(trainer).update(saved["sums"])
        trainer._tr_loss.copy_(saved["loss"])
        if isinstance(trainer.model_wrapped, DistributedDataParallel):
            trainer.model_wrapped.require_forward_param_sync = saved["sends_buffers"]
        self._in_resumed_epoch.enter_context(changed(trainer, _load_rng_state=nothing))
        if rank.has_same_ranks:
            set_random_state(rank.saved_value("random"))

    def _start_epoch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self._at_the_start.close()
        if not self._is_between_epochs:  # it goes on in one
            return self._trainer.control
        return self._replay.record("epoch", lambda: original(*arguments))

    def _run_epoch(self, original: Callable[..., None], *, train_dataloader: Any, **keywords: Any) -> None:
        trainer, skip = self._trainer, self._trainer.get_resumed_dataloader
        self._epoch, self._is_between_epochs = keywords["epoch"], False
        self._start_time = keywords["start_time"] = keywords["start_time"] - self._seconds_before

        def resumed(loader: _Followed, batches: int) -> _Followed:
            if self._pass is not None:
                return loader
            self._skipped = batches
            return _Followed(skip(train_dataloader, batches), self._start_pass)

        with changed(trainer, get_resumed_dataloader=resumed):
            original(train_dataloader=_Followed(train_dataloader, self._start_pass), **keywords)

    def _start_pass(self, loader: Any) -> Iterator[Any]:
        if self._pass is None:
            if not getattr(loader, "persistent_workers", False):
                self._pass = self._loaders.batches(loader)
                return self._pass
            if self._as_workers_began is None:
                self._as_workers_began = self._attributes.of_datasets()
            with self._attributes.datasets_as(self._as_workers_began):
                self._pass = self._loaders.batches(loader)
        return self._pass

    def _end_epoch(self) -> None:
        self._in_resumed_epoch.close()
        self._loaders.end("train")
        self._pass, self._skipped, self._epoch, self._is_between_epochs = None, 0, self._epoch + 1, True

    def _after_step(self) -> None:
        """After the step's own logging, evaluation and checkpoint, and again after those of an epoch's end."""
        rank, state, control = self._rank, self._trainer.state, self._trainer.control
        rank.step = state.global_step
        rank.stopwatch.switch("compute")
        if control.should_training_stop:  # resumed from here, the Trainer would take one step too many
            return
        if self._is_between_epochs:
            rank.end_step(self._epoch)
        elif not (control.should_epoch_stop or float(state.epoch).is_integer()):  # or it saves after the epoch's hooks
            rank.end_step()

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        return original(trial, samples, start_time - self._seconds_before)

    def _take_the_end(self, output: TrainOutput) -> TrainOutput:
        """For a script that was interrupted after its training."""
        rank, trainer = self._rank, self._trainer
        trainer._load_from_checkpoint(str(self._folder))
        trainer.state = TrainerState.load_from_json(f"{self._folder}/trainer_state.json")
        if self._saved:
            self._watch()
            self._weights.load_state_dict(self._saved["weights"])
            self._replay.finish(rank.saved["replay"], is_strict=False)  # no hook has run
            if rank.has_same_ranks:
                set_random_state(rank.saved_value("random"))
        rank.begin(rank.step, survivors_save=False)
        rank.world.barrier()
        _clear_staging(rank)
        rank.end_loop(save=False)
        return output

    def _rest(self) -> dict[str, Any]:
        trainer, buffers = self._trainer, dict(self._trainer.model.named_buffers())
        is_alone = self._rank.world.size == 1

        def is_in_files(name: str) -> bool:
            return name in self._in_files and (is_alone or name not in buffers)

        return {
            "epoch": self._epoch,
            "is_between_epochs": self._is_between_epochs,
            "updates_per_epoch": self._updates_per_epoch,
            "skipped": self._skipped,
            "batches": 0 if self._pass is None else self._pass.done,
            "as_workers_began": self._as_workers_began,
            "seconds": time.time() - self._start_time,
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "loss": trainer._tr_loss,
            "groups": groups_of([trainer.optimizer], trainer.model),
            "weights": {} if self._is_sharded() else self._weights.state_dict(is_in_files),
            "sends_buffers": getattr(trainer.model_wrapped, "require_forward_param_sync", True),
        }

    def _position(self) -> dict[str, Any]:
        return {"global_step": self._trainer.state.global_step, "epoch": self._trainer.state.epoch}

    def _set_position(self, position: Mapping[str, Any]) -> None:
        vars(self._trainer.state).update(position)

    def _owners(self) -> dict[str, Any]:
        own = (each for each in self._trainer.callback_handler.callbacks if not isinstance(each, ProgressCallback))
        return {"model": self._trainer.model, "trainer": self._trainer} | by_class(own)

    def _data_owners(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in ("train_dataset", "eval_dataset", "data_collator")}

    def _parts(self) -> dict[str, Any]:
        return {"optimizer": self._trainer.optimizer, "scheduler": self._trainer.lr_scheduler}

    def _saved_by_the_trainer(self) -> Iterator[Any]:
        trainer = self._trainer
        yield from (*trainer.model.modules(), trainer.model_wrapped, trainer.args, *self._parts().values())
        yield getattr(trainer.optimizer, "optimizer", None)

    def _files(self) -> dict[str, torch.Tensor]:
        """The Trainer writes its own folder, whose files then go into a checkpoint of the run."""
        rank, trainer = self._rank, self._trainer
        folder = _staging(rank) / f"checkpoint-{rank.step}"
        # The user's own checkpoints must not be rotated out. Ours must not be published, nor taken for their best.
        ours = {"output_dir": str(_staging(rank)), "push_to_hub": False, "save_strategy": SaveStrategy.NO}
        with changed(trainer.args, **ours, save_only_model=False), changed(trainer, store_flos=nothing):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        rank.world.barrier()
        files = _read_files(folder) if rank.world.is_first else {}
        self._in_files = set(rank.world.from_first(lambda: _names_of_weights(folder)))
        _clear_staging(rank)
        return files


class _Followed:
    """A loader whose passes begin in `start`."""

    def __init__(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._start = loader, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._start(self._loader)


def _names_of_weights(folder: Path) -> list[str]:
    names = []
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names += file.keys()
    return names


def _staging(rank: ScriptRank) -> Path:
    return rank.run.checkpoints / "staging"


def _clear_staging(rank: ScriptRank) -> None:
    if rank.world.is_first:
        shutil.rmtree(_staging(rank), ignore_errors=True)


def _read_files(folder: Path) -> dict[str, torch.Tensor]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}


def _write_files(folder: Path, files: Mapping[str, torch.Tensor]) -> None:
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError(f"The checkpoint names a file outside its folder: {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        content.numpy().tofile(path)
