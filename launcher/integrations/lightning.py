"""For Lightning: `Trainer(callbacks=[LauncherCallback()])`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from launcher.core.script import ScriptRank
from launcher.integrations.lightning_fit import Fit
from launcher.integrations.wrapping import nothing

__all__ = ["LauncherCallback"]

# Lightning comes under two names, and each refuses the other's callbacks.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
_BASES = [import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"]]


class LauncherCallback(*_BASES):  # type: ignore[misc]
    """Saves `fit` when due and at every signal, resumes it, and reports its progress. Outside a run it does nothing."""

    def __init__(self) -> None:
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_fit": None}  # a copy of the trainer is no rank of the run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self._fit is None or self._fit.rank.has_begun:  # the Tuner sets up a fit that never begins
            rank = ScriptRank.join("Lightning")
            self._fit = Fit(rank, trainer) if rank else None
        if self._fit:
            self._fit.state.set_up()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.state.watch()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.is_starting = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start_validation()

    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if self._fit:
            self._fit.rank.progress.tick()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.log_new_metrics()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.log_new_metrics()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not self._fit.rank.has_begun:  # it had nothing to do
            self._fit.begin()
            self._fit.finish(nothing)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.leave()
