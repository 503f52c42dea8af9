"""The attributes of a job and its callbacks and the globals of their code, which no state dict holds."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from torch.utils.data import Dataset

from launcher.core.attributes import Attributes
from launcher.core.owners import by_class
from launcher.core.rank import Rank
from launcher.core.watch import Watch
from launcher.core.world import World
from launcher.job.callbacks import Callback, Ema
from launcher.job.job import Job

_NOT_THE_USERS = ("job.progress", "_logged", "_finish", "_ddp_params_and_buffers_to_ignore")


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
