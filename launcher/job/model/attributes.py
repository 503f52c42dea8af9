"""The attributes of a job and its callbacks and the globals of their code, which no state dict holds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from torch.utils.data import Dataset

from launcher.core.attributes import Attributes
from launcher.core.owners import by_class
from launcher.core.rank import Rank
from launcher.core.script_state import ScriptState
from launcher.core.watch import Watch
from launcher.core.world import World
from launcher.job.callbacks import Callback, Ema
from launcher.job.job import Job

_NOT_THE_USERS = ("job.progress", "_logged", "_finish", "_ddp_params_and_buffers_to_ignore")


def globals_behind(objects: Iterable[Any]) -> Callable[[], dict[str, Any]]:
    """Gives the modules, classes and closures of their code, up to date. The prefix is for a module called `job`."""
    script = ScriptState(objects, with_callers=False)
    owners = {f"globals.{name}": each for name, each in script.owners().items()}

    def refreshed() -> dict[str, Any]:
        script.owners()
        return owners

    return refreshed


def attributes_of(
    job: Job, callbacks: list[Callback], world: World, left_out: set[str], globals_: Callable[[], dict[str, Any]] = dict
) -> Attributes:
    """What changes in them from now on. `left_out` may still grow. Datasets are left to `DatasetSettings`."""
    own = {"job": job, **by_class(each for each in callbacks if not isinstance(each, Ema))}
    left_out.update(_NOT_THE_USERS)
    return Attributes(world, lambda: own | globals_(), dict, tuple, left_out, (Dataset,))


def load_attributes(attributes: Attributes, checkpoint: Mapping[str, Any]) -> None:
    """For a job that is only used, and trains no further."""
    if saved := checkpoint.get("attributes"):
        Watch(cast(Rank, None), attributes).load(saved, is_strict=False)  # only a save needs the rank
