"""What Lightning's own checkpoint leaves out of its loops, its logged values and its ModelCheckpoints."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from launcher.core.nested import map_tensors
from launcher.core.script import ScriptRank
from launcher.integrations.wrapping import around, changed
from launcher.runs.files import write_json

_RESULTS = "trainer.connectors.logger_connector.result"
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")


def part_of_lightning(trainer: Any, name: str) -> Any:
    """A module, under that one of Lightning's two names which the trainer is from."""
    return import_module(f"{type(trainer.fit_loop.epoch_loop.val_loop).__module__.partition('.loops')[0]}.{name}")


def position_of(trainer: Any) -> dict[str, Any]:
    loop, connector = trainer.fit_loop, trainer._logger_connector
    with changed(loop, on_save_checkpoint=dict):  # without the loaders' states
        counters = loop.state_dict()
    return {
        "counters": counters,
        "loaders_made_in": [loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch],
        "metrics": {name: dict(getattr(connector, name)) for name in _METRICS},
    }


def set_position(trainer: Any, position: Mapping[str, Any]) -> None:
    loop = trainer.fit_loop
    loop.load_state_dict(position["counters"])
    forget_the_restart(trainer)
    loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch = position["loaders_made_in"]
    vars(trainer._logger_connector).update(_on_device(trainer, position["metrics"]))


def forget_the_restart(trainer: Any) -> None:
    """Lightning skips hooks, validations and schedulers in the first epoch after it has loaded its counters."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def logged_sums(trainer: Any) -> dict[str, Any]:
    """What `self.log` has gathered so far in the epoch."""
    connector, sums = trainer._logger_connector, {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta, sync = result.meta, result.meta.sync
        options = {name: getattr(meta, name) for name in (*_OPTIONS, "metric_attribute")}
        options |= {
            "reduce_fx": meta.reduce_fx.__name__,
            "sync_dist": sync.should,
            "rank_zero_only": sync.rank_zero_only,
        }
        values = {name: value for name, value in vars(result).items() if name in _SUMS}
        if not result.is_tensor:  # a torchmetrics object, whose state is in its attributes
            del values["value"]
        sums[key] = {"options": options, "group": getattr(sync.group, "group_name", None), "values": values}
    return {"sums": sums, "is_first_batch": connector._first_loop_iter, "last_hook": connector._current_fx}


def set_logged_sums(trainer: Any, saved: Mapping[str, Any]) -> None:
    results, module = trainer.fit_loop.epoch_loop._results, part_of_lightning(trainer, _RESULTS)
    results.clear()
    for key, each in saved["sums"].items():
        options, values = dict(each["options"]), _on_device(trainer, each["values"])
        sync = module._Sync(
            fn=trainer.strategy.reduce,
            _should=options.pop("sync_dist"),
            rank_zero_only=options.pop("rank_zero_only"),
            _group=each["group"] and dist.distributed_c10d._resolve_process_group(each["group"]),
        )
        meta = module._Metadata(**options)
        meta.sync = sync
        results[key] = module._ResultMetric(meta, is_tensor="value" in values).to(trainer.strategy.root_device)
        if "value" not in values:
            values["value"] = trainer.lightning_module.get_submodule(meta.metric_attribute)
        vars(results[key]).update(values)
    connector = trainer._logger_connector
    connector._first_loop_iter, connector._current_fx = saved["is_first_batch"], saved["last_hook"]


def _on_device(trainer: Any, values: Any) -> Any:
    return map_tensors(lambda tensor, key: tensor.to(trainer.strategy.root_device, copy=True), values)


def gradients_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.grad for name, each in module.named_parameters() if each.grad is not None}


def set_gradients(module: torch.nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in module.named_parameters():
        parameter.grad = gradients[name].to(parameter.device, copy=True) if name in gradients else None


def model_checkpoints(trainer: Any) -> list[Any]:
    kind = part_of_lightning(trainer, "callbacks").ModelCheckpoint
    return [each for each in trainer.callbacks if isinstance(each, kind)]


@contextmanager
def keeping_folders(callbacks: Iterable[Any], states: Mapping[str, Any]) -> Iterator[None]:
    """While they are restored. In another folder, such as the logger's next version, each would forget its best.

    It takes the new folder only if all its files are there, as they are when the run has been moved or copied.
    """
    new_folders = [(each, each.dirpath) for each in callbacks if "dirpath" in states.get(each.state_key, ())]
    for callback, _ in new_folders:
        callback.dirpath = states[callback.state_key]["dirpath"]
    yield
    for callback, folder in new_folders:
        names = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
        files = filter(None, [*callback.best_k_models, *(getattr(callback, name) for name in names)])
        moved = {file: os.path.join(folder, os.path.relpath(file, callback.dirpath)) for file in files}
        if folder != callback.dirpath and all(map(os.path.exists, moved.values())):
            vars(callback).update({name: moved.get(getattr(callback, name), "") for name in names}, dirpath=folder)
            callback.best_k_models = {moved[file]: score for file, score in callback.best_k_models.items()}


def overwriting_lost_steps(rank: ScriptRank, trainer: Any) -> ExitStack:
    """What ModelCheckpoint wrote in steps that a crash has undone must not make it write `last-v1.ckpt` instead."""
    journal, kind = rank.run.checkpoints / ".lightning-files", part_of_lightning(trainer, "callbacks").ModelCheckpoint

    def read() -> dict[str, int]:
        return json.loads(journal.read_text()) if journal.exists() else {}

    first_written = rank.world.from_first(read)
    lost = {file for file, step in first_written.items() if step > rank.step}

    def file_exists(original: Callable[..., bool], callback: Any, file: str, trainer: Any) -> bool:
        if file not in lost and original(callback, file, trainer):
            return True
        lost.discard(file)
        first_written[file] = trainer.global_step
        if rank.world.is_first:
            write_json(journal, first_written, durable=False)
        return False

    patches = ExitStack()
    patches.enter_context(around(kind, "file_exists", file_exists))
    return patches
